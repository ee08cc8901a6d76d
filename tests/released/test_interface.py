"""Every name, parameter and flag that has been released is still there. More may be added."""

import json

import pytest
from released.interface import RECORD, breaks, commands, describe

RECORDED = json.loads(RECORD.read_text())
NAMES = [name for name in RECORDED if ":" in name]


@pytest.mark.parametrize("module", sorted({name.partition(":")[0] for name in NAMES}))
def test_a_module_keeps_its_names_and_signatures(module):
    present = {name: describe(name) for name in NAMES if name.startswith(f"{module}:")}
    broken = [name for name, entry in present.items() if breaks(RECORDED[name], entry)]
    assert {name: present[name] for name in broken} == {name: RECORDED[name] for name in broken}


@pytest.mark.parametrize("command", [name for name in RECORDED if name not in NAMES])
def test_a_command_keeps_its_arguments(command):
    assert not breaks(RECORDED[command], commands()[command])


def example(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("changed", "allowed"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, e=0, c=2, **more: 0, True),
        (lambda a=0, b=1, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda z, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_only_optional_additions_pass(changed, allowed, monkeypatch):
    def entry(function):
        monkeypatch.setattr(function, "__module__", "halfstep")
        monkeypatch.setattr("halfstep.prepare", function)
        return describe("halfstep:prepare")

    assert breaks(entry(example), entry(changed)) == ([] if allowed else ["parameters"])
