"""Have a trainer's checkpoints hold the masters, whichever code of its own writes them."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from halfstep import internals
from halfstep.weights.state import States
from halfstep.wrappers import Layer, layers_of, wrap


@contextmanager
def saving_masters(model: nn.Module, states: States) -> Iterator[None]:
    """Meanwhile, the `state_dict` of the model or of any part of it has fp32 masters, on the CPU.

    The parameters stay as they are, because saving may run the model, as for a model card.
    """
    masters = _Masters(states)
    with ExitStack() as stack:
        for module in model.modules():
            if internals.own_parameters(module) and not layers_of(module, _MasterSaver):
                stack.callback(wrap(module, _MasterSaver(masters), internals.SAVE_METHOD).remove)
            if isinstance(module, PreTrainedModel) and not layers_of(module, _ConfigSaver):
                stack.callback(wrap(module, _ConfigSaver(), "save_pretrained").remove)
        yield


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
                self._read[weight] = state.read_to_host()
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


class _ConfigSaver(Layer):
    """Names fp32 in the saved configuration, or `from_pretrained` would round the masters."""

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        result = self.inner(save_directory, *args, **kwargs)
        model: Any = self.wrapper.module
        is_writer = args[0] if args else kwargs.get("is_main_process", True)
        if is_writer and not model._hf_peft_config_loaded:
            config = copy.deepcopy(model.config)
            config.dtype = torch.float32
            config.save_pretrained(save_directory)
        return result
