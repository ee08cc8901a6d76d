"""Run the cases of one file on real ranks. Starting them is the main cost, so they share a launch.

A case is a function named `case_*`, which asserts on every rank.
"""

import atexit
import datetime
import gc
import importlib.util
import json
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from support import assert_same

import halfstep


def torchrun(ranks, script, *arguments, check=True):
    paths = [str(Path(__file__).parent), str(Path(halfstep.__file__).parents[1])]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*command, str(script), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **settings},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stderr[-6000:]
    return done


def cases_in(namespace, prefix="case_"):
    return [name for name in namespace if name.startswith(prefix)]


class Launch:
    """`check(name)` fails with the case's traceback, or with why it never ended."""

    def __init__(self, file, ranks, folder, prefix="case_"):
        self.done = torchrun(ranks, __file__, file, folder, prefix, check=False)
        self.reports = [Path(folder, f"{prefix}{rank}.json") for rank in range(ranks)]

    def check(self, name):
        outcomes = [json.loads(path.read_text()) if path.exists() else {} for path in self.reports]
        failures = [outcome[name] for outcome in outcomes if outcome.get(name)]
        assert not failures, "\n".join(failures)
        assert all(name in outcome for outcome in outcomes), self.done.stderr[-4000:]


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_same_on_all_ranks(value):
    first, *others = from_all_ranks(value)
    for other in others:
        assert_same(other, first)


def collectives(work):
    """The name and the number of elements of each that gloo carries out for `work`."""
    with torch.profiler.profile(record_shapes=True, acc_events=True) as traced:
        work()
    events = [event for event in traced.events() if event.name.startswith("gloo:")]
    return sorted((e.name, torch.Size(e.input_shapes[0]).numel()) for e in events)


def main(file, folder, prefix):
    spec = importlib.util.spec_from_file_location("cases", file)
    module = sys.modules["cases"] = importlib.util.module_from_spec(spec)
    gc.disable()  # imports make many objects, and little garbage
    spec.loader.exec_module(module)
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or Triton's bindings report a leak
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    os.chdir(folder)
    report, outcomes = Path(f"{prefix}{dist.get_rank()}.json"), {}
    for name in cases_in(vars(module), prefix):
        outcomes[name] = ""
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                getattr(module, name)(dist.get_rank())
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise  # the ranks may be out of step now
        finally:
            draft = report.with_suffix(".draft")  # torchrun ends this rank once another has died
            draft.write_text(json.dumps(outcomes))
            draft.replace(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
