"""A model's weights alone, from the masters: in memory, or streamed to safetensors."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import internals
from halfstep.memory import heap
from halfstep.ranks.fsdp import ShardState
from halfstep.saving import files, folders, pretrained, snapshot, tensor_files
from halfstep.stepping import Engine
from halfstep.tensors import CASTABLE
from halfstep.weights import masters, slices
from halfstep.weights.slices import Streamed
from halfstep.weights.state import ParameterState


def in_memory(engine: Engine, dtype: torch.dtype) -> list[dict[str, Any]]:
    """On the CPU: a device that trains a model need have no room for a copy of it."""
    return list(map(snapshot.on_host, _states(engine, dtype)))


def write(engine: Engine, path: files.PathLike, dtype: torch.dtype, *, listed: bool) -> None:
    """`listed`: the models came as a list, so each goes under its number."""
    if not isinstance(path, str | os.PathLike):
        hint = " Write run.export(dtype=...)." * isinstance(path, torch.dtype)
        raise TypeError(f"run.export() takes a path, not {type(path).__name__}.{hint}")
    if not os.fspath(path).strip():
        raise ValueError("The path is empty. Give a folder, or a name that ends in '.safetensors'.")
    states = _states(engine, dtype)
    for state in states:
        tensor_files.check(state)
    if engine.shards is None:
        _write(engine.models, states, path, dtype, listed)
        return
    # The first rank writes, and says before each tensor which one all are to gather.
    lazy = [v for state in states for v in state.values() if isinstance(v, _Gathered)]
    share = partial(engine.ranks.share, group=dist.group.WORLD)

    def work() -> None:
        if dist.get_rank():
            while (number := share(None)) is not None:
                lazy[number].gather()
            return
        for number, each in enumerate(lazy):
            each.announce = partial(share, number)
        try:
            _write(engine.models, states, path, dtype, listed)
        finally:
            share(None)

    folders.together(engine, work)


def _write(
    models: list[nn.Module], states: list[Any], path: Any, dtype: torch.dtype, listed: bool
) -> None:
    names = [str(number) * listed for number in range(len(states))]
    if Path(path).suffix.lower() == tensor_files.SUFFIX:
        pairs = zip(names, states, strict=True)
        joined = {f"{n}." * listed + key: v for n, state in pairs for key, v in state.items()}
        with files.replacing(path) as file:
            tensor_files.write(file, joined)
        return
    if Path(path).suffix.lower() in (".pt", ".pth", ".bin", ".ckpt") and not Path(path).is_dir():
        raise ValueError(
            f"run.export() writes safetensors, and {str(path)!r} names another format. End it in "
            "'.safetensors', give a folder, or use `torch.save(run.export(), path)`."
        )
    with tensor_files.staging(path) as stage:
        for name, model, state in zip(names, models, states, strict=True):
            folder = Path(path).expanduser() / name
            (stage / name).mkdir(exist_ok=True)
            if pretrained.base_of(model) is not None:
                layout = pretrained.Layout(model, state, folder)
                layout.write_beside_weights(stage / name, dtype)
                state = layout.weights
            tensor_files.write_shards(stage / name, folder, state)


def _states(engine: Engine, dtype: torch.dtype) -> list[dict[str, Any]]:
    if dtype not in CASTABLE:
        raise ValueError(
            f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}."
        )
    engine.current.settle()
    engine.current.check_not_torn()
    if engine.offload is not None:
        engine.offload.check()
    heap.trim()  # the check reads whole weights
    engine.edits.check(everything=True)
    engine.edits.note_export()
    codes = {weight for group in engine.groups for weight in group.quantised}
    wide = {w for model in engine.models for w in pretrained.kept_in_fp32(model, dtype)}

    def read(state: ParameterState) -> Tensor | Streamed:
        weight = state.weight.detach()
        to = torch.float32 if state.parameter in wide else dtype
        to = to if weight.dtype in CASTABLE and state.parameter not in codes else weight.dtype
        if isinstance(state, ShardState):
            return _Gathered(state, to)
        if not internals.has_own_memory(weight):
            return weight if type(weight) is not Tensor else weight.to(to)
        if to is weight.dtype:  # the very values that the model computes with
            return weight
        master = masters.streamed(weight, state.extra(), torch.float32)
        return Streamed(weight.shape, to, lambda: _cast(master.parts(), to, state.name))

    return [snapshot.model_state(engine, model, read) for model in engine.models]


def _cast(parts: Iterable[Tensor], dtype: torch.dtype, name: str) -> Iterator[Tensor]:
    for part in parts:
        cast = part.to(dtype)
        if dtype is torch.float16 and cast.isinf().sum() > part.isinf().sum():
            raise ValueError(
                f"Nothing was exported, because {name!r} holds values beyond fp16's largest, "
                "65504. Use dtype=torch.bfloat16 or torch.float32."
            )
        yield cast


class _Gathered(Streamed):
    """A sharded parameter. All ranks must `gather` it together."""

    def __init__(self, state: ShardState, dtype: torch.dtype) -> None:
        super().__init__(state.parameter.shape, dtype, self._parts)
        self._state = state
        self.announce: Any = lambda: None

    def gather(self) -> Tensor:
        if self.dtype is self._state.weight.dtype:
            return self._state.parameter.detach().full_tensor()
        return self._state.whole()

    def _parts(self) -> Iterator[Tensor]:
        self.announce()
        parts = (part.cpu() for part in slices.parts_of(self.gather()))
        return _cast(parts, self.dtype, self._state.name)
