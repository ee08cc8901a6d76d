"""Describe the public interface as plain data, and compare two descriptions.

    python tests/released/interface.py

adds the names that are new to `interface.json`. It leaves every recorded entry as it is.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import runpy
from contextlib import suppress
from pathlib import Path
from unittest import mock

import halfstep.compat

RECORD = Path(__file__).with_name("interface.json")

_MODULES = {
    "halfstep": None,
    "halfstep.optim": ("AdamW", "SGD"),
    "halfstep.compat": None,
    "halfstep.integrations.lightning": None,
    "halfstep.integrations.transformers": ("prepare_trainer",),
    "halfstep.compat.apex.amp._amp_state": ("_amp_state", "master_params", "maybe_print"),
    "halfstep.compat.apex.amp.amp": ("init", "half_function", "float_function", "promote_function"),
}
_NOT_IN_APEX = ("advance_numbers", "start_casting", "override", "rule")
_MADE_BY_HALFSTEP = (
    "Run",
    "Step",
    "Report",
    "Diagnosis",
    "Plan",
)  # so their constructors are private
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("halfstep")


def _exports(module):
    if "__all__" in vars(module):
        return module.__all__
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (name.isupper() or getattr(value, "__module__", None) == module.__name__)
    ]


def public_names():
    """Each as "module:name" or "module:Class.member"."""
    found = pkgutil.walk_packages(halfstep.compat.__path__, "halfstep.compat.")
    modules = {each.name: None for each in found if "._" not in each.name} | _MODULES
    seen = set()
    for path, listed in modules.items():
        module = importlib.import_module(path)
        for name in listed or _exports(module):
            if name in _NOT_IN_APEX:
                continue
            yield f"{path}:{name}"
            value = getattr(module, name)
            if inspect.isclass(value) and value not in seen:
                seen.add(value)
                members = {key for kind in filter(_is_ours, value.__mro__) for key in vars(kind)}
                for member in sorted(members - {*_NOT_IN_APEX}):
                    if not member.startswith("_") or member == "__call__":
                        yield f"{path}:{name}.{member}"


def _parameters(function):
    return [
        " ".join(
            [each.kind.name, each.name, *[repr(each.default)] * (each.default is not each.empty)]
        )
        for each in inspect.signature(function).parameters.values()
    ]


def describe(name):
    path, _, attributes = name.partition(":")
    value = importlib.import_module(path)
    for attribute in attributes.split("."):
        value = getattr(value, attribute)
    if inspect.ismodule(value):
        return {"is": "module"}
    if isinstance(value, property):
        return {"is": "property", "can": ["get", "set"] if value.fset else ["get"]}
    if not callable(value):
        return {"is": "value"}
    if not (inspect.isclass(value) or _is_ours(value)):  # torch may change its own signatures
        return {"is": "callable"}
    if not inspect.isclass(value):
        return {"is": "callable", "parameters": _parameters(value)}
    bases = {kind.__name__ for kind in value.__mro__[:-1] if not _is_ours(kind)}
    entry = {"is": "class", "bases": sorted(base for base in bases if base[0] != "_")}
    if dataclasses.is_dataclass(value):
        entry["fields"] = [field.name for field in dataclasses.fields(value)]
    if attributes not in _MADE_BY_HALFSTEP and _is_ours(value.__init__):
        entry["parameters"] = _parameters(value)
    return entry


def _commands(name, parser):
    arguments, flags = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _commands(f"{name} {command}", inner)
        elif action.option_strings:
            shape = f"nargs={action.nargs} default={action.default!r} required={action.required}"
            flags += [f"{flag} {shape}" for flag in action.option_strings]
        else:
            optional = [repr(action.default)] * (action.nargs in ("?", "*", "..."))
            arguments.append(" ".join(["POSITIONAL_ONLY", f"nargs={action.nargs}", *optional]))
    yield name, {"is": "command", "parameters": arguments, "flags": flags}


def commands():
    """Read from the parser that `python -m halfstep` builds, wherever that is done."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, suppress(SystemExit):
        runpy.run_module("halfstep", run_name="__main__")
    return dict(_commands("halfstep", parse.call_args.args[0]))


def _keeps_parameters(old, new):
    """Old calls mean the same: additions are optional, and shift no positional argument."""
    required = [" ".join(p.split()[:2]) for p in new]  # one may have gained a default
    new = [bare if bare in old else p for p, bare in zip(new, required, strict=True)]
    before, after = ([p for p in each if p.startswith(_POSITIONAL)] for each in (old, new))
    added = [p for p in new if p not in old]
    return (
        [p for p in new if p in old] == old
        and after[: len(before)] == before
        and all(p.startswith("VAR_") or p.count(" ") > 1 for p in added)
    )


def breaks(old, new):
    """The aspects of a recorded entry that the present one no longer honours."""

    def kept(aspect, recorded, present):
        if aspect == "is":
            return present == recorded
        if aspect == "parameters":
            return _keeps_parameters(recorded, present)
        if aspect == "flags" and any("required=True" in f for f in {*present} - {*recorded}):
            return False
        return {*recorded} <= {*present}

    return [key for key, value in old.items() if not kept(key, value, new.get(key, []))]


if __name__ == "__main__":
    entries = {name: describe(name) for name in public_names()} | commands()
    entries |= json.loads(RECORD.read_text()) if RECORD.exists() else {}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(entries.items())]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
