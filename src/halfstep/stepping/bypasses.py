"""Notice gradients that go round the loss scale: those that hooks and custom functions make.

Unscaling is right only if all that happens in backward is linear in the gradient.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from halfstep import errors, internals
from halfstep.containers import tensors_in
from halfstep.devices.late import Readings, moved_to
from halfstep.internals.optim import grad_scalers_scales
from halfstep.internals.scalers import idle_grad_scales
from halfstep.scaling.scaler import SCALED
from halfstep.stepping.state import Verdict
from halfstep.weights.fp32_sums import graph_of
from halfstep.weights.gradient_values import real_values
from halfstep.weights.gradients import Gradients

_NO_SCALING = "Use precision='bf16', or pass scaler=halfstep.LossScaler(enabled=False)."
_TAKE_OUT = "Write `scaler = run.scaler` in its place, or take it out and call run.backward(loss)."
_NEAR_LOSS = 32  # nodes; a scaled loss may since have been divided, or added to others


class Bypasses:
    """The checks of one run. Each warns only once."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._passes = self._plain_steps = 0
        self._settled: set[str] = set()
        self.unread = Readings()  # each step polls them

    def check_loss(self, loss: Tensor, own: object) -> None:
        """Of the first pass: whether a scaler that was left in the loop has multiplied it.

        `own`: what the run's scaler leaves on a node.
        """
        if "loss" in self._settled:
            return
        self._settled.add("loss")
        seen = count()
        nodes = graph_of(loss, stops_at=lambda _: next(seen) >= _NEAR_LOSS)
        products = [node for node in nodes if node.name() == "MulBackward0"]
        products = [node for node in products if node.metadata.get(SCALED) is not own]
        saved = tensors_in([list(internals.saved_by(node)) for node in products])
        factors = {t.data_ptr() for t in saved if not t.ndim and internals.has_own_memory(t)}
        scales = {scale.data_ptr() for scale in grad_scalers_scales()} if factors else set()
        if factors & scales or any(SCALED in node.metadata for node in products):
            errors.warn(
                "This loss was multiplied by a GradScaler or a LossScaler that is not the run's, "
                f"and the run's step will not undo that. {_TAKE_OUT}"
            )

    def check_plain_backward(self, verdict: Verdict) -> None:
        """The same in the first steps of a loop whose losses the run never sees.

        A scaler that serves another model has unscaled by the second. In the first, the norm tells.
        """
        self._plain_steps += 1
        if self._plain_steps > 2 or not self._settled.isdisjoint(("loss", "plain")):
            return
        scales = idle_grad_scales()
        if scales and (self._plain_steps == 2 or verdict.norm > min(scales) ** 0.5):
            self._settled.add("plain")
            errors.warn(
                "A GradScaler has scaled a loss, and has unscaled nothing. If these gradients come "
                f"from that loss, they are {min(scales):g} times too large. {_TAKE_OUT}"
            )

    def check_unscaled(self, loss: Tensor) -> None:
        """Of the first pass of a run without fp16: whether the loop's autocast has brought it."""
        if "fp16" in self._settled:
            return
        self._settled.add("fp16")
        casts = (node for node in graph_of(loss) if node.name() == "ToCopyBackward0")
        if any(internals.gradient_dtype(node, 0) is torch.float16 for node in casts):
            errors.warn(
                "A part of this loss was computed in fp16, as under torch.autocast, but the run's "
                "precision has no fp16, so its scaler is disabled and small gradients underflow. "
                "Give autocast the dtype of precision=, or pass scaler=halfstep.LossScaler()."
            )

    def watch_backward(self, loss: Tensor, scale: Tensor, stack: ExitStack) -> None:
        """Follow passes 1, 2, 4 and so on, until `stack` closes."""
        self._passes += 1
        if self._passes & (self._passes - 1):
            return
        for weight, state in self._gradients.watched.items():
            for table, wrapper in (
                (internals.gradient_hook_table(weight), self._try_hook),
                (internals.accumulation_hook_table(weight), self._try_late_hook),
            ):
                for key, hook in table.items():
                    if not str(getattr(hook, "__module__", "")).startswith("halfstep."):
                        table[key] = partial(wrapper, hook, state.name, scale)
                        stack.callback(_put_back, table, key, hook)
        for node in graph_of(loss):
            if isinstance(node, BackwardCFunction):
                stack.enter_context(
                    node.register_hook(partial(self._look_at, type(node).__name__, scale))
                )

    def _try_hook(self, hook: Callable[[Tensor], Any], name: str, scale: Tensor, grad: Any) -> Any:
        """One that returns a gradient is called again, on a smaller one and on zeros."""
        smaller = None if grad is None or "hook" in self._settled else grad.detach() / 16
        result = hook(grad)
        if smaller is not None and result is not None and smaller.layout is torch.strided:
            found, again, of_zeros = (
                result.detach().float(),
                hook(smaller),
                hook(torch.zeros_like(grad)),
            )
            if again is not None:
                gap = (again.float() * 16 - found).norm()
                self._warn_of_hook(gap > found.norm() / 4, name, scale)
            if of_zeros is not None:
                self._warn_of_hook(of_zeros.any(), name, scale)
        return result

    def _try_late_hook(
        self, hook: Callable[..., Any], name: str, scale: Tensor, weight: Any
    ) -> None:
        """One that runs after accumulation cannot be called again. It may only mask."""
        before = None if weight.grad is None else real_values(weight.grad).detach().clone()
        hook(weight)
        after = None if weight.grad is None else real_values(weight.grad)
        if before is not None and after is not None and before.shape == after.shape:
            edited = ((after != before) & (after != 0) & before.isfinite()).any()
            self._warn_of_hook(edited, name, scale)

    def _warn_of_hook(self, found: Tensor, name: str, scale: Tensor) -> None:
        self._warn_if(
            found & moved_to(found.device, scale > 1),
            "hook",
            f"A hook on {name!r} clips its gradient, adds to it or the like, and that gradient "
            "carries the loss scale. Edit `.grad` after run.unscale() instead.",
        )

    def _look_at(self, name: str, scale: Tensor, grads: Any, given: Any) -> None:
        """An auxiliary loss is often fed in as a constant gradient of 1."""
        if "function" in self._settled or any(each.numel() == 1 for each in tensors_in(given)):
            return
        for each in (grad for grad in tensors_in(grads) if grad.numel() == 1):
            self._warn_if(
                (each == 1) & moved_to(each.device, scale > 1),
                "function",
                f"{name} returns a gradient of exactly 1, which lacks the loss scale, so what it "
                "feeds is unscaled to next to nothing. Add that term to the loss instead. Or: "
                + _NO_SCALING,
            )

    def note_edit_of_all(self, verdict: Verdict, knows_scale: bool) -> None:
        """Of the gradients of a step, before they were unscaled.

        `knows_scale`: the loop was written for a scaler, and may have multiplied its limit by it.
        """
        message = (
            "Every gradient was edited while it still carried the loss scale, so a limit such "
            "as clip_grad_norm_'s was far too tight. Call run.unscale() or scaler.unscale_() "
            "before editing, or pass clip_norm= to halfstep.prepare."
        )
        found = verdict.finite
        if knows_scale:  # whether the scaled norm is nearer to 1 than to the scale
            found = found & (verdict.norm < verdict.multiplier.sqrt()) & (verdict.norm > 0)
        self.unread.add(found, lambda was: errors.warn(message) if was else None)

    def _warn_if(self, found: Tensor, subject: str, message: str) -> None:
        def warn(is_so: Tensor) -> None:
            if is_so and subject not in self._settled:
                self._settled.add(subject)
                errors.warn(message)

        if subject not in self._settled:
            self.unread.add(found, warn)

    def check_samples(self, verdict: Verdict, scale: Tensor) -> None:
        """Refuse per-sample gradients that hooks have left on a parameter with the loss scale."""
        for weight, squares in zip(verdict.weights, verdict.squares, strict=True):
            for name, value in vars(weight).items():
                for samples in tensors_in(value):
                    if samples.shape[1:] != weight.shape or samples.ndim == weight.ndim:
                        continue
                    scaled = squares.sqrt() * verdict.multiplier * scale
                    total = real_values(samples).sum(0, dtype=torch.float32).norm()
                    if scale > 1 and verdict.finite and scaled > 0 and not total < scaled / 2:
                        raise RuntimeError(
                            f"Hooks have left per-sample gradients on "
                            f"{self._gradients.watched[weight].name!r}, as `.{name}`. They carry "
                            f"the loss scale, which the optimizer does not know. {_NO_SCALING}"
                        )

    def check_hooks(self, optimizer: Optimizer, edited: bool, models: Sequence[nn.Module]) -> None:
        """After an optimizer's own code has stepped under loss scaling."""
        if edited and "optimizer" not in self._settled:
            self._settled.add("optimizer")
            modules = [module for model in models for module in model.modules()]
            if any(map(internals.has_backward_hooks, modules)) or any(
                map(internals.has_forward_hooks, modules)
            ):
                errors.warn(
                    f"{type(optimizer).__name__} replaces the gradients that it is given, and the "
                    "model has hooks. Whatever those collect in backward carries the loss scale, "
                    f"and is not checked for overflow. {_NO_SCALING}"
                )


def _put_back(table: dict[int, Any], key: int, hook: object) -> None:
    if key in table:  # it may have removed itself
        table[key] = hook
