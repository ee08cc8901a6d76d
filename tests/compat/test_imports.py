"""`install()` and `halfstep run`, in real processes."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import python

import halfstep

SOURCE = str(Path(halfstep.__file__).parents[1])

pytestmark = pytest.mark.slow


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def start(folder, *arguments, options=()):
    return subprocess.Popen(
        [sys.executable, *options, "-m", "halfstep", "run", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([SOURCE, str(folder / "site")])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_the_old_paths(tmp_path):
    write(tmp_path, {"apex/agent.py": "", "apex/replay.py": ""})  # a bare folder is no installation
    code = """
        import importlib.util, sys
        import pytest
        import halfstep

        assert importlib.util.find_spec("amp_C") is None
        assert "halfstep.compat.apex" not in sys.modules
        sys.path.append(sys.argv[1])
        finders = len(sys.meta_path)
        halfstep.compat.install()
        halfstep.compat.install()
        assert len(sys.meta_path) == finders + 1

        # A probe is told of apex, but not of packages of which there is only a corner.
        assert importlib.util.find_spec("apex")
        assert importlib.util.find_spec("apex.transformer") is None
        for name in ("fairscale", "fairseq", "lightning_lite"):
            assert importlib.util.find_spec(name) is None
        with pytest.raises(ModuleNotFoundError):
            importlib.util.find_spec("fairscale.nn")
        import apex.agent
        from apex import replay
        assert apex.agent.__file__.startswith(sys.argv[1]) and replay.__name__ == "apex.replay"

        from apex.amp._amp_state import _amp_state as state
        import apex, amp_C
        from apex import amp, optimizers
        from apex.amp import _amp_state, amp as inner
        from apex.contrib import xentropy
        from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
        from apex.fp16_utils import *
        from apex.multi_tensor_apply import multi_tensor_applier
        from apex.normalization.fused_layer_norm import FusedLayerNorm
        from apex.parallel import DistributedDataParallel, Reducer
        from apex.parallel.distributed import flat_dist_call
        from apex.parallel.LARC import LARC
        from fairscale.nn import checkpoint_wrapper
        from fairscale.nn.checkpoint import is_recomputing
        from fairscale.nn.checkpoint.checkpoint_activations import disable_checkpointing
        from fairscale.nn.misc import checkpoint_wrapper
        from fairseq.modules.checkpoint_activations import unwrap_checkpoint
        from lightning_lite.plugins.precision.native_amp import MixedPrecision

        assert apex is halfstep.compat.apex and inner.initialize is amp.initialize
        assert state is _amp_state is amp._amp_state
        assert FP16_Optimizer and DynamicLossScaler and network_to_half and clip_grad_norm
        for line, error, advice in [
            ("import apex.transformer", ImportError, "real apex"),
            ("from apex.contrib import sparsity", ImportError, "real apex"),
            ("from apex.contrib.layer_norm.layer_norm import FastLayerNormFN", ImportError, ""),
            ("optimizers.FP16_Optimizer", AttributeError, "fp16_utils"),
            ("from amp_C import multi_tensor_lamb_stage1_cuda", ImportError, ""),
            ("from fairseq.models import Model", ImportError, "real fairseq"),
        ]:
            with pytest.raises(error, match=f"halfstep replaces.*{advice}"):
                exec(line)
        assert "paddle" not in sys.modules
    """
    python(code, tmp_path)


@pytest.mark.parametrize("imported_first", ["", "import apex.optimizers, fairscale.nn"])
def test_real_packages_keep_their_other_modules(tmp_path, imported_first):
    files = {
        "apex/__init__.py": "from . import optimizers",
        "apex/optimizers/__init__.py": "FusedAdam = 'real'",
        "apex/contrib.py": "NAME = 'real'",
        "amp_C.py": "multi_tensor_scale = 'real'",
        "fairseq/__init__.py": "",
        "fairseq/modules/__init__.py": "LayerNorm = 'real'",
        "fairseq/modules/checkpoint_activations.py": "checkpoint_wrapper = 'real'",
        "fairscale/__init__.py": "",
        "fairscale/nn/__init__.py": "from .checkpoint import checkpoint_wrapper\nPipe = 'real'",
        "fairscale/nn/checkpoint/__init__.py": "from .checkpoint_activations import *",
        "fairscale/nn/checkpoint/checkpoint_activations.py": "checkpoint_wrapper = 'real'",
    }
    write(tmp_path, files)
    code = """
        import sys
        sys.path.append(sys.argv[1])
        exec(sys.argv[2])
        import halfstep
        halfstep.compat.install()
        import amp_C, apex.contrib, fairscale.nn, fairseq.modules.checkpoint_activations
        from apex.parallel.LARC import LARC

        real = [apex.optimizers.FusedAdam, apex.contrib.NAME, amp_C.multi_tensor_scale]
        assert {*real, fairscale.nn.Pipe, fairseq.modules.LayerNorm} == {"real"}
        ours = [apex.amp.initialize, apex.optimizers.FusedLAMB, fairscale.nn.checkpoint_wrapper]
        ours.append(fairseq.modules.checkpoint_activations.checkpoint_wrapper)
        assert all(each.__module__.startswith("halfstep.") for each in ours)
        from apex.amp._amp_state import _amp_state
        assert _amp_state is apex.amp._amp_state
    """
    python(code, tmp_path, imported_first)


@pytest.mark.parametrize("program", [["tool.py"], ["-m", "tool"]])
def test_run_is_plain_python_with_the_old_paths_even_in_spawned_workers(tmp_path, program):
    tool = """
        import importlib.util, json, multiprocessing, sys
        assert importlib.util.find_spec("apex")

        if __name__ == "__main__":
            early = "torch" in sys.modules
            worker = multiprocessing.get_context("spawn").Process(target=print)
            worker.start()
            worker.join()
            print(json.dumps([sys.argv, early, worker.exitcode, sys.customized, sys.flags.quiet]))
            sys.exit(7)
    """
    write(tmp_path, {"tool.py": tool, "site/sitecustomize.py": "import sys; sys.customized = 1"})
    arguments = ["-h", "--", "-m", "two words", "--version"]
    process = start(tmp_path, *program, *arguments, options=["-q"])
    output, errors = process.communicate()
    assert process.returncode == 7, errors
    (name, *given), *facts = json.loads(output)
    assert (Path(name).name, given, facts) == ("tool.py", arguments, [False, 0, 1, 1])


def test_a_signal_reaches_the_program(tmp_path):
    write(tmp_path, {"wait.py": "import time; print(flush=True); time.sleep(60)"})
    with start(tmp_path, "wait.py") as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_a_missing_script_gets_one_line(capsys):
    from halfstep.cli import main

    assert main(["run", "absent.py"]) == main(["run"]) == 1
    first, _ = capsys.readouterr().err.splitlines()
    assert "'absent.py': no such file" in first


@pytest.mark.parametrize("size", ["lots", "6", "0GiB", "120%", ""])
def test_a_bad_size_is_refused_before_the_script_starts(size, capsys):
    from halfstep.cli import main

    # Were it to start, it would take this process's place.
    assert main(["run", "--memory", size, "-m", "this"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"halfstep: --memory={size!r}")


@pytest.mark.parametrize("uses_amp", [False, True])
def test_the_memory_flag_reaches_children_or_says_that_it_did_nothing(
    tmp_path, uses_amp, monkeypatch
):
    launcher = """
        import subprocess, sys
        assert sys.argv[2:] == ["--memory", "its own"]
        subprocess.run([sys.executable, "-c", "pass"], check=True)
        subprocess.run([sys.executable, sys.argv[1]], check=True)
        sys.exit(7)
    """
    worker = """
        import torch
        from apex import amp
        from halfstep.memory.regions import is_recomputed
        model = amp.initialize(torch.nn.TransformerEncoderLayer(8, 2), verbosity=0)
        assert any(map(is_recomputed, model.modules()))
    """
    write(tmp_path, {"launcher.py": launcher, "worker.py": worker if uses_amp else ""})
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    process = start(tmp_path, "--memory", "80%", "launcher.py", "worker.py", "--memory", "its own")
    _, errors = process.communicate()
    assert process.returncode == 7, errors
    assert errors.count("--memory 80% did nothing") == (not uses_amp)
    assert not list(scratch.glob("halfstep*"))
