"""`FusedAdagrad`, on the core's kernels."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.compat.apex._lists import Lists, rows_of
from halfstep.compat.apex.optimizers._base import ApexOptimizer, Group, Verdict
from halfstep.compat.apex.optimizers._elementwise import step_entries, step_rows
from halfstep.kernels.rules.adagrad import Adagrad
from halfstep.weights.state import States

__all__ = ["FusedAdagrad"]


def multi_tensor_adagrad(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, lr: float, eps: float, mode: int,
    weight_decay: float,
) -> None:  # fmt: skip
    """`[grads, weights, sums]`: one step of `FusedAdagrad`. It does not use `flag`."""
    rule = Adagrad(float(lr), float(eps), float(weight_decay), bool(mode))
    step_rows(rule, rows_of(tensor_lists, 3), None, None)


class FusedAdagrad(ApexOptimizer):
    """Adagrad with L2 decay, or with `adagrad_w_mode=True` decoupled decay."""

    adagrad_w_mode: int
    multi_tensor_adagrad = staticmethod(multi_tensor_adagrad)
    _layout = Adagrad(0, 0, 0, False)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "eps": eps, "weight_decay": weight_decay},
            amsgrad=False,
            adagrad_w_mode=int(adagrad_w_mode),
            set_grad_none=set_grad_none,
        )

    def _count(self, group: Group, verdict: Verdict | None) -> None:
        """It has no use for a count."""

    def _update(self, grads: list[Tensor], verdict: Verdict | None) -> None:
        verdict = verdict or Verdict.unscaled(grads[0].device)
        for group in self.param_groups:
            states = States()  # the masters of 16-bit parameters last for this one update
            rule = Adagrad.from_group({**group, "decoupled_weight_decay": self.adagrad_w_mode})
            step_entries(self._kernels, rule, self._entries(group), None, states, verdict)
