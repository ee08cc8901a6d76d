"""Answer the old import paths with the modules of `halfstep.compat`.

This file imports only the standard library. `halfstep run` loads it alone as Python starts, so
that a script can still set environment variables before torch reads them.
"""

import dis
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOME = "halfstep.compat."
_ROOTS = ("apex", "amp_C", "fairseq", "fairscale", "lightning_lite")
# We have one corner of each, so a program that asks whether they are installed is told no.
_FRAGMENTS = ("fairseq", "fairscale", "lightning_lite")
# Ours even where the real package has them.
_REPLACED_MODULES = (
    "apex.amp",
    "fairseq.modules.checkpoint_activations",
    "fairscale.nn.checkpoint.checkpoint_activations",
)
_REPLACED_NAMES = ("checkpoint_wrapper", "is_checkpointing", "is_recomputing", "MixedPrecision")
_INSTEAD = {
    "FP16_Optimizer": "Use apex.fp16_utils.FP16_Optimizer.",
    "wrap_optimizer": "Use amp.initialize(model, optimizer, num_losses=n) and amp.scale_loss.",
}


def install() -> None:
    """Make `apex`, `amp_C`, `fairseq`, `fairscale` and `lightning_lite` importable.

    A real package of such a name keeps its other modules. Calling this twice is harmless.
    """
    if any(getattr(finder, "halfstep_roots", None) == _ROOTS for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    for name in sorted(name for name in sys.modules if name.partition(".")[0] in _ROOTS):
        module = sys.modules.get(name)
        if module is None or _is_ours(module):
            continue
        if name in _REPLACED_MODULES:
            for loaded in _loaded(name):
                del sys.modules[loaded]
            importlib.import_module(name)
        elif _is_provided(name):
            _supplement(module, name)


def not_provided(path: str) -> str:
    """What to tell someone who asks for a name that we lack."""
    path = path.removeprefix(_HOME)
    root, name = path.partition(".")[0], path.rpartition(".")[2]
    general = f"Use torch's own equivalent, or install the real {root}, which keeps its modules."
    return (
        f"halfstep replaces {root} here, and does not provide {path!r}. "
        f"{_INSTEAD.get(name, general)} halfstep's docs/migration.md lists what is provided."
    )


def explain_missing_names(library: str) -> None:
    """Have each of its modules answer with `not_provided`. Call it once all are imported."""
    for name, module in _loaded(library).items():
        vars(module).setdefault("__getattr__", functools.partial(_refuse, name))


def _refuse(module: str, name: str) -> Any:
    caller = sys._getframe(1)
    # `from module import name` would replace an AttributeError's message with its own.
    importing = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
    if importing and _in_bare_folder(old := f"{module.removeprefix(_HOME)}.{name}"):
        return importlib.import_module(old)
    if importing and f"{module}.{name}" not in sys.modules:
        raise ImportError(not_provided(f"{module}.{name}"))
    raise AttributeError(not_provided(f"{module}.{name}"))


def _loaded(package: str) -> dict[str, ModuleType]:
    """The package and its submodules, as far as they have been imported."""
    modules = sys.modules.copy()
    return {name: modules[name] for name in modules if f"{name}.".startswith(f"{package}.")}


def _is_ours(module: object) -> bool:
    return getattr(module, "__name__", "").startswith(_HOME)


def _is_provided(name: str) -> bool:
    """By its file: asking the import system would import torch."""
    path = os.path.join(os.path.dirname(__file__), *name.split("."))
    return os.path.isfile(f"{path}.py") or os.path.isfile(os.path.join(path, "__init__.py"))


def _supplement(real: ModuleType, name: str) -> None:
    """Give a real module the names that only our module of that path has."""
    ours = importlib.import_module(_HOME + name)
    offered = getattr(ours, "__all__", ())
    vars(real).update({key: getattr(ours, key) for key in _REPLACED_NAMES if key in offered})
    own_lookup = vars(real).get("__getattr__")

    def lookup(key: str) -> Any:
        try:
            if own_lookup is not None:
                return own_lookup(key)
        except AttributeError:
            pass
        if key not in offered:
            raise AttributeError(f"module {name!r} has no attribute {key!r}")
        value = getattr(ours, key)
        if isinstance(value, ModuleType) and hasattr(real, "__path__"):
            return importlib.import_module(f"{name}.{key}")  # the real one, if it exists
        return value

    vars(real)["__getattr__"] = lookup


def _real(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What Python would find without us."""
    others = (f for f in sys.meta_path if not hasattr(f, "halfstep_roots"))
    found = (finder.find_spec(name, path) for finder in others if hasattr(finder, "find_spec"))
    return next(filter(None, found), None)


def _in_bare_folder(name: str) -> ModuleSpec | None:
    """A module of the program's own, in a folder that has one of our names and no `__init__`."""
    root = name.rpartition(".")[0]
    folder = _real(root, None) if root in _ROOTS and _is_ours(sys.modules.get(root)) else None
    if folder is None or folder.loader is not None or _is_provided(name):
        return None
    return _real(name, list(folder.submodule_search_locations or ()))


def _is_probed() -> bool:
    """Whether the finder's caller is `importlib.util.find_spec`, which only asks what is there."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.endswith("importlib._bootstrap>"):
        frame = frame.f_back
    return frame is not None and frame.f_globals is vars(importlib.util)


class _Finder:
    """Finds our module for an old path, or the real one with our names added."""

    halfstep_roots = _ROOTS

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _ROOTS:
            return None
        under_ours = _is_ours(sys.modules.get(name.rpartition(".")[0]))
        if not _is_provided(name):
            own = _in_bare_folder(name)
            if under_ours and own is None and not _is_probed():
                raise ModuleNotFoundError(not_provided(name), name=name)
            return own
        real: Any = None if under_ours or name in _REPLACED_MODULES else _real(name, path)
        # A bare folder, such as a clone of the project beside the script, is no installation.
        if real is None or (real.loader is None and name in _ROOTS):
            if name in _FRAGMENTS and _is_probed():
                return None
            return ModuleSpec(name, _Alias(), origin=_HOME + name)  # type: ignore[arg-type]
        if real.loader is not None:
            real.loader = _Supplementing(real.loader)
        return real


class _Alias:
    """A loader that registers our module under the old path."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        importlib.import_module(_HOME + name)
        # The submodules too: importing one later would overwrite its parent's attribute of that
        # name, and `amp._amp_state` is not the module.
        for key, module in _loaded(_HOME + name).items():
            sys.modules[key.removeprefix(_HOME)] = module


class _Supplementing:
    """A real module's own loader, followed by `_supplement`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _supplement(module, module.__name__)
