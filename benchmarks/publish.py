"""Measure the manual's figures, and rewrite its tables and its plot.

    python benchmarks/publish.py                  # everything, three runs of each
    python benchmarks/publish.py gpt gpt-peaks    # sections, or the groups timed, untimed and jobs
    python benchmarks/publish.py --list           # the sections, and what each has so far
    python benchmarks/publish.py --runs 0         # only rewrite, from the results that there are

Run 1 of every section comes first, then run 2. What each process has measured is kept, so stop at
any time: the same command goes on from there. The runs of a figure are all of one source and one
machine, which the table's caption names. A table without any results stays as it is.

The sections of steps and their peaks need a CPU with bf16, and those that end in -wide one without.
Those for the other kind are left out.

The groups timed and jobs need a quiet machine. An untimed section takes one thread, and several
commands for the same sections share the work. It needs Linux and the extra `benchmarks`.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from publishing import markup, plot, tables
from publishing.results import Measured, Origin, Results, locked, source_digest, write_whole
from publishing.sections import Call, Section, every_section

HERE = Path(__file__).resolve().parent


def current_source() -> str:
    if (spec := importlib.util.find_spec("halfstep")) is None:
        sys.exit("publish.py: halfstep is not installed: pip install -e '.[benchmarks]'")
    return source_digest(Path(spec.origin).parent, HERE)


def origin_of(section: Section, source: str) -> Origin:
    from reporting import machine  # torch is slow to import, and a wrong argument needs none

    return Origin(source, machine(threads=1 if section.group == "untimed" else None))


def suited(sections: list[Section]) -> list[Section]:
    import torch

    from halfstep.internals import cpu_multiplies_in

    has_bf16 = cpu_multiplies_in(torch.bfloat16)
    if others := [each.name for each in sections if each.bf16 is (not has_bf16)]:
        kind = "without" if has_bf16 else "with"
        print(f"Left out, since they need a CPU {kind} bf16: {', '.join(others)}")
    return [each for each in sections if each.name not in others]


def commit() -> str:
    """Only a note. A digest of the source identifies results, since it sees uncommitted edits."""
    command = ["git", "-C", HERE, "describe", "--always", "--dirty"]
    with suppress(FileNotFoundError):
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""


def in_new_process(call: Call, one_thread: bool, folder: Path) -> Any:
    """It works in a folder of its own, and is ended with its children if this process stops."""
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if one_thread:
        environment |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        result, log = Path(scratch, "result.json"), Path(scratch, "log")
        command = [sys.executable, HERE / "worker.py", call.function, json.dumps(call.keywords)]
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                [*command, result], cwd=scratch, env=environment, process_group=0, **streams
            )
            try:
                process.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            ending = log.read_text(errors="replace")[-3000:]
            raise ChildProcessError(f"exit status {process.returncode}\n{ending}")
        return json.loads(result.read_text())


def measure(sections: list[Section], results: Results, runs: int, source: str) -> list[str]:
    """Returns what went wrong. A section that fails does not hold up the others."""
    failed = {}
    origins = [(each, origin_of(each, source)) for each in sections]
    for section, run, name, call, path in results.missing(origins, runs):
        if section.name in failed:
            continue
        label = f"{section.name}, run {run}" + (f", {name}" if len(section.calls) > 1 else "")
        started = time.monotonic()
        try:
            result = in_new_process(call, section.group == "untimed", results.folder)
        except ChildProcessError as error:
            print(f"{label} failed with {error}", file=sys.stderr)
            failed[section.name] = f"{label} failed"
            continue
        if current_source() != source:
            return [*failed.values(), f"the source changed, so {label} was dropped: start again"]
        seconds, origin = time.monotonic() - started, origin_of(section, source)
        results.save(path, origin, run, result, seconds, commit=commit(), call=call)
        print(f"{label}: {seconds:.0f} s", flush=True)
    return list(failed.values())


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def write(measured: dict[str, Measured | None], root: Path) -> None:
    """No page changes if one has a wrong marker."""
    texts = {}
    for page in pages(root):
        before = page.read_text(encoding="utf-8")
        try:
            after = markup.rewrite(before, partial(tables.fill, measured))
        except ValueError as error:
            sys.exit(f"publish.py: {page}: {error}")
        if after != before:
            texts[page] = after
    for page, text in texts.items():
        write_whole(page, text)
        print(f"Rewrote {page}")


def draw(measured: dict[str, Measured | None], path: Path) -> list[str]:
    """Returns what went wrong."""
    if not (measured["gpt"] and measured["gpt-peaks"]):
        return []
    if importlib.util.find_spec("matplotlib") is None:
        return [f"{path} was not drawn: pip install matplotlib, and repeat with --runs 0"]
    plot.draw(tables.Figures(measured), path)
    return []


def listing(sections: list[Section], measured: dict[str, Measured | None], source: str) -> str:
    rows = []
    for each in sections:
        runs = seconds = ""
        if found := measured[each.name]:
            runs, seconds = str(len(found.runs)), f"{found.seconds:.0f}"
            if found.origin != origin_of(each, source):
                runs = markup.provenance(len(found.runs), found.origin)
        rows.append((each.name, each.group, runs, seconds))
    return markup.table(("Section", "Group", f"Runs of source {source}", "Seconds a run"), rows, 2)


def parse() -> tuple[argparse.Namespace, list[Section]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="SECTION")
    parser.add_argument("--runs", type=int, default=3, help="to have of each section (default: 3)")
    parser.add_argument("--list", action="store_true", help="measure and write nothing")
    parser.add_argument("--results", type=Path, default=HERE / "results", metavar="FOLDER")
    parser.add_argument(
        "--small", action="store_true", help="try it at tiny sizes, on a copy of the manual"
    )
    options = parser.parse_args()
    if options.runs < 0:
        parser.error("--runs cannot be negative")
    if sys.platform != "linux":
        parser.error("resident memory is read from Linux's /proc")
    known = every_section(options.small)
    chosen = {} if options.names else known
    for name in options.names:
        if not (found := {k: each for k, each in known.items() if name in (k, each.group)}):
            parser.error(f"no section {name!r}: use timed, untimed, jobs, {', '.join(known)}")
        chosen |= found
    return options, list(chosen.values())


def main() -> None:
    (options, chosen), source, problems = parse(), current_source(), []
    results, root = Results(options.results.resolve()), HERE.parent
    if options.small:
        results = Results(root := results.folder / "small")
        (root / "docs").mkdir(parents=True, exist_ok=True)
        for page in pages(HERE.parent):
            shutil.copy(page, root / page.relative_to(HERE.parent))

    def so_far() -> dict[str, Measured | None]:
        sections = every_section(options.small).items()
        return {name: results.measured(each, origin_of(each, source)) for name, each in sections}

    if options.list:
        return print(listing(chosen, so_far(), source))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        problems += measure(suited(chosen), results, options.runs, source)
    except KeyboardInterrupt:
        problems.append("stopped; the same command goes on from here")
    with locked(results.folder / "pages.lock"):
        write(measured := so_far(), root)
        problems += draw(measured, root / "docs" / "budgets.svg")
    for name, found in measured.items():
        if found and found.origin.source != source:
            print(f"{name} is shown from source {found.origin.source}, and this is {source}.")
    if problems:
        sys.exit("\n".join(f"publish.py: {each}" for each in problems))


if __name__ == "__main__":
    main()
