"""Show a sharded run to a trainer's own checkpoint code as a stock fp32 model and optimizer.

That code reads and fills tensors in place, so it would see only 16 bits. Its files keep their
format, and move freely between runs with halfstep and without.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import internals
from halfstep.containers import map_nested
from halfstep.internals import fsdp
from halfstep.interrupts import uninterrupted
from halfstep.kernels.rules import trace
from halfstep.optim.binding import BoundOptimizer
from halfstep.ranks.fsdp import ShardState
from halfstep.saving import files
from halfstep.saving.optimizers import Incoming
from halfstep.stepping import Engine
from halfstep.weights import moments
from halfstep.weights.state import ParameterState

FORMAT, VERSION = "halfstep.compact_moments", 1
Codes = Mapping[str, Any]  # what `codes_of` made on this rank; empty if a checkpoint has none


def reshard(engine: Engine) -> None:
    """After a forward pass with no backward, some modules hold gathered weights, and not ours."""
    for model in engine.models:
        fsdp.reshard(model)


@contextmanager
def masters_in_place(engine: Engine, *, loading: bool) -> Iterator[dict[Tensor, Tensor]]:
    """Meanwhile the modules hold fp32 copies of the masters. Yields them, by their weights.

    If `loading`, they become the masters afterwards. They are then on the device, since torch
    refuses to load a model that lies on two.
    """
    engine.current.settle(quietly=loading)
    if not loading:
        engine.check_whole()
    reshard(engine)
    modules = dict.fromkeys(module for model in engine.models for module in model.modules())
    copies: dict[Tensor, Tensor] = {}
    with ExitStack() as stack:
        stack.callback(lambda: [engine.states.pop(each, None) for each in copies.values()])
        for module in modules if loading else ():  # FSDP adopts whatever has been loaded
            stack.callback(fsdp.adopt_parameters, module)
        for module in modules:
            for name, weight in internals.own_parameters(module).items():
                if (state := engine.states[weight]).extra() is None:
                    continue
                if weight not in copies:
                    master = like_parameter(state, state.read(), to_host=not loading)
                    copies[weight] = nn.Parameter(master, weight.requires_grad)
                stack.callback(setattr, module, name, weight)
                setattr(module, name, copies[weight])
        yield copies
    with uninterrupted():
        for original, copy in copies.items() if loading else ():
            engine.states[original].write(fsdp.local(copy))


def like_parameter(state: ParameterState, part: Tensor, *, to_host: bool = True) -> Tensor:
    """This rank's `part`, split over the ranks as the parameter is."""
    whole = state.spread(part) if isinstance(state, ShardState) else part
    return whole.cpu() if to_host else whole


class StandIn(Optimizer):
    """Takes an optimizer's place, with torch's state for every trained parameter, on the host.

    `copies` are the parameters that the model holds meanwhile. What it loads waits for `finish`.
    """

    def __init__(
        self, engine: Engine, optimizer: Optimizer, copies: Mapping[Tensor, Tensor], loading: bool
    ) -> None:
        engine.current.settle(quietly=loading)
        engine.refresh()
        reshard(engine)
        bound: Any = engine.bound(optimizer)
        groups, state = [], defaultdict[Tensor, Any](dict)
        for group in optimizer.param_groups:
            groups.append({**group, "params": [copies.get(w, w) for w in group["params"]]})
            for weight in (w for w in group["params"] if w.requires_grad):
                if entry := _stock_entry(bound, group, engine.states[weight], blank=loading):
                    state[copies.get(weight, weight)] = entry
        self.__setstate__({"defaults": optimizer.defaults, "state": state, "param_groups": groups})
        self._engine, self._bound, self._loaded = engine, bound, dict[str, Any]()

    def step(self, closure: Any = None) -> Any:
        """Torch calls it to make the state of an optimizer that has none."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        ours, theirs = (
            [len(group["params"]) for group in groups]
            for groups in (self.param_groups, state_dict["param_groups"])
        )
        if ours != theirs:
            raise ValueError(
                f"The saved optimizer has groups of {theirs} parameters, and this one of {ours}. "
                "Build the same groups as the saved run did."
            )
        self._loaded = state_dict

    def finish(self, codes: Codes) -> None:
        """Give the optimizer what was loaded, if anything was."""
        if not self._loaded:
            return
        engine, bound, saved = self._engine, self._bound, self._loaded
        entries, by_name = {}, _entries_in(codes)
        with uninterrupted():
            pairs = zip(bound.optimizer.param_groups, saved["param_groups"], strict=True)
            for group, settings in pairs:
                for weight, key in zip(group["params"], settings["params"], strict=True):
                    entry = map_nested(fsdp.local, saved["state"].get(key, {}))
                    record = engine.states[weight]
                    entries[weight] = _as_it_was(bound, record, entry, by_name.get(record.name))
                group.update(settings, params=group["params"])
            engine.refresh()
            state = bound.local.state_dict()
            state["state"] = {i: entries[w] for i, w in enumerate(bound.weights) if entries[w]}
            incoming = Incoming(bound.local, engine.states, state)
            bound.local.optimizer.load_state_dict(incoming.first)
            incoming.finish()


def _stock_entry(bound: Any, group: Any, state: ParameterState, *, blank: bool) -> moments.Entry:
    """Zeros where there is no state yet, because torch loads only the keys that it finds here."""
    rule, weight = bound.rule.from_group(group), state.weight
    held = {} if blank else dict(bound.local.optimizer.state.get(weight) or {})
    moments.unpack(held, weight, bound.rule, to_host=True)
    entry = {}
    if trace(rule)[0].counts_steps:
        entry["step"] = torch.tensor(float(held.get("step", 0)), device="cpu")
    for key, _ in rule.kept():
        if (part := held.get(key)) is None:
            part = torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
        entry[key] = like_parameter(state, part)
    return entry


def _as_it_was(
    bound: BoundOptimizer, state: ParameterState, entry: moments.Entry, codes: moments.Entry | None
) -> moments.Entry:
    """The codes, if they are those of the entry's moments. Packing again would round again."""
    if codes is None or not (bound.compact and state.compact):
        return entry
    with suppress(ValueError):  # they are of another mesh
        moments.unpack(values := dict(codes), state.weight, bound.rule, to_host=True)
        if all(key in values and torch.equal(values[key], v.cpu()) for key, v in entry.items()):
            return codes
    return entry


def codes_of(engine: Engine) -> Codes:
    """What compact state needs beside the trainer's files, to resume bit for bit."""
    entries = {
        state.name: dict(entry)
        for bound in engine.optimizers
        for state, entry, _ in bound.entries()
        if bound.compact and state.compact and entry
    }
    return {"format": FORMAT, "version": VERSION, "codes": entries}


def _entries_in(codes: Codes) -> Mapping[str, moments.Entry]:
    """By the parameters' names."""
    if not codes:
        return {}
    where = "The checkpoint's halfstep_compact files, or its entry of that name,"
    cure = "remove them, and the fp32 moments are packed afresh. The optimizer was not loaded."
    if codes.get("format") != FORMAT:
        raise ValueError(f"{where} are not halfstep's compact moments. Restore or {cure}")
    if codes.get("version") != VERSION:
        raise ValueError(
            f"{where} were saved by a newer halfstep, in format version {codes.get('version')!r}; "
            f"this one reads up to {VERSION}. Upgrade halfstep, or {cure}"
        )
    return codes["codes"]


def write_codes(engine: Engine, folder: files.PathLike) -> None:
    if (codes := codes_of(engine))["codes"]:
        files.write(_codes_file(folder), dict(codes))


def read_codes(folder: files.PathLike) -> Codes:
    path = _codes_file(folder)
    return files.read(path, mapped=["codes"]) if path.is_file() else {}


def _codes_file(folder: files.PathLike) -> Path:
    return Path(folder, f"halfstep_compact_{dist.get_rank()}.pt")
