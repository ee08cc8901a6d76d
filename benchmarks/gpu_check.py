"""Test and measure halfstep on this machine's GPU, and write one report. No network is used.

The CUDA tests run first. Then halfstep trains beside stock torch, at sizes chosen for the GPU's
free memory. The exit status is 1 if a test failed, halfstep crashed or the check is incomplete.
A missed speed target is only reported.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any

from gpu_report import JOBS, Findings

# Torch is imported only by child processes, so that they have all of the GPU's memory, and so that
# one that hangs or crashes costs only its own row.
ROOT = Path(__file__).resolve().parents[1]
_TESTS = [
    *("tests/gpu", "tests/compact/test_runs.py", "tests/kernels/test_every_backend.py"),
    *("tests/kernels/test_new_rule.py", "-k", "gpu or triton"),
]
_TESTS_SHARE, _JOB_SHARE = 0.4, 0.2  # of the time limit, at most


@contextlib.contextmanager
def child(*arguments: str, **streams: Any) -> Iterator[subprocess.Popen[str]]:
    """Python on this checkout's halfstep. It ends with the context, and so do its own children."""
    paths = [str(ROOT / "src"), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env={**os.environ, **offline, "PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
        **streams,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_tests(options: argparse.Namespace, seconds: float) -> tuple[bool, str]:
    """Whether they passed, and what pytest said."""
    if missing := [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        return False, f"The tests did not run. They need: pip install {' '.join(missing)}"
    arguments = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    arguments += ["--continue-on-collection-errors", *["--simulate"] * options.simulate]
    arguments += options.tests or (["tests/gpu"] if options.simulate else _TESTS)
    with tempfile.TemporaryFile("w+") as log, child(*arguments, stdout=log, stderr=log) as process:
        note = ""
        try:
            process.wait(0.95 * seconds)
        except subprocess.TimeoutExpired:
            note = f"\nThe tests were stopped after {seconds:.0f} s. --minutes gives them longer."
            process.send_signal(signal.SIGINT)  # pytest then reports what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05 * seconds)
        log.seek(0)
        return process.returncode == 0 and not note, log.read() + note


def results_of(options: argparse.Namespace, jobs: list[str], deadline: float) -> Iterator[Any]:
    """One for each job, from one process. If that dies or hangs, the last says so."""
    flags = ["--simulate"] * options.simulate + ["--plain"] * options.plain
    worker = str(ROOT / "benchmarks/gpu_steps.py"), *flags, *jobs
    with (
        tempfile.TemporaryFile("w+") as log,
        child(*worker, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        lines: queue.SimpleQueue[str] = queue.SimpleQueue()

        def read() -> None:
            for line in process.stdout:
                lines.put(line)
            lines.put("")

        threading.Thread(target=read, daemon=True).start()
        for _ in jobs:
            seconds = max(0.0, min(_JOB_SHARE * 60 * options.minutes, deadline - monotonic()))
            try:
                line = lines.get(timeout=seconds)
            except queue.Empty:
                yield {"outcome": "out of time"}
                return
            if not line:
                log.seek(0)
                yield {"outcome": "failed", "notes": [log.read()[-3000:] or "The process died."]}
                return
            result = json.loads(line)
            yield result
            if result.get("outcome") == "failed":  # a CUDA error spoils its whole process
                return


def check(options: argparse.Namespace, findings: Findings, deadline: float) -> None:
    print("Running the tests.", file=sys.stderr)
    seconds = min(_TESTS_SHARE * 60 * options.minutes, deadline - monotonic())
    findings.tests_passed, findings.test_log = run_tests(options, seconds)
    while (jobs := [job for job in JOBS if job not in findings.rows]) and monotonic() < deadline:
        for job, result in zip(jobs, results_of(options, jobs, deadline), strict=False):
            findings.rows[job] = result
            print(f"{job}: {result.get('outcome', 'measured')}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), metavar="FILE")
    parser.add_argument("--minutes", type=float, default=9.5, help="time limit (default: 9.5)")
    parser.add_argument("--plain", action="store_true", help="leave transformers' Llama out")
    parser.add_argument("--simulate", action="store_true", help="try this script without a GPU")
    parser.add_argument("--tests", nargs="+", metavar="TEST", help="run only these tests")
    options = parser.parse_args()
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be a positive number")
    if options.output.is_dir() or not os.access(options.output.parent, os.W_OK):
        parser.error(f"cannot write the file {options.output}; name another with --output")
    started = monotonic()
    deadline = started + 60 * options.minutes
    for name in ("SIGTERM", "SIGHUP"):  # or the children would go on
        signal.signal(getattr(signal, name), signal.default_int_handler)

    [machine] = results_of(options, ["machine"], deadline)
    if "outcome" in machine:
        reason = "\n".join(machine.get("notes", ["Torch did not start in time; raise --minutes."]))
        sys.exit(f"halfstep: {reason}")
    findings = Findings(machine)
    with contextlib.suppress(KeyboardInterrupt):
        check(options, findings, deadline)
    report = findings.markdown(monotonic() - started)
    options.output.write_text(report)
    print(f"{report}\nThis report is in {options.output}.")
    sys.exit(0 if findings.is_sound() else 1)


if __name__ == "__main__":
    main()
