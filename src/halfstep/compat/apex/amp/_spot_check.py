"""Notice edits that leave a weight and its master apart.

An edit through `.data` leaves no trace but the values, and reading them all would slow every step.
So each step looks at a part of one weight: what wrappers and constraints do, they do everywhere.
"""

import warnings

import torch
from torch import Tensor

_SAMPLE = 4096  # elements


class SpotCheck:
    """Made when `weight` has just been brought in line with `master`."""

    def __init__(self, weight: Tensor, master: Tensor) -> None:
        self.weight, self.master = weight, master
        self._seen = _sample(weight)

    def before_backward(self) -> None:
        edited = not torch.equal(_sample(self.master), self._seen)
        if edited and torch.equal(_sample(self.weight), self._seen):
            warnings.warn(
                "The master weights in param_groups were edited after step(), so the model ran "
                "with the old values. Give amp the outermost optimizer, such as the Lookahead, or "
                "call optimizer._master_params_to_model_params() after the edit.",
                stacklevel=1,
            )

    def around_step(self) -> None:
        """Before and after the optimizer's own step, which should move only the master."""
        seen, self._seen = self._seen, _sample(self.weight)
        if not (torch.equal(self._seen, seen) or torch.equal(self._seen, _sample(self.master))):
            warnings.warn(
                "The model's fp16 weights were edited through .data or inside step(), which their "
                "masters miss, so this step undoes the edit. Between steps, edit the parameter "
                "itself under torch.no_grad(); inside step(), edit what param_groups holds.",
                stacklevel=1,
            )


def _sample(tensor: Tensor) -> Tensor:
    """Rounded to fp16, and on the CPU, since the model may move."""
    count = tensor.numel()
    stride = count // _SAMPLE | 1  # odd, so that it does not keep to a few columns
    places = torch.arange(0, count, stride, device=tensor.device)
    return tensor.detach().take(places).half().nan_to_num().to("cpu")
