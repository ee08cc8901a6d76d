"""Save a sharded run in a folder, through `torch.distributed.checkpoint`.

Each save fills a new subfolder. Only when all ranks have written does the file that names it get
replaced, so the last checkpoint stays whole whichever rank dies.
"""

import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import devices
from halfstep.devices import generators
from halfstep.internals import fsdp
from halfstep.interrupts import uninterrupted
from halfstep.optim.binding import BoundOptimizer
from halfstep.ranks.fsdp import ShardState
from halfstep.saving import bases, files, shards, snapshot
from halfstep.saving.optimizers import Incoming, put_moments
from halfstep.stepping import Engine
from halfstep.weights import quantised, slices
from halfstep.weights.moments import ORDER_KEY, unpack
from halfstep.weights.state import ParameterState, States

FORMAT, VERSION = "halfstep.sharded_run", 1
_INDEX, _PREFIX = "index.pt", "halfstep-shards-"


def save(engine: Engine, path: files.PathLike, extra: Any, *, frozen: bool) -> None:
    root, rank = Path(path).expanduser(), dist.get_rank()
    folder = root / engine.ranks.share(_PREFIX + secrets.token_hex(4), dist.group.WORLD)
    split: dict[str, shards.Source] = {}

    def check() -> None:
        engine.current.settle()
        engine.check_whole()
        if engine.unscaling.pending():
            raise RuntimeError("A sharded run is saved between steps. Call run.step() first.")

    def write_own() -> None:
        own = {**_collect(engine, split, base), "extra": extra}
        own.update({} if frozen else {"frozen": base})
        files.write(folder / f"rank{rank}.pt", snapshot.plain_numbers(own))

    def publish() -> None:
        if rank == 0:
            version = VERSION if frozen else snapshot.WITHOUT_BASE
            index = {"format": FORMAT, "version": version, "folder": folder.name}
            index.update(layout=_layout(engine), metadata_crc32=files.metadata_checksum(folder))
            files.write(root / _INDEX, index)
            for old in set(root.glob(f"{_PREFIX}*")) - {folder}:
                shutil.rmtree(old, ignore_errors=True)

    together(engine, check)
    base = {} if frozen else _records_of_base(engine)
    together(engine, write_own)
    with devices.made_current(engine.ranks.device):
        shards.write(folder, split, path, _codes(engine))
    together(engine, publish)


def load(engine: Engine, path: files.PathLike) -> Any:
    root = Path(path).expanduser()
    engine.current.settle(quietly=True)
    folder, own, same_layout, intact = together(engine, lambda: _read(engine, root))
    if engine.ranks.sum(torch.tensor([float(not intact)])).item():
        raise ValueError(
            f"A shard in {str(folder)!r} is truncated or damaged. Copy the folder again, or load "
            "an earlier one."
        )
    states = _states(engine)
    for name, record in own.get("frozen", {}).items():  # all ranks see the same
        bases.check_weight(name, states[name].parameter.detach().full_tensor(), States(), record)
    keys = defaultdict(list)
    for key, name in own["split"].items():
        keys[name].append(key)
    sizes, codes = {name: states[name].parameter.numel() for name in keys}, _codes(engine)

    def blanks(names: list[str]) -> dict[str, Tensor]:
        return {key: shards.blank(states[name], codes) for name in names for key in keys[name]}

    with uninterrupted(), engine.current.replacing():
        together(engine, lambda: _restore(engine, own, same_layout))
        for names in shards.batches(sizes):
            split = together(engine, partial(blanks, names))
            with devices.made_current(engine.ranks.device):
                shards.read(folder, split)
            together(engine, partial(_restore_shards, engine, own, names, split, same_layout))
    return own["extra"]


def _records_of_base(engine: Engine) -> dict[str, Any]:
    """Of the whole weights of which no rank has changed its part, so that any mesh can check."""
    states = {n: s for n, s in _states(engine).items() if isinstance(s, ShardState)}
    changed = [
        not (state.is_untouched() if state.weight.numel() else not state.weight.requires_grad)
        for state in states.values()
    ]
    counts = engine.ranks.sum(torch.tensor(changed, dtype=torch.float32)).tolist()
    return {
        name: bases.record_of(state.parameter.detach().full_tensor())
        for (name, state), count in zip(states.items(), counts, strict=True)
        if not count
    }


def together(engine: Engine, work: Callable[[], Any]) -> Any:
    """If `work` fails on one rank, all raise."""
    failed = torch.ones(1)
    try:
        if dist.get_world_size() != torch.Size(_layout(engine)).numel():
            raise RuntimeError("Only a run whose mesh holds all ranks can be saved or loaded.")
        result = work()
        failed.zero_()
    finally:
        failures = engine.ranks.sum(failed).item()
    if failures:
        raise RuntimeError("Another rank failed to save or load; see its traceback.")
    return result


def _layout(engine: Engine) -> list[int]:
    return [group.size() for group in engine.ranks.groups]


def _states(engine: Engine) -> dict[str, Any]:
    engine.refresh()
    return {state.name: state for state in engine.gradients.watched.values()}


def _buffers(engine: Engine) -> list[dict[str, Any]]:
    states = (model.state_dict(keep_vars=True) for model in engine.models)
    return [{k: v for k, v in s.items() if not isinstance(v, nn.Parameter)} for s in states]


def _codes(engine: Engine) -> set[Tensor]:
    return {w for group in engine.groups for w in group.quantised if not w.requires_grad}


def _scales(engine: Engine) -> list[dict[str, Any]]:
    """Records of those of 4-bit layers. They cannot be loaded, so they must be the same."""
    found = (quantised.scales_of_shards(m, m.state_dict(keep_vars=True)) for m in engine.models)
    return [{key: bases.record_of(value) for key, value in each.items()} for each in found]


def _outline(engine: Engine) -> dict[str, Any]:
    """What must be the same in the run that loads."""
    names = {state.parameter: name for name, state in _states(engine).items()}
    return {
        "parameters": {name: list(weight.shape) for weight, name in names.items()},
        "buffers": [
            {key: list(getattr(value, "shape", ())) for key, value in each.items()}
            for each in _buffers(engine)
        ],
        "optimizers": [snapshot.describe(b.optimizer, names) for b in engine.optimizers],
        "schedulers": [type(scheduler).__name__ for scheduler in engine.schedulers],
    }


def _collect(engine: Engine, split: dict[str, shards.Source], base: Any) -> dict[str, Any]:
    """This rank's own state. What is sharded goes into `split`, which reads it later, in fp32."""
    states = {name: state for name, state in _states(engine).items() if name not in base}
    owners = {name: name for name, state in states.items() if isinstance(state, ShardState)}
    codes = _codes(engine)
    for name in owners:
        state = states[name]
        split[name] = state, state.weight.detach if state.parameter in codes else state.read_to_host

    @lru_cache(1)
    def unpacked(bound: BoundOptimizer, state: ParameterState) -> dict[str, Any]:
        entry = dict(bound.optimizer.state.get(state.weight) or {})
        unpack(entry, state.weight, bound.rule, to_host=True)
        return entry

    def moment(bound: BoundOptimizer, state: ParameterState, key: str) -> Tensor:
        return unpacked(bound, state)[key]

    optimizers = []
    for index, bound in enumerate(engine.optimizers):
        entries = {}
        for state, held, _ in bound.entries():
            name, entry = state.name, dict(unpacked(bound.local, state))
            packed = dict(held) if ORDER_KEY in (held or ()) else None
            moments = [key for key in entry if key != "step"] if name in owners else []
            for key in moments:
                del entry[key]
                read = partial(moment, bound.local, state, key)
                split[f"{name}:{index}:{key}"] = states[name], read
                owners[f"{name}:{index}:{key}"] = name
            entries[name] = {"whole": entry, "moments": moments, "packed": packed}
        groups = [{**group, "params": None} for group in bound.optimizer.param_groups]
        optimizers.append({"groups": groups, "state": entries})
    return {
        "outline": _outline(engine),
        "split": owners,
        "whole": {n: snapshot.with_master(s) for n, s in states.items() if n not in owners},
        "buffers": _buffers(engine),
        "scales": _scales(engine),
        "optimizers": optimizers,
        "schedulers": list(map(snapshot.scheduler_state, engine.schedulers)),
        "scaler": engine.scaler.state_dict(),
        "random": generators.saved_state(*snapshot.random_owner(engine)),
    }


def _read(engine: Engine, root: Path) -> tuple[Path, Any, bool, bool]:
    """The subfolder, this rank's own state, whether the mesh is the same, and the shards' check."""
    index = files.read(root / _INDEX)
    known = (FORMAT, VERSION), (FORMAT, snapshot.WITHOUT_BASE)
    if not isinstance(index, dict) or (index.get("format"), index.get("version")) not in known:
        raise ValueError(
            f"{str(root)!r} is not a sharded run that this halfstep can read. Give a folder "
            "that run.save() wrote, or upgrade halfstep."
        )
    folder, same_layout = root / Path(index["folder"]).name, index["layout"] == _layout(engine)
    name = f"rank{dist.get_rank() if same_layout else 0}.pt"
    own = files.read(folder / name, mapped=("optimizers", "whole"))
    listed = files.list_shards(folder, index.get("metadata_crc32"))
    for part, ours in _outline(engine).items():
        if own["outline"][part] != ours:
            raise ValueError(
                f"The saved run has other {part} than this one. Build the model and call "
                "halfstep.prepare as the saved run did."
            )
    for ours, saved in zip(_scales(engine), own.get("scales", ()), strict=False):
        if other := [key for key in {**ours, **saved} if ours.get(key) != saved.get(key)]:
            raise quantised.another_model(other)
    intact = files.are_intact(folder, listed[dist.get_rank() :: dist.get_world_size()])
    return folder, own, same_layout, intact


def _restore(engine: Engine, own: Any, same_layout: bool) -> None:
    """All but the shards. The old moments are gone afterwards."""
    engine.clear()
    for model, buffers in zip(engine.models, own["buffers"], strict=True):
        model.load_state_dict(buffers, strict=False)
    for name, record in _states(engine).items():
        if record.weight.requires_grad and engine.optimizers:
            record.ensure_master()
        if name in own["whole"]:
            record.write(own["whole"][name])
        elif name not in own["split"] and record.extra() is not None:  # it was frozen then
            record.write(record.weight)
    for bound, saved in zip(engine.optimizers, own["optimizers"], strict=True):
        groups = slices.deep_copy(saved["groups"])
        for group, settings in zip(bound.optimizer.param_groups, groups, strict=True):
            group.update(settings, params=group["params"])
        engine.refresh()
        state = bound.local.state_dict()
        state["state"] = {}
        for position, weight in enumerate(bound.weights):
            entry = saved["state"][engine.states[weight].name]
            # Packing again would round again.
            if chosen := (same_layout and entry["packed"]) or entry["whole"]:
                state["state"][position] = chosen
        incoming = Incoming(bound.local, engine.states, state)
        bound.local.optimizer.load_state_dict(incoming.first)
        incoming.finish()
    for scheduler, state in zip(engine.schedulers, own["schedulers"], strict=True):
        scheduler.load_state_dict(state)
    if own["scaler"]:
        engine.scaler.load_state_dict(own["scaler"])
    if same_layout or "rank" in own["random"]:  # else every rank would draw rank 0's numbers
        generators.load_state(own["random"], *snapshot.random_owner(engine))


def _restore_shards(
    engine: Engine, own: Any, names: list[str], split: dict[str, Tensor], same_layout: bool
) -> None:
    """Empties `split`, which holds all that these parameters have."""
    states = _states(engine)
    for name in names:
        states[name].write(fsdp.local(split.pop(name)))
        for index, bound in enumerate(engine.optimizers):
            if entry := own["optimizers"][index]["state"].get(name):
                found = {k: fsdp.local(split.pop(f"{name}:{index}:{k}")) for k in entry["moments"]}
                if not (same_layout and entry["packed"]):
                    put_moments(bound.local, states[name], found)
