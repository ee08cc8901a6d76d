"""`initialize`, its options, and the checkpoint of the loss scalers."""

from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from halfstep import errors
from halfstep.compat._imports import not_provided
from halfstep.compat.apex.amp import _models, _optimizers
from halfstep.compat.apex.amp._amp_state import (
    _amp_state,
    maybe_print,
    warn_deprecated,
    warn_or_err,
)
from halfstep.compat.apex.amp._memory import Memory
from halfstep.compat.apex.amp._stash import follow_load
from halfstep.compat.apex.amp.handle import start_casting
from halfstep.compat.apex.amp.scaler import LossScaler
from halfstep.compat.apex.fp16_utils.fp16_optimizer import FP16_Optimizer
from halfstep.compat.apex.parallel.LARC import LARC
from halfstep.optim.fused import weights_of
from halfstep.weights.attachment import states_of
from halfstep.weights.gradients import is_watched

_PROPERTIES = (
    "cast_model_type",
    "patch_torch_functions",
    "keep_batchnorm_fp32",
    "master_weights",
    "loss_scale",
)
_LEVELS = {
    "O0": ("plain fp32", (torch.float32, False, None, False, 1.0)),
    "O1": ("casts around torch functions", (None, True, None, None, "dynamic")),
    "O2": (
        "fp16 with fp32 batch norm and master weights",
        (torch.float16, False, True, True, "dynamic"),
    ),
    "O3": ("plain fp16", (torch.float16, False, False, False, 1.0)),
}


class Properties:
    """The seven options, as attributes and as the dict `options`."""

    def __init__(self, opt_level: str | None) -> None:
        values = _LEVELS[opt_level][1] if opt_level else (None, False, None, None, 1.0)
        self.enabled, self.opt_level = opt_level is not None, opt_level
        vars(self).update(zip(_PROPERTIES, values, strict=True))

    @property
    def options(self) -> dict[str, Any]:
        return vars(self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(not_provided(f"apex.amp.opt_properties.{name}"))

    def __str__(self) -> str:
        return "\n".join(f"{name:22} : {value}" for name, value in self.options.items())

    def override(self, name: str, value: Any) -> None:
        """Set an option that the user gave, if it suits the opt level."""
        casting = self.opt_level == "O1"
        if name == "loss_scale":
            value = value if value == "dynamic" else _static_scale(value)
        elif name == "patch_torch_functions":
            if value and not casting:
                warn_or_err("patch_torch_functions=True needs opt_level='O1'.")
        elif casting and not (name == "cast_model_type" and value in (False, torch.float32)):
            warn_or_err(
                f"O1 keeps the weights in fp32 and casts around functions, so {name}={value!r} "
                "does not apply. Leave it out, or use opt_level='O2'."
            )
        if name == "keep_batchnorm_fp32":
            if value not in (True, False, "True", "False"):
                raise AssertionError(
                    f"keep_batchnorm_fp32 is True, False, 'True' or 'False', not {value!r}."
                )
            value = value in (True, "True")
        self.options[name] = value


def _static_scale(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"loss_scale is 'dynamic' or a number, not {value!r}.") from None


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Set models and optimizers up for an opt level, in place, and return them as they came."""
    warn_deprecated()
    result = models if optimizers is None else (models, optimizers)
    _amp_state.verbosity = verbosity
    if not enabled:
        _start_disabled(models, optimizers)
        return result
    given = cast_model_type, patch_torch_functions, keep_batchnorm_fp32, master_weights, loss_scale
    options = _resolve(opt_level, dict(zip(_PROPERTIES, given, strict=True)))
    for name, dtype in (("type", options.cast_model_type), ("outputs", cast_model_outputs)):
        if dtype and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"cast_model_{name} is a dtype such as torch.float16, not {dtype!r}.")
    model_list, optimizer_list = _checked_models(models), _checked_optimizers(optimizers)
    _refuse_prepared(model_list, optimizer_list)
    device_types = _training_devices(model_list)
    memory = Memory.asked_for(model_list)
    scalers = [
        LossScaler(options.loss_scale, min_loss_scale=min_loss_scale, max_loss_scale=max_loss_scale)
        for _ in range(num_losses)
    ]

    for model in model_list:
        _prepare_model(model, options, cast_model_outputs, "cpu" not in device_types)
    for optimizer in optimizer_list:
        _optimizers.attach(optimizer, bool(options.master_weights), bool(options.cast_model_type))
    _amp_state.opt_properties, _amp_state.loss_scalers = options, scalers
    _amp_state.min_loss_scale, _amp_state.max_loss_scale = min_loss_scale, max_loss_scale
    _recompute(memory, optimizer_list)
    if options.patch_torch_functions:
        start_casting(device_types, verbose=verbosity == 2)
    return result


def _start_disabled(models: Any, optimizers: Any) -> None:
    """As in apex, the arguments are not checked."""
    models, optimizers = (x if isinstance(x, list) else [x] for x in (models, optimizers))
    memory = Memory.asked_for([model for model in models if isinstance(model, nn.Module)])
    _amp_state.opt_properties, _amp_state.loss_scalers = Properties(None), []
    _recompute(memory, optimizers)


def _recompute(memory: Memory | None, optimizers: list[Any]) -> None:
    if memory is not None:
        memory.start()
    if _amp_state.memory is not None:
        _amp_state.memory.follow(optimizers)


def _resolve(opt_level: str, overrides: Mapping[str, Any]) -> Properties:
    if not torch.backends.cudnn.enabled:
        raise RuntimeError("amp needs torch.backends.cudnn.enabled = True.")
    if not isinstance(opt_level, str) or opt_level not in _LEVELS:
        raise RuntimeError(
            f"Unexpected optimization level {opt_level!r}. Use 'O0', 'O1', 'O2' or 'O3', with the "
            "letter O and not a zero."
        )
    options = Properties(opt_level)
    maybe_print(f"Selected optimization level {opt_level}:  {_LEVELS[opt_level][0]}.", rank0=True)
    maybe_print(f"Its defaults:\n{options}", rank0=True)
    for name, value in overrides.items():
        if value is not None:
            options.override(name, value)
    maybe_print(f"With your overrides:\n{options}", rank0=True)
    return options


def _checked_models(models: Any) -> list[nn.Module]:
    listed = models if isinstance(models, list) else [models]
    for model in listed:
        if not isinstance(model, nn.Module):
            raise TypeError(f"models is a Module or a list of them, not a {type(model).__name__}.")
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise RuntimeError(
                f"The model is already a {type(model).__name__}. Wrap it after amp.initialize."
            )
    return listed


def _checked_optimizers(optimizers: Any) -> list[Any]:
    listed = optimizers if isinstance(optimizers, list) else [optimizers]
    if optimizers is None:
        return []
    for index, optimizer in enumerate(listed):
        if isinstance(optimizer, FP16_Optimizer):
            raise RuntimeError("amp replaces FP16_Optimizer. Pass it the plain optimizer.")
        # In a list, apex takes anything that acts as an optimizer.
        wrapper = listed is optimizers and hasattr(optimizer, "param_groups")
        if not (wrapper or isinstance(optimizer, torch.optim.Optimizer | LARC)):
            raise TypeError(
                f"optimizers is an Optimizer or a list of them, not a {type(optimizer).__name__}."
            )
        if _optimizers.stash_of(optimizer) is not None or optimizer in listed[:index]:
            raise RuntimeError("An optimizer may go through amp.initialize only once.")
    return listed


def _refuse_prepared(models: list[nn.Module], optimizers: list[Any]) -> None:
    modules = [module for model in models for module in model.modules()]
    weights: list[torch.Tensor] = [weight for model in models for weight in model.parameters()]
    weights += [weight for optimizer in optimizers for weight in weights_of(optimizer)]
    if any(states_of(module) is not None for module in modules) or any(map(is_watched, weights)):
        raise RuntimeError(
            "This model or optimizer has been through halfstep.prepare, which replaces amp. "
            "Leave out amp.initialize, or call the run's detach() first."
        )


def _training_devices(models: list[nn.Module]) -> set[str]:
    """The device types that training happens on. Checks that the models arrive there in fp32."""
    tensors = [
        (name, tensor)
        for model in models
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if tensor.is_floating_point()
    ]
    found = {tensor.device.type for _, tensor in tensors}
    if not found and (accelerator := torch.accelerator.current_accelerator(check_available=True)):
        found = {accelerator.type}
    device_types = found - {"cpu", "meta"} or {"cpu"}
    for name, tensor in () if _amp_state.allow_incoming_model_not_fp32 else tensors:
        if tensor.dtype is torch.float16:
            warn_or_err(f"{name!r} is fp16. Leave out .half(): amp.initialize converts the model.")
        elif tensor.device.type not in device_types:
            warn_or_err(
                f"{name!r} is on {tensor.device}, but training is on {min(device_types)}. Move the "
                "model before amp.initialize."
            )
    return device_types


def _prepare_model(
    model: nn.Module, options: Properties, outputs: torch.dtype | None, off_host: bool
) -> None:
    dtype = options.cast_model_type or None
    if dtype is not None:
        _models.convert(model, dtype, bool(options.keep_batchnorm_fp32))
    if dtype or outputs:
        forward = _models.Casts.of(model)
        forward.inputs, forward.outputs = dtype, outputs or torch.float32
        forward.off_host = off_host
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):  # takes no hooks
            continue
        if dtype not in (None, torch.float32):
            vars(module)["_amp_converted"] = True  # which halfstep.prepare refuses
        if dtype is not None:
            module.register_state_dict_post_hook(_models.widen_state)
        if options.master_weights:
            module.register_load_state_dict_post_hook(follow_load)


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """The state of each loss scaler."""
    state = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_amp_state.loss_scalers):
        entry = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
        state[f"loss_scaler{index}"] = entry
    return state


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Give the entries to the scalers in order."""
    scalers = _amp_state.loss_scalers
    if not _amp_state.opt_properties.enabled:
        return
    known = [key for key in state_dict if "loss_scaler" in str(key)]
    if len(state_dict) != len(scalers):
        print(f"Warning: the state has {len(state_dict)} entries, for {len(scalers)} loss scalers.")
    values = [(state_dict[key]["loss_scale"], state_dict[key]["unskipped"]) for key in known]
    for scaler, (scale, unskipped) in zip(scalers, values, strict=False):
        scaler._loss_scale, scaler._unskipped = scale, unskipped
    for key in known[len(scalers) :]:
        print(f"Skipping {key!r}, since num_losses is {len(scalers)}.")
    if unexpected := [key for key in state_dict if key not in known]:
        raise RuntimeError(
            f"Unexpected key(s) in state_dict: {errors.listing(unexpected, len(unexpected))}. "
            "Pass what amp.state_dict() returned."
        )
