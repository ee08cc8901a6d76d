"""Save a sharded run in a folder, through `torch.distributed.checkpoint`.

Each save fills a new subfolder. Only when all ranks have written does the file that names it get
replaced, so the last checkpoint stays whole whichever rank dies.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import devices
from halfstep.devices import generators
from halfstep.internals import fsdp
from halfstep.interrupts import uninterrupted
from halfstep.ranks.fsdp import ShardState
from halfstep.saving import files, snapshot
from halfstep.stepping import Engine
from halfstep.weights.moments import ORDER_KEY, unpack

FORMAT, VERSION = "halfstep.sharded_run", 1
_INDEX, _PREFIX = "index.pt", "halfstep-shards-"


def save(engine: Engine, path: files.PathLike, extra: Any, *, frozen: bool) -> None:
    import torch.distributed.checkpoint as dcp

    if not frozen:
        raise ValueError("A sharded run is saved with its frozen weights. Leave out frozen=False.")
    root, rank = Path(path).expanduser(), dist.get_rank()
    folder = root / engine.ranks.share(_PREFIX + secrets.token_hex(4), dist.group.WORLD)
    split: dict[str, Tensor] = {}

    def write_own() -> None:
        engine.current.settle()
        engine.check_whole()
        if engine.gradients.present():
            raise RuntimeError("A sharded run is saved between steps. Call run.step() first.")
        own = {**_collect(engine, split), "extra": extra}
        files.write(folder / f"rank{rank}.pt", snapshot.plain_numbers(own))

    def publish() -> None:
        if rank == 0:
            index = {"format": FORMAT, "version": VERSION, "folder": folder.name}
            index.update(layout=_layout(engine), metadata_crc32=files.metadata_checksum(folder))
            files.write(root / _INDEX, index)
            for old in set(root.glob(f"{_PREFIX}*")) - {folder}:
                shutil.rmtree(old, ignore_errors=True)

    together(engine, write_own)
    writer: Any = dcp.FileSystemWriter(folder)  # type: ignore[attr-defined]
    start_writing = writer.write_data

    def write_shards(*args: Any) -> Any:
        with files.saving_to(path):  # here, as an error loses its cause on the way to other ranks
            written = start_writing(*args)
            written.wait()  # torch 2.16 raises only now
        return written

    writer.write_data = write_shards
    with _plain_errors(), devices.made_current(engine.ranks.device):
        dcp.save(split, storage_writer=writer)  # type: ignore[attr-defined]
    together(engine, publish)


def load(engine: Engine, path: files.PathLike) -> Any:
    import torch.distributed.checkpoint as dcp

    root = Path(path).expanduser()
    engine.current.settle(quietly=True)
    folder, own, same_layout, intact = together(engine, lambda: _read(engine, root))
    if engine.ranks.sum(torch.tensor([float(not intact)])).item():
        raise ValueError(
            f"A shard in {str(folder)!r} is truncated or damaged. Copy the folder again, or load "
            "an earlier one."
        )
    states, owners = _states(engine), own["split"].items()
    split = together(engine, lambda: {key: _spread_blank(states[name]) for key, name in owners})
    with _plain_errors(), devices.made_current(engine.ranks.device):
        dcp.load(split, checkpoint_id=folder)  # type: ignore[attr-defined]
    parts = {key: fsdp.local(value) for key, value in split.items()}
    with uninterrupted(), engine.current.replacing():
        together(engine, lambda: _restore(engine, own, parts, same_layout))
    return own["extra"]


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Torch wraps the ranks' errors in one that `except Exception` does not even catch."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except CheckpointException as error:
        failures = error.failures
        raise failures.get(dist.get_rank(), failures[min(failures)])[0] from error


def _spread_blank(state: ShardState) -> Tensor:
    dtype = torch.promote_types(state.weight.dtype, torch.float32)
    return _spread(state, torch.empty_like(state.weight, dtype=dtype))


def _spread(state: ShardState, part: Tensor) -> Tensor:
    """On the host. Only this one part passes through the device, where torch builds it."""
    return state.spread(part).cpu()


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


def _collect(engine: Engine, split: dict[str, Tensor]) -> dict[str, Any]:
    """This rank's own state. What is sharded goes into `split`, in fp32."""
    states = _states(engine)
    owners = {name: name for name, state in states.items() if isinstance(state, ShardState)}
    split.update({name: _spread(states[name], states[name].read_to_host()) for name in owners})
    optimizers = []
    for index, bound in enumerate(engine.optimizers):
        entries = {}
        for state, held, _ in bound.entries():
            name, entry = state.name, dict(held or {})
            packed = dict(entry) if ORDER_KEY in entry else None
            unpack(entry, state.weight, bound.rule, to_host=True)
            moments = [key for key in entry if key != "step"] if name in owners else []
            for key in moments:
                split[f"{name}:{index}:{key}"] = _spread(states[name], entry.pop(key))
                owners[f"{name}:{index}:{key}"] = name
            entries[name] = {"whole": entry, "moments": moments, "packed": packed}
        groups = [{**group, "params": None} for group in bound.optimizer.param_groups]
        optimizers.append({"groups": groups, "state": entries})
    return {
        "outline": _outline(engine),
        "split": owners,
        "whole": {n: s.read_to_host() for n, s in states.items() if n not in owners},
        "buffers": _buffers(engine),
        "optimizers": optimizers,
        "schedulers": list(map(snapshot.scheduler_state, engine.schedulers)),
        "scaler": engine.scaler.state_dict(),
        "random": generators.saved_state(*snapshot.random_owner(engine)),
    }


def _read(engine: Engine, root: Path) -> tuple[Path, Any, bool, bool]:
    """The subfolder, this rank's own state, whether the mesh is the same, and the shards' check."""
    index = files.read(root / _INDEX)
    if not isinstance(index, dict) or (index.get("format"), index.get("version")) != (
        FORMAT,
        VERSION,
    ):
        raise ValueError(
            f"{str(root)!r} is not a sharded run that this halfstep can read. Give a folder "
            "that run.save() wrote, or upgrade halfstep."
        )
    folder, same_layout = root / Path(index["folder"]).name, index["layout"] == _layout(engine)
    own = files.read(folder / f"rank{dist.get_rank() if same_layout else 0}.pt")
    shards = files.list_shards(folder, index.get("metadata_crc32"))
    for part, ours in _outline(engine).items():
        if own["outline"][part] != ours:
            raise ValueError(
                f"The saved run has other {part} than this one. Build the model and call "
                "halfstep.prepare as the saved run did."
            )
    intact = files.are_intact(folder, shards[dist.get_rank() :: dist.get_world_size()])
    return folder, own, same_layout, intact


def _restore(engine: Engine, own: Any, parts: dict[str, Tensor], same_layout: bool) -> None:
    engine.clear()
    for model, buffers in zip(engine.models, own["buffers"], strict=True):
        model.load_state_dict(buffers, strict=False)
    for name, record in _states(engine).items():
        if record.weight.requires_grad and engine.optimizers:
            record.ensure_master()
        record.write(parts[name] if name in parts else own["whole"][name])
    for index, (bound, saved) in enumerate(zip(engine.optimizers, own["optimizers"], strict=True)):
        for group, settings in zip(bound.optimizer.param_groups, saved["groups"], strict=True):
            group.update(settings, params=group["params"])
        engine.refresh()
        state = bound.local.state_dict()
        state["state"] = {}
        for position, weight in enumerate(bound.weights):
            name = engine.states[weight].name
            entry = saved["state"][name]
            moments = {key: parts[f"{name}:{index}:{key}"] for key in entry["moments"]}
            # Packing again would round again.
            if chosen := (same_layout and entry["packed"]) or {**entry["whole"], **moments}:
                state["state"][position] = chosen
        bound.local.optimizer.state.clear()  # or the device would hold both
        bound.local.optimizer.load_state_dict(state)
    for scheduler, state in zip(engine.schedulers, own["schedulers"], strict=True):
        scheduler.load_state_dict(state)
    if own["scaler"]:
        engine.scaler.load_state_dict(own["scaler"])
    if same_layout or "rank" in own["random"]:  # else every rank would draw rank 0's numbers
        generators.load_state(own["random"], *snapshot.random_owner(engine))
