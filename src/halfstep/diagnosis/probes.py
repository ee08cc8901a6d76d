"""One forward and backward pass under one policy, with a probe on every module."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import devices, errors, internals
from halfstep.changes import Changes
from halfstep.containers import tensors_in
from halfstep.diagnosis.draws import DrawsInFp32
from halfstep.diagnosis.isolation import isolated
from halfstep.diagnosis.origins import OriginTracker
from halfstep.diagnosis.samples import Summary, Tally, summarise
from halfstep.memory import storages
from halfstep.precision import PolicyAttachment
from halfstep.weights import fp32_sums
from halfstep.weights.gradients import Gradients
from halfstep.weights.state import ParameterState
from halfstep.wrappers import Layer, Order, has_forward, wrap


@dataclass
class ModuleStatistics:
    """One module's tensors in one pass. Gradients carry the loss scale."""

    activations: Tally = field(default_factory=Tally)
    gradients: Tally = field(default_factory=Tally)  # of its output
    weight_gradients: Tally = field(default_factory=Tally)
    follows: bool = False  # whether it was given what the module before it returned


class Trial:
    """The statistics of one pass, which the constructor runs.

    Attributes:
        modules: Those that ran, in the order in which they first returned; then those that only
            had their weights used.
        inputs: Of the first call.
        bad_input: The first module that the closure handed NaN or +inf.
        masked_input: The first that it handed -inf, as a mask does, or the logarithm of zero.
        weights: Each parameter that got a gradient, and that gradient.
        is_random: Whether the pass drew from torch's generators.
        tracker: Where values stopped being finite. It is empty unless the pass was `tracked`.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        closure: Callable[[], Any],
        casts: PolicyAttachment,
        scale: float = 1.0,
        *,
        tracked: bool = False,
        reference: bool = False,
        random: bool = False,
    ) -> None:
        self.casts, self.scale, self.tracked = casts, scale, tracked
        self.modules: dict[nn.Module, ModuleStatistics] = {}
        self.inputs: list[Summary | None] | None = None
        self.bad_input: nn.Module | None = None
        self.masked_input: nn.Module | None = None
        self.weights: dict[Tensor, tuple[Summary | None, Summary | None]] = {}
        self.tracker = OriginTracker()
        self._reference, self._depth, self._differentiating = reference, 0, False
        self._latest: tuple[weakref.ref[Tensor], int, Summary | None] | None = None
        with isolated(models, casts) as copies, ExitStack() as self._hooks:
            self._hooks.callback(self.tracker.finish)
            self._attach(models, copies)
            tracking = self.tracker if tracked else nullcontext()
            self._hooks.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", errors.ROUNDING)  # the findings say more
            draws = DrawsInFp32() if random else nullcontext()
            before = tensors_in(devices.random_state())
            with torch.inference_mode(False), torch.enable_grad(), draws, tracking:
                loss = self._checked(closure(), copies)
                with storages.unobserved():
                    after = tensors_in(devices.random_state())
                    self.is_random = not all(map(torch.equal, before, after))
                self.loss = loss.item()
                if loss.requires_grad and math.isfinite(self.loss):
                    self._backward(loss, {new for old, new in copies.items() if new is not old})

    @property
    def gradients_are_finite(self) -> bool:
        """Whether every weight's gradient is."""
        return all(seen.weight_gradients.finite for seen in self.modules.values())

    def _attach(self, models: Sequence[nn.Module], copies: dict[Tensor, Tensor]) -> None:
        originals = {copy: weight for weight, copy in copies.items() if copy is not weight}
        for module in dict.fromkeys(module for model in models for module in model.modules()):
            if has_forward(module):
                wrap(module, _Probe(self._observe))
            for name, copy in internals.own_parameters(module).items():
                if copy.requires_grad and copy in originals:
                    note = partial(self._note_weight, module, name, originals.pop(copy))
                    self._hooks.enter_context(copy.register_post_accumulate_grad_hook(note))

    def _checked(self, loss: object, weights: Iterable[Tensor]) -> Tensor:
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            given = "None" if loss is None else f"a {type(loss).__name__}"
            if isinstance(loss, Tensor):
                given = f"a {loss.dtype} tensor of shape {list(loss.shape)}"
            raise TypeError(
                f"The closure must return the loss as a floating-point scalar tensor, but returned "
                f"{given}. Write it as `lambda: loss_fn(model(inputs), targets)`, with no .item()."
            )
        if self.inputs is None:
            raise ValueError(
                "The closure never called the model. It must run the forward pass itself, on the "
                "very model that halfstep.diagnose was given, and not return an earlier loss."
            )
        if not loss.requires_grad and any(weight.requires_grad for weight in weights):
            raise ValueError(
                "The closure's loss does not require grad. Compute it outside torch.no_grad(), "
                "with no .detach()."
            )
        return loss

    def _backward(self, loss: Tensor, copies: set[Tensor]) -> None:
        gradients, changes = Gradients(), Changes()
        self._hooks.callback(changes.detach)
        for copy in copies:
            gradients.watch(ParameterState(copy), "", changes)
        if self.tracked:
            self.tracker.claim([loss])
        root = torch.autograd.graph.get_gradient_edge(loss).node
        for node in fp32_sums.reachable([root])[0]:
            if isinstance(node, internals.AccumulateGrad) and node.variable not in copies:
                self._hooks.enter_context(node.register_prehook(lambda _: (None,)))
        self._differentiating = True
        scale = torch.tensor(self.scale, dtype=torch.float32, device=loss.device)
        policy = self.casts.for_backward()
        relays = None if self._reference else frozenset[Tensor]()
        # The graph is retained, because a part of it may be older than the closure.
        gradients.backward(loss, None if self.scale == 1 else scale, policy, relays, (None, True))

    def _observe(self, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        replaying = internals.in_backward()  # a stock checkpoint runs the module again
        if not (self._depth or replaying):
            self._note_inputs(module, tensors_in((args, kwargs)))
        if self.tracked:
            self.tracker.enter(module, tensors_in((args, kwargs)))
        previous = self._latest and self._latest[0]()
        follows = any(each is previous for each in args)
        self._depth += 1
        outputs: list[Tensor] = []
        try:
            result = forward(*args, **kwargs)
            outputs = tensors_in(result)
        finally:
            self._depth -= 1
            if self.tracked:
                self.tracker.leave(outputs)
        if not internals.is_transforming():
            with storages.unobserved():
                self._seen(module).follows |= follows
                self._note_outputs(self._seen(module), outputs, replaying)
        return result

    def _seen(self, module: nn.Module) -> ModuleStatistics:
        return self.modules.get(module) or self.modules.setdefault(module, ModuleStatistics())

    def _note_inputs(self, module: nn.Module, inputs: list[Tensor]) -> None:
        summaries = [] if internals.is_transforming() else [summarise(each) for each in inputs]
        if self.inputs is None:
            self.inputs = summaries
        # Later inputs may be the model's own outputs, which are its own fault.
        sound = not any(seen.activations.broken for seen in self.modules.values())
        if self.bad_input is None and sound and any(each and each.broken for each in summaries):
            self.bad_input = module
        if self.masked_input is None and any(each and each.low == -math.inf for each in summaries):
            self.masked_input = module

    def _note_outputs(self, seen: ModuleStatistics, outputs: list[Tensor], replaying: bool) -> None:
        """Only the first that is not a scalar: the others tend to be masks, caches and losses."""
        floating = [tensor for tensor in outputs if tensor.is_floating_point()]
        output = min(floating, key=lambda tensor: tensor.ndim == 0, default=None)
        if output is None:
            return
        if not replaying:
            seen.activations.add(self._summary(output))
        if output.grad_fn is not None:
            self._hooks.enter_context(output.register_hook(partial(self._note_gradient, seen)))

    def _note_gradient(self, seen: ModuleStatistics, grad: Tensor | None) -> None:
        if self._differentiating and grad is not None:  # not the closure's own `autograd.grad`
            seen.gradients.add(self._summary(grad))

    def _note_weight(self, module: nn.Module, name: str, original: Tensor, copy: Tensor) -> None:
        if not self._differentiating:
            raise ValueError(
                "The closure called backward. For halfstep.diagnose it must only compute the loss "
                "and return it."
            )
        grad, copy.grad = copy.grad, None
        summary = None if grad is None else summarise(grad)
        self._seen(module).weight_gradients.add(summary, name)
        if self._reference:
            self.weights[original] = summarise(copy), summary

    def _summary(self, tensor: Tensor) -> Summary | None:
        """A container returns what its last child did, which need not be read again."""
        latest, version = self._latest, internals.version(tensor)
        if latest is None or latest[0]() is not tensor or latest[1] != version:
            latest = self._latest = weakref.ref(tensor), version, summarise(tensor)
        return latest[2]


class _Probe(Layer):
    """Shows a trial what goes into a module and what comes out."""

    order = Order.PROBE

    def __init__(self, observe: Callable[..., Any]) -> None:
        self._observe = observe

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._observe(self.wrapper.module, self.inner, args, kwargs)
