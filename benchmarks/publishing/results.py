"""Raw results on disk: a file for each finished call, in a folder for each source and machine."""

import fcntl
import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from publishing.sections import Call, Section

Run = dict[str, Any]  # the result of each of a section's calls


class Origin(NamedTuple):
    """Runs go into one figure only if they have this in common."""

    source: str
    machine: str


class Measured(NamedTuple):
    """The finished runs of a section, and the seconds that the last one took."""

    origin: Origin
    runs: list[Run]
    seconds: float


def source_digest(package: Path, benchmarks: Path) -> str:
    """Of halfstep and the scripts that measure it. Edits to the manual or its tables keep it."""
    files = {f"halfstep/{p.relative_to(package).as_posix()}": p for p in package.rglob("*.py")}
    files |= {p.name: p for p in benchmarks.glob("*.py") if p.name != "publish.py"}
    return _digest({name: path.read_text(encoding="utf-8") for name, path in files.items()})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def write_whole(path: Path, text: str) -> None:
    """Stopping meanwhile leaves the file as it was."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


class Results:
    """A folder of results, which several commands can fill at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, section: Section, origin: Origin, run: int, call: Call) -> Path:
        return self.folder / section.name / _digest(origin) / f"{run}-{_digest(call)}.json"

    def missing(
        self, origins: list[tuple[Section, Origin]], runs: int
    ) -> Iterator[tuple[Section, int, str, Call, Path]]:
        """Run 1 of every section, then run 2. A call is claimed until the next is asked for."""
        for run in range(1, runs + 1):
            for section, origin in origins:
                for name, call in section.calls_of(run).items():
                    path = self.path(section, origin, run, call)
                    with locked(path.with_suffix(".lock"), wait=False) as ours:
                        if ours and not path.exists():
                            yield section, run, name, call, path

    def save(
        self, path: Path, origin: Origin, run: int, result: Any, seconds: float, **notes: Any
    ) -> None:
        record = {"origin": origin, "run": run, **notes, "at": time.time(), "seconds": seconds}
        write_whole(path, json.dumps(record | {"result": result}, indent=1))

    def measured(self, section: Section, preferred: Origin) -> Measured | None:
        """The runs of the preferred origin, or if it has none, those of the latest that has."""
        records = [json.loads(p.read_text()) for p in self.folder.glob(f"{section.name}/*/*.json")]
        records.sort(key=lambda record: -record["at"])
        numbers = sorted({record["run"] for record in records})
        for origin in dict.fromkeys([preferred, *(Origin(*each["origin"]) for each in records)]):
            runs = [run for n in numbers if (run := self._records(section, origin, n))]
            if runs:
                results = [{name: each["result"] for name, each in run.items()} for run in runs]
                return Measured(origin, results, sum(r["seconds"] for r in runs[-1].values()))
        return None

    def _records(self, section: Section, origin: Origin, run: int) -> dict[str, Any] | None:
        paths = {k: self.path(section, origin, run, c) for k, c in section.calls_of(run).items()}
        if not all(path.exists() for path in paths.values()):
            return None
        return {name: json.loads(path.read_text()) for name, path in paths.items()}


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Gives whether this process has the lock, which ends with the process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            ours = True
        except BlockingIOError:
            ours = False
        yield ours
