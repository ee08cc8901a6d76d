"""Take over the mixed precision that a Hugging Face trainer has been told to use.

Accelerate would wrap `forward` in an autocast and a conversion of every output to fp32, which makes
deferred logits whole. Our models go without that wrapper; the trainer's other models keep it.
"""

from functools import partial
from types import MethodType
from typing import Any

from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn

from halfstep.changes import Changes
from halfstep.integrations import methods
from halfstep.optim.optimizers import is_compact
from halfstep.precision import resolve_precision
from halfstep.scaling import LossScaler
from halfstep.stepping import Options
from halfstep.weights.attachment import states_of

_MARK = "_original_forward"  # of a module that Accelerate has wrapped


def adopted(trainer: Any, options: Options) -> Options:
    """The options, with what they leave open taken from the trainer."""
    arguments, accelerator = trainer.args, trainer.accelerator
    for name in ("bf16_full_eval", "fp16_full_eval"):
        if getattr(arguments, name):
            raise ValueError(
                f"{name}=True would convert the prepared model and its buffers. Switch it off; for "
                f"16-bit weights, write `prepare_trainer(trainer, precision={name[:4]!r})`."
            )
    asked = [name for name in ("bf16", "fp16") if getattr(arguments, name)]
    own = asked[0] if asked else accelerator.mixed_precision
    if own == "no":
        return options
    setting = f"{own}=True" if asked else f"mixed_precision={own!r} from Accelerate's configuration"
    if own not in ("bf16", "fp16"):
        raise ValueError(f"The trainer has {setting}, which halfstep lacks. Choose bf16 or fp16.")
    if str(options.precision).strip().lower() == "auto":
        # The trainer's own FSDP gathers 16-bit weights too.
        is_narrow = is_compact(options.state) or trainer.is_fsdp_enabled
        options = options._replace(precision=own if is_narrow else f"{own}-mixed")
    if resolve_precision(options.precision, ()).compute is not resolve_precision(own, ()).compute:
        cure = f"give the trainer {own}=False" if asked else "set Accelerate's to 'no'"
        raise ValueError(
            f"precision={options.precision!r} contradicts the trainer's {setting}. Leave out "
            f"precision=, choose {own!r} or '{own}-mixed', or {cure}."
        )
    if own == "fp16" and options.scaler is None and accelerator.scaler_handler is not None:
        options = options._replace(scaler=LossScaler(**accelerator.scaler_handler.to_kwargs()))
    return options


def keep_unwrapped(accelerator: Any, changes: Changes) -> None:
    """From now on Accelerate wraps no model that a run holds."""
    changes.add(methods.replace(accelerator, "prepare_model", partial(_prepare, accelerator)))


def _prepare(accelerator: Any, original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    wraps = accelerator.native_amp
    accelerator.native_amp = wraps and all(states_of(part) is None for part in model.modules())
    try:
        return original(model, *args, **kwargs)
    finally:
        accelerator.native_amp = wraps


def unwrap(model: nn.Module, changes: Changes) -> None:
    """Of a reference model, or one that has been evaluated. Accelerate's own undoes one layer."""
    own = vars(model)
    if _MARK not in own:
        return
    before = {name: own[name] for name in ("forward", _MARK) if name in own}
    forward = model.forward
    while isinstance(converts := getattr(forward, "__wrapped__", None), ConvertOutputsToFp32):
        inner = converts.model_forward.__wrapped__  # under the autocast
        forward = MethodType(inner, model) if isinstance(forward, MethodType) else inner
    if forward == model.forward:
        raise ValueError(
            f"The forward of {type(model).__name__} was replaced after the trainer had wrapped it "
            "in its mixed precision. Call prepare_trainer right after building the trainer."
        )
    del own[_MARK], own["forward"]
    if forward != model.forward:  # somebody's own instance attribute
        own["forward"] = forward
    left = own.get("forward")
    changes.add(lambda: own.update(before if own.get("forward") is left else {}))
