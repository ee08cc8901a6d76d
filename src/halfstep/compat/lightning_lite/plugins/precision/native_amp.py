"""Lite's `MixedPrecision`. Its callers rely on getting torch's own autocast and scaler classes."""

from typing import Any

import torch
from torch import Tensor, nn

from halfstep.compat.lightning_lite.plugins.precision.precision import Precision

__all__ = ["MixedPrecision"]


class MixedPrecision(Precision):
    """`precision` is 16 or "bf16". `scaler` may also be a `halfstep.LossScaler`."""

    def __init__(self, precision: Any, device: str, scaler: Any = None) -> None:
        if precision == "bf16" and scaler is not None:
            raise ValueError(f"`precision='bf16'` does not use a scaler. Leave out {scaler!r}.")
        if precision == 16 and scaler is None:
            scaler = torch.cuda.amp.GradScaler()
        self.precision, self.device, self.scaler = precision, device, scaler

    def forward_context(self) -> torch.autocast:
        return self._autocast_context_manager()

    def _autocast_context_manager(self) -> torch.autocast:
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float16
        return torch.autocast(self.device, dtype=dtype)

    def convert_input(self, data: Tensor) -> Tensor:
        dtype = {16: torch.float16, "bf16": torch.bfloat16}[self.precision]
        return data.to(dtype) if data.is_floating_point() else data

    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        scaled = tensor if self.scaler is None else self.scaler.scale(tensor)
        super().backward(scaled, model, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, **kwargs)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError(
                "Native AMP and the LBFGS optimizer are not compatible. Use precision='bf16', or "
                "halfstep.prepare, which takes closures."
            )
        result = self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        return result

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None:
            self.scaler.load_state_dict(state_dict)
