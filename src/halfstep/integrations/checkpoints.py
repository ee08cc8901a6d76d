"""Have a trainer's checkpoints hold the masters, whichever code of its own writes them.

Where that code is transformers' own, the weights are streamed in its place.
"""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from halfstep import internals
from halfstep.integrations.fsdp_state import like_parameter
from halfstep.saving import pretrained, snapshot, tensor_files
from halfstep.stepping import Engine
from halfstep.weights import slices
from halfstep.weights.slices import Streamed
from halfstep.weights.state import States
from halfstep.wrappers import Layer, layers_of, wrap

_SHARD = 50 * 10**9  # bytes, as `save_pretrained` has it
_LAYER = re.compile(r"(.*?\.\d+\.)?")


@contextmanager
def saving_masters(model: nn.Module, engine: Engine, *, to_resume: bool) -> Iterator[None]:
    """Meanwhile, the `state_dict` of the model or of any part of it has fp32 masters, on the CPU.

    The parameters stay as they are, because saving may run the model, as for a model card.
    """
    masters = _Masters(engine.states)
    with pretrained.plain_prompt_encoders(model), ExitStack() as stack:
        for module in model.modules():
            if internals.own_parameters(module) and not layers_of(module, _MasterSaver):
                stack.callback(wrap(module, _MasterSaver(masters), internals.SAVE_METHOD).remove)
            if isinstance(module, PreTrainedModel) and not layers_of(module, _PretrainedSaver):
                layer = _PretrainedSaver(engine, to_resume)
                stack.callback(wrap(module, layer, "save_pretrained").remove)
        yield


def streamed_state(engine: Engine, model: nn.Module) -> dict[str, Any]:
    """With the masters. Nothing is read until it is written."""
    engine.current.settle()
    if engine.offload is not None:
        engine.offload.check()
    state = snapshot.model_state(engine, model, snapshot.with_master)
    tensor_files.check(state)
    return state


def write_weights(state: dict[str, Any], folder: Any) -> None:
    with tensor_files.staging(folder) as stage:
        tensor_files.write_shards(stage, Path(folder), state, limit=_SHARD, indexed=False)


class _Masters:
    """Reads each master once for each `state_dict`, so that tied weights stay tied."""

    def __init__(self, states: States) -> None:
        self._states = states
        self._destination: object = None
        self._read: dict[Tensor, Tensor] = {}

    def put(self, destination: dict[str, Any], key: str, weight: Tensor) -> None:
        if destination is not self._destination:
            self._destination, self._read = destination, {}
        if key in destination and (state := self._states[weight]).extra() is not None:
            if weight not in self._read:
                self._read[weight] = like_parameter(state, state.read_to_host())
            destination[key] = self._read[weight]


class _MasterSaver(Layer):
    """Replaces a module's 16-bit weights in a `state_dict`."""

    def __init__(self, masters: _Masters) -> None:
        self.masters = masters

    def __call__(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.inner(destination, prefix, keep_vars)
        if not keep_vars:
            for name, weight in internals.own_parameters(self.wrapper.module).items():
                self.masters.put(destination, prefix + name, weight)


class _PretrainedSaver(Layer):
    """Streams the weights, and names fp32 in the config, or `from_pretrained` would round them."""

    def __init__(self, engine: Engine, to_resume: bool) -> None:
        self.engine, self.to_resume = engine, to_resume

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.wrapper.module
        is_writer = args[0] if args else kwargs.get("is_main_process", True)
        if not is_writer or model._hf_peft_config_loaded:
            return self.inner(save_directory, *args, **kwargs)
        given = {key for key, value in kwargs.items() if value is not None}
        if (
            not args
            and given <= {"is_main_process", "safe_serialization"}
            and type(model).save_pretrained is PreTrainedModel.save_pretrained
            and getattr(model, "hf_quantizer", None) is None
        ):
            state = pretrained.without_repeats(model, streamed_state(self.engine, model))
            # The trainer resumes with `load_state_dict`, which knows only the model's own names.
            state = state if self.to_resume else _as_released(model, state)
            result = self.inner(save_directory, **{**kwargs, "state_dict": {}})
            write_weights(state, save_directory)
        else:
            result = self.inner(save_directory, *args, **kwargs)
        config = copy.deepcopy(model.config)
        config.dtype = torch.float32
        config.save_pretrained(save_directory)
        return result


def _as_released(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """With the names and the shapes of the family's published files, as `save_pretrained` has it.

    Tensors that must be split or joined for that, such as experts, are made a layer at a time.
    """
    blanks = {key: pretrained.blank_like(value) for key, value in state.items()}
    keys = {id(blank): key for key, blank in blanks.items()}
    reverted = revert_weight_conversion(model, dict(blanks))
    result = {name: state[keys.pop(id(v))] for name, v in reverted.items() if id(v) in keys}
    layers = defaultdict(list)
    for key in keys.values():
        layers[_LAYER.match(key)[0]].append(key)  # type: ignore[index]

    @functools.lru_cache(1)
    def made(layer: str) -> dict[str, Tensor]:
        return revert_weight_conversion(
            model, snapshot.on_host({k: state[k] for k in layers[layer]})
        )

    def parts(layer: str, name: str) -> Iterator[Tensor]:
        yield from slices.parts_of(made(layer)[name])

    for layer, held in layers.items():
        for name, blank in revert_weight_conversion(model, {k: blanks[k] for k in held}).items():
            result[name] = Streamed(blank.shape, blank.dtype, functools.partial(parts, layer, name))
    return result
