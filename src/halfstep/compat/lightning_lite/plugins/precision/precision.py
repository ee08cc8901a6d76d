"""The base of Lite's precision plugins: plain fp32 training."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

__all__ = ["Precision"]


class Precision:
    """The calls that Lite makes around forward, backward and the step."""

    precision: Any = 32

    def convert_module(self, module: nn.Module) -> nn.Module:
        return module

    def forward_context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def convert_input(self, data: Tensor) -> Tensor:
        return data.float() if data.is_floating_point() else data

    def pre_backward(self, tensor: Tensor, module: nn.Module | None) -> None:
        """A hook for subclasses."""

    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        tensor.backward(*args, **kwargs)

    def post_backward(self, tensor: Tensor, module: nn.Module | None) -> None:
        """A hook for subclasses."""

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        return optimizer.step(**kwargs)

    def main_params(self, optimizer: Any) -> Iterator[Tensor]:
        for group in optimizer.param_groups:
            yield from group["params"]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """There is no state to load."""

    def teardown(self) -> None:
        """A hook for subclasses."""
