"""Store a model's weights in the run's dtypes, and keep copying and loading true to the masters."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import _torch, errors
from halfstep._overrides import Override, overrides_of
from halfstep.kernels.formats import FP16_MAX, HALF_DTYPES
from halfstep.weights.masters import Masters
from halfstep.weights.ties import overlapping

_COPY_METHODS = ("__deepcopy__", "__reduce_ex__")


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


def is_stored(module: nn.Module) -> bool:
    """Whether a run holds this module's weights."""
    return any(isinstance(o, _Loader) for o in overrides_of(module, _torch.LOAD_METHOD))


def masters_of(module: nn.Module) -> Masters | None:
    """Those of the run that holds this module's weights."""
    loaders = overrides_of(module, _torch.LOAD_METHOD)
    return next((o.masters for o in loaders if isinstance(o, _Loader)), None)


class WeightStorage:
    """Making one checks that the weights can be converted; only `attach` changes them."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        dtypes: Mapping[Tensor, torch.dtype],
        masters: Masters | None = None,
    ) -> None:
        self.masters = masters or Masters()
        self._models, self._dtypes = models, dtypes
        self._overrides: list[Override] = []
        names = parameter_names(models)
        changing = [weight for weight, dtype in dtypes.items() if weight.dtype is not dtype]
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

    def attach(self, *, training: bool) -> None:
        for weight, dtype in self._dtypes.items():
            self.masters.store_as(weight, dtype, with_master=training and weight.requires_grad)
            if dtype in HALF_DTYPES:
                copier = _PlainParameter(weight, self.masters)
                vars(weight).update(__deepcopy__=copier.deepcopy, __reduce_ex__=copier.reduce)
        for module in self._modules():
            if isinstance(module, _torch.NormBase):
                _widen_statistics(module)
            owns_weights = bool(_torch.own_parameters(module)) or module in self._models
            if owns_weights and not isinstance(module, torch.jit.ScriptModule):
                self._overrides += [
                    kind(module, self.masters) for kind in (_Loader, _Saver, _Converter)
                ]
        self._overrides += [_NoReplicas(model, _torch.REPLICATE_METHOD) for model in self._models]
        self._flatten_recurrent_weights()

    def detach(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()
        for weight, dtype in self._dtypes.items():
            was_narrow = weight.dtype in HALF_DTYPES or dtype in HALF_DTYPES
            self.masters.store_as(weight, torch.float32, with_master=False)
            if was_narrow:  # or a later `model.double()` would keep fp32 gradients
                _torch.unset_grad_dtype(weight)
            for name in _COPY_METHODS:
                vars(weight).pop(name, None)
        self._flatten_recurrent_weights()

    def follow_replacements(self) -> set[Tensor]:
        """The trained weights that have left their dtype, as `weight.data = other` makes them.

        Their gradients leave it too: ours would stay in 16 bits, and be summed and unscaled there.
        """
        replaced = {w for w, d in self._dtypes.items() if w.dtype is not d and w.requires_grad}
        for weight in replaced:
            if weight.dtype not in HALF_DTYPES and weight.grad_dtype in HALF_DTYPES:
                grad, weight.grad = weight.grad, None
                weight.grad_dtype = weight.dtype
                weight.grad = None if grad is None else grad.to(weight.dtype)
        return replaced

    def full_state(self, model: nn.Module, *, widen_frozen: bool) -> dict[str, Any]:
        """The model's `state_dict` with masters in place of 16-bit weights, and ties kept.

        Without `widen_frozen`, weights with no master or a compact one stay as they are.
        """
        state = model.state_dict(keep_vars=True)
        made: dict[Tensor, Tensor] = {}
        for key, value in state.items():
            if isinstance(value, Tensor):
                if value not in made:
                    exact = value not in self.masters.compact
                    wanted = widen_frozen or (exact and self.masters.extra(value) is not None)
                    narrow = isinstance(value, nn.Parameter) and value.dtype in HALF_DTYPES
                    plain = type(value.data) is Tensor
                    read = wanted and narrow and plain
                    made[value] = self.masters.read(value) if read else value.detach()
                state[key] = made[value]
        return state

    def trained_state(self, model: nn.Module) -> dict[str, Any]:
        """The model's `state_dict` with every master, on the CPU, in place of its weight."""
        state = model.state_dict(keep_vars=True)
        made = {
            value: value.detach()
            if self.masters.extra(value) is None
            else self.masters.read(value).cpu()
            for value in state.values()
            if isinstance(value, Tensor)
        }
        return {key: made[v] if isinstance(v, Tensor) else v for key, v in state.items()}

    def _modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(module for model in self._models for module in model.modules()))

    def _flatten_recurrent_weights(self) -> None:
        for module in self._modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()


def _beyond_fp16(weight: Tensor) -> bool:
    size = weight.detach().abs()
    return bool(((size > FP16_MAX) & size.isfinite()).any())


def _widen_statistics(norm: nn.Module) -> None:
    """Of a model that arrives in 16 bits, where a running average would stall."""
    for name, buffer in _torch.persistent_buffers(norm).items():
        if buffer.dtype in HALF_DTYPES:
            setattr(norm, name, buffer.float())


class _KeepsMasters(Override):
    method: str

    def __init__(self, module: nn.Module, masters: Masters) -> None:
        super().__init__(module, self.method)
        self.masters = masters


class _Saver(_KeepsMasters):
    method = _torch.SAVE_METHOD

    def __call__(self, destination: Any, prefix: str, keep_vars: bool) -> Any:
        for weight in () if keep_vars else _torch.own_parameters(self.module).values():
            self.masters.note_shown(weight)
        return self.inner(destination, prefix, keep_vars)


class _Converter(_KeepsMasters):
    """Has `model.float()` and its like start from the masters, and not from the weights."""

    method = _torch.CONVERT_METHOD

    def __call__(self, convert: Any, *args: Any, **kwargs: Any) -> Any:
        for weight in () if self.removed else _torch.own_parameters(self.module).values():
            if weight.is_floating_point() and type(weight.data) is Tensor:
                dtype = convert(weight.new_empty((0,) * weight.ndim)).dtype
                if dtype is not weight.dtype and dtype.is_floating_point:
                    self.masters.store_as(weight, dtype, with_master=weight.requires_grad)
        return self.inner(convert, *args, **kwargs)


class _Loader(_KeepsMasters):
    """Carries `load_state_dict` through to the masters."""

    method = _torch.LOAD_METHOD

    def __call__(self, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if self.removed:
            return self.inner(state, prefix, metadata, *args, **kwargs)
        for name, weight in _torch.own_parameters(self.module).items():
            if prefix + name in state:
                self.masters.before_load(weight)
        # `assign=True` would swap in parameters that are untied and that nothing steps.
        self.inner(state, prefix, {**metadata, _torch.ASSIGN_FLAG: False}, *args, **kwargs)
        for name, weight in _torch.own_parameters(self.module).items():
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and value.shape == weight.shape:
                self.masters.load(weight, value.detach())
        return None


class _NoReplicas(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "DataParallel cannot replicate a prepared model: every replica would compute with the "
            "first one's weights. Use one process for each device."
        )


class _PlainParameter:
    """Makes a copy or a pickle of a 16-bit parameter an fp32 one that holds its master."""

    def __init__(self, weight: Tensor, masters: Masters) -> None:
        self._weight, self._masters = weight, masters

    def deepcopy(self, memo: dict[int, Any]) -> Tensor:
        kind: Any = type(self._weight)
        return kind(self._masters.read(self._weight), self._weight.requires_grad)

    def reduce(self, protocol: int) -> Any:
        plain = self.deepcopy({})
        vars(plain).update({k: v for k, v in vars(self._weight).items() if k not in _COPY_METHODS})
        return plain.__reduce_ex__(protocol)
