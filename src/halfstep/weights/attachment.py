"""Store a model's weights in the run's dtypes, and keep copying and loading true to the masters."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.internals import fsdp
from halfstep.kernels.formats import FP16_MAX
from halfstep.tensors import HALF, overlapping
from halfstep.weights import slices
from halfstep.weights.quantised import check_sharded, quantised_in
from halfstep.weights.state import ParameterState, States, sum_in
from halfstep.wrappers import Layer, layers_of

_OUR_METHODS = ("__deepcopy__", "__reduce_ex__", internals.ASKED_BY_ORTHOGONAL)


def parameter_names(models: Sequence[nn.Module]) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for index, model in enumerate(models):
        for name, weight in model.named_parameters(f"model[{index}]" if len(models) > 1 else ""):
            names.setdefault(weight, name)
    return names


def module_names(models: Sequence[nn.Module]) -> dict[nn.Module, str]:
    names: dict[nn.Module, str] = {}
    for index, model in enumerate(models):
        for name, module in model.named_modules(prefix=f"model[{index}]" * (len(models) > 1)):
            names.setdefault(module, name)
    return names


def states_of(module: nn.Module) -> States | None:
    """Those of the run that holds this module's weights, if one does."""
    return next((layer.states for layer in layers_of(module, _Loader)), None)


class WeightAttachment:
    """The dtypes of some models' weights. Making one checks them; only `attach` changes them."""

    def __init__(self, models: Sequence[nn.Module], dtypes: Mapping[Tensor, torch.dtype]) -> None:
        self._models, self._dtypes = models, dict(dtypes)
        check_sharded(models, dtypes)
        names = parameter_names(models)
        changing = self.changing = [
            w for w, to in dtypes.items() if w.dtype is not to and not fsdp.is_dtensor(w)
        ]
        shared = overlapping(names) if changing else set()
        if split := [names[weight] for weight in changing if weight in shared]:
            raise ValueError(
                f"{errors.listing(split)} share memory but are different Parameters, so a new "
                "dtype would untie them. Tie them as one object (`b.weight = a.weight`), or use "
                "a '-mixed' precision."
            )
        if huge := [names[w] for w in changing if dtypes[w] is torch.float16 and _beyond_fp16(w)]:
            raise ValueError(
                f"{errors.listing(huge)} hold values beyond fp16's largest, 65504. Use bf16, or "
                "keep their modules in fp32 with `Policy(modules=...)`."
            )

    def attach(self, states: States, changes: Changes, *, training: bool) -> None:
        modules = list(module_names(self._models))
        for module in modules:
            if isinstance(module, nn.RNNBase):
                changes.add(module.flatten_parameters)
            if isinstance(module, internals.NormBase):
                _widen_statistics(module, changes)
        known = {(m, name) for m in modules for name, _ in m.named_buffers(recurse=False)}
        changes.add(partial(self._widen_new_buffers, known), undo=lambda: None)
        self._wrap(modules, states, changes)
        for weight, dtype in self._dtypes.items():
            _hold(states[weight], dtype, changes, trained=training and weight.requires_grad)
        for weight in parameter_names(self._models):
            if not (training and weight.requires_grad):
                states[weight].note_origin()
        for module in modules:
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    def adopt_new(self, states: States, changes: Changes, *, frozen_too: bool) -> None:
        """Do the same for modules that have joined since, and for weights that came in 16 bits."""
        self._wrap([m for m in module_names(self._models) if states_of(m) is None], states, changes)
        new = [
            weight
            for weight in parameter_names(self._models)
            if weight.dtype in HALF and type(weight) is nn.Parameter and weight not in self._dtypes
            if frozen_too or (weight in states and states[weight].name)
        ]
        for weight in set(new) - quantised_in(self._models) if new else ():
            self._dtypes[weight] = weight.dtype
            _hold(states[weight], weight.dtype, changes, trained=False)

    def _wrap(self, modules: Sequence[nn.Module], states: States, changes: Changes) -> None:
        for module in modules:
            owns_weights = bool(internals.own_parameters(module)) or module in self._models
            if owns_weights and not isinstance(module, torch.jit.ScriptModule):
                changes.wrap(module, _Loader(states), internals.LOAD_METHOD)
                changes.wrap(module, _Saver(states), internals.SAVE_METHOD)
                changes.wrap(module, _Converter(states), internals.CONVERT_METHOD)

    def _widen_new_buffers(self, known: set[tuple[nn.Module, str]]) -> None:
        """They took their dtype from a 16-bit weight, as those of `spectral_norm` do."""
        for module in module_names(self._models):
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.dtype in HALF and (module, name) not in known:
                    buffer.data = buffer.float()

    def follow_replacements(self) -> set[Tensor]:
        """The trained weights that have left their dtype, as `weight.data = other` makes them.

        Their gradients leave it too: ours would stay in 16 bits, and be summed and unscaled there.
        """
        replaced = {w for w, d in self._dtypes.items() if w.dtype is not d and w.requires_grad}
        for weight in replaced:
            if weight.dtype not in HALF and weight.grad_dtype in HALF:
                sum_in(weight, weight.dtype)
        return replaced


def _hold(state: ParameterState, dtype: torch.dtype, changes: Changes, *, trained: bool) -> None:
    weight = state.parameter
    changes.add(partial(_leave_in_fp32, state, dtype), undo=partial(_copy_plainly, weight))
    state.store_as(dtype, with_master=trained, note_undo=changes.add)
    if dtype in HALF and state.weight is weight:
        copier = _MasterCopier(state)
        vars(weight).update(__deepcopy__=copier.deepcopy, __reduce_ex__=copier.reduce)
        vars(weight)[internals.ASKED_BY_ORTHOGONAL] = partial(_answer_orthogonal, state)


def _leave_in_fp32(state: ParameterState, stored: torch.dtype) -> None:
    was_narrow = state.weight.dtype in HALF or stored in HALF
    state.store_as(torch.float32, with_master=False)
    if was_narrow:  # or a later `model.double()` would keep fp32 gradients
        internals.unset_grad_dtype(state.weight)
    _copy_plainly(state.weight)


def _answer_orthogonal(state: ParameterState) -> bool:
    """`orthogonal()` factorises its weight outside any `forward`, and that needs fp32."""
    if internals.is_called_by_parametrization():
        state.widen()
    return Tensor.is_complex(state.weight)


def copy_as(alias: Tensor, weight: Tensor | None) -> None:
    """Have copies and pickles of `alias` be those of `weight`; with None, its own again."""
    _copy_plainly(alias)
    methods = {} if weight is None else vars(weight)
    vars(alias).update({name: methods[name] for name in _OUR_METHODS if name in methods})


def _copy_plainly(weight: Tensor) -> None:
    for name in _OUR_METHODS:
        vars(weight).pop(name, None)


def _beyond_fp16(weight: Tensor) -> bool:
    sizes = (part.abs() for (part,) in slices.walk(weight, for_host=False))
    return bool(sum(((size > FP16_MAX) & size.isfinite()).any() for size in sizes))


def _widen_statistics(norm: nn.Module, changes: Changes) -> None:
    """Of a model that arrives in 16 bits, where a running average would stall."""
    for name, buffer in internals.persistent_buffers(norm).items():
        if buffer.dtype in HALF:
            changes.add(undo=partial(setattr, norm, name, buffer))
            setattr(norm, name, buffer.float())


class _KeepsMasters(Layer):
    """A layer on one of torch's methods that would see only the 16-bit weights."""

    def __init__(self, states: States) -> None:
        self.states = states

    def own(self) -> dict[str, ParameterState]:
        weights = internals.own_parameters(self.wrapper.module)
        return {name: self.states[weight] for name, weight in weights.items()}


class _Saver(_KeepsMasters):
    """Notes which weights a `state_dict` shows."""

    def __call__(self, destination: Any, prefix: str, keep_vars: bool) -> Any:
        for state in () if keep_vars else self.own().values():
            state.note_shown()
        return self.inner(destination, prefix, keep_vars)


class _Converter(_KeepsMasters):
    """Has `model.float()` and its like start from the masters, and not from the weights."""

    def __call__(self, convert: Any, *args: Any, **kwargs: Any) -> Any:
        for state in self.own().values():
            weight = state.parameter
            if weight.is_floating_point() and type(weight.data) is Tensor:
                dtype = convert(weight.new_empty((0,) * weight.ndim)).dtype
                if dtype is not weight.dtype and dtype.is_floating_point:
                    state.store_as(dtype, with_master=weight.requires_grad)
        return self.inner(convert, *args, **kwargs)


class _Loader(_KeepsMasters):
    """Carries `load_state_dict` through to the masters."""

    def __call__(self, given: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
        for name, state in self.own().items():
            if prefix + name in given:
                state.before_load()
        # `assign=True` would swap in parameters that are untied and that nothing steps.
        with slices.Copying():
            self.inner(given, prefix, {**metadata, internals.ASSIGN_FLAG: False}, *args, **kwargs)
        for name, state in self.own().items():
            value = given.get(prefix + name)
            if isinstance(value, Tensor) and value.shape == state.parameter.shape:
                state.load(fsdp.local(value).detach())


class _MasterCopier:
    """Makes a copy or a pickle of a 16-bit parameter an fp32 one that holds its master."""

    def __init__(self, state: ParameterState) -> None:
        self._state, self._weight = state, state.weight

    def deepcopy(self, memo: dict[int, Any]) -> Tensor:
        kind: Any = type(self._weight)
        return kind(self._state.read(), self._weight.requires_grad)

    def reduce(self, protocol: int) -> Any:
        plain = self.deepcopy({})
        vars(plain).update({k: v for k, v in vars(self._weight).items() if k not in _OUR_METHODS})
        return plain.__reduce_ex__(protocol)
