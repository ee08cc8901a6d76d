"""The engine under `Run` and the trainers: its set-up and backward. `update.py` takes its steps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.internals import fsdp
from halfstep.internals.tracing import eager_autograd
from halfstep.interrupts import uninterrupted
from halfstep.kernels import Kernels
from halfstep.memory.footprint import Footprint
from halfstep.offload.attachment import Offload
from halfstep.optim.binding import (
    BoundOptimizer,
    check_steppable,
    keeps_compact,
    state_holder,
    take_over,
)
from halfstep.optim.fused import rule_of, weights_of
from halfstep.optim.optimizers import is_compact
from halfstep.ranks.agreement import Ranks
from halfstep.ranks.ddp import Replicas
from halfstep.ranks.fsdp import SHARD_FIRST, Shards
from halfstep.scaling import LossScaler
from halfstep.scaling.history import ScaleHistory
from halfstep.scaling.scaled import carries_scale, plain
from halfstep.scaling.scaler import SCALED, scale_of
from halfstep.stepping import footprint, lending, moving
from halfstep.stepping.averages import Averages
from halfstep.stepping.buffers import Buffers
from halfstep.stepping.bypasses import Bypasses
from halfstep.stepping.edits import EditWatch
from halfstep.stepping.models import ModelGroup, Options
from halfstep.stepping.outsiders import Outsiders
from halfstep.stepping.replacements import Replacements
from halfstep.stepping.schedulers import Schedulers
from halfstep.stepping.sharded import ShardedOptimizer
from halfstep.stepping.state import (
    HoldsSignals,
    Phase,
    RefusesIfTorn,
    StepState,
    plain_arithmetic,
    stamp,
)
from halfstep.stepping.unscaling import Unscaling
from halfstep.weights.gradients import Gradients, is_watched
from halfstep.weights.state import States
from halfstep.wrappers import has_forward


class Engine:
    """Trains the models and optimizers that are added to it, until `detach`.

    Attributes:
        states: The record of each parameter.
        current: The step that is under way.
        groups: The models, by the call that added them. The first one's memory setting and policy
            serve every backward.
    """

    def __init__(self, options: Options) -> None:
        self.options, self.states, self.current = options, States(), StepState()
        self.scaler = options.scaler or LossScaler(enabled=False)
        self.kernels, self.gradients, self.ranks = Kernels(), Gradients(), Ranks()
        self.replicas = Replicas(self.ranks, self.gradients)
        self.buffers, self.history = Buffers(self.current, self.kernels), ScaleHistory()
        self.edits, self.outsiders = EditWatch(self.states), Outsiders(self.gradients)
        self.bypasses, self.replacements = Bypasses(self.gradients), Replacements()
        self.unscaling = Unscaling(self.current, self.gradients)
        self.groups: list[ModelGroup] = []
        self.shards: Shards | None = None
        self.offload: Offload | None = None
        self.optimizers: list[BoundOptimizer] = []
        self.schedulers = Schedulers(self.current.settle)
        self.detached = False
        self._changes = Changes()
        self.averages = Averages(self, self._changes)
        self._unchecked: list[nn.Module] = []  # models that have had no backward yet

    @property
    def models(self) -> list[nn.Module]:
        return [model for group in self.groups for model in group.models]

    def footprint(self, device: torch.device) -> Footprint:
        counted = footprint.count(
            self.models, self.gradients.watched.values(), self.optimizers, self.kernels, device
        )
        if self.unscaling.by_optimizer and self.offload is None and self.shards is None:
            widened = counted.accumulated - counted.summed  # true gradients need fp32
            counted = counted._replace(update=counted.update + widened)
        if self.shards is None:
            return self.averages.added_to(counted, device)
        gathered, whole = self.shards.gathered()
        return counted._replace(gathered=gathered, tensors=[*counted.tensors, *whole])

    def _counted(self, device: torch.device) -> Footprint:
        return self.footprint(device) if self.offload is None else self.offload.counted(device)

    def _offload_for(self, group: ModelGroup, changes: Changes) -> Offload | None:
        if self.offload is None and (target := self.options.offload) is not None:
            changes.add(undo=partial(vars(self).update, offload=None, kernels=self.kernels))
            self.offload = Offload(
                target, group.memory, self.states, self.gradients, self.optimizers, self.footprint
            )
            self.kernels = self.offload.kernels
        return self.offload

    def add_models(
        self,
        models: list[nn.Module],
        optimizers: Sequence[Optimizer],
        *,
        training: bool,
        last: Callable[["Engine"], None] | None = None,
    ) -> None:
        """With the optimizers that exist. If it or `last` raises, nothing has changed."""
        group = ModelGroup(models, optimizers, self.options)
        for device in group.devices if training else ():
            self.kernels.backend(device)  # so that a broken install fails now
        if not self.groups and self.options.scaler is None:
            self.scaler = LossScaler(enabled=torch.float16 in group.casts.dtypes)
        states, asked = self.states, is_compact(self.options.state)
        with self._changes.all_or_nothing() as changes:
            changes.add(undo=lambda: [states.pop(weight, None) for weight in group.names])
            for optimizer in optimizers:
                take_over(optimizer, states, changes)
            group.shards.attach(states)
            compact = (weight for each in group.compact for weight in weights_of(each))
            for weight in group.names if asked and training else compact:
                states[weight].make_compact()
            if (offload := self._offload_for(group, changes)) is not None:
                offload.attach(models, optimizers, group.dtypes, changes, training=training)
            group.weights.attach(states, changes, training=training)
            lending.attach(group, states, self.steps, changes)
            group.casts.attach(changes)
            group.memory.attach(changes, self._counted, self._refuse)
            for weight, name in group.names.items():
                self.gradients.watch(states[weight], name, changes)
            if training:
                self.buffers.attach(models, changes)
            self.replicas.attach(models, changes)
            self.outsiders.attach(models, changes)
            for model in models:
                if not isinstance(model, torch.jit.ScriptModule):
                    changes.wrap(model, RefusesIfTorn(self.current), internals.SAVE_METHOD)
                    if has_forward(model) and (group.casts.casts or group.memory.setting):
                        changes.wrap(model, HoldsSignals())
            if group.shards.weights:
                self.shards = group.shards
                group.shards.enlist(self.ranks, self.gradients, changes)
                self._share_scale(self.ranks.groups)
            for optimizer in optimizers:
                self._bind(optimizer, optimizer in group.compact)
            if group.device is not None:  # after binding, so that an optimizer's state follows
                moving.move(models, group.device, states, changes)
            if offload is not None:
                offload.move(models, changes)
            self.edits.attach(group, changes, training=training)
            self.replacements.attach(models, changes)
            changes.add(undo=partial(setattr, self, "groups", list(self.groups)))
            self.groups.append(group)
            group.memory.check_state(self._counted, bool(optimizers))
            if last is not None:
                last(self)
            self._unchecked += models

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """One that a trainer has built after the model was added."""
        check_steppable(optimizer, ())
        compact = keeps_compact(optimizer, is_compact(self.options.state))
        with self._changes.all_or_nothing():
            self._bind(optimizer, compact)
            if self.offload is not None:
                self.offload.add_optimizer(optimizer)
            self.groups[0].memory.check_state(self._counted, trains=True)

    def _bind(self, optimizer: Optimizer, compact: bool) -> None:
        kind = BoundOptimizer if self.shards is None else ShardedOptimizer
        bound = kind(optimizer, rule_of(type(optimizer)), self.states, compact, self.current.settle)
        self.optimizers.append(bound)
        self._changes.add(undo=self.optimizers.pop)
        bound.attach(self._changes)
        bound.on_release((hooks := ExitStack()).close)  # first, so that no failure leaves the hook
        holder = state_holder(optimizer)
        hooks.enter_context(holder.register_state_dict_pre_hook(self._before_checksums))
        self.refresh()

    def _before_checksums(self, _: Optimizer) -> None:
        """An optimizer's `state_dict` takes its weights' addresses, which looks like a write."""
        self.edits.read_marks(trust=True)

    def bound(self, optimizer: Optimizer) -> BoundOptimizer | None:
        return next((each for each in self.optimizers if each.optimizer is optimizer), None)

    def steps(self, weight: Tensor) -> bool:
        return any(each is weight for bound in self.optimizers for each in bound.weights)

    def remove_optimizer(self, optimizer: Optimizer) -> None:
        if (bound := self.bound(optimizer)) is not None:
            self.optimizers.remove(bound)
            bound.release()

    def detach(self) -> None:
        """Leave the models and optimizers plain, and any gradients true."""
        current = self.current
        current.settle(quietly=True)
        if current.phase is Phase.TORN and current.failed_call != "detach":
            errors.warn(
                f"run.{current.failed_call}() failed halfway, so the model that is handed back "
                "holds a mixture of old and new weights. Load the last checkpoint."
            )
        with uninterrupted(), plain_arithmetic():
            self.edits.check(everything=True)
            if current.failed_call != "detach":
                self.adopt_new_weights(frozen_too=True)
            if current.phase in (Phase.SPOILED, Phase.TORN):
                self.clear()
            self.unscaling.unscale()
            try:
                self._changes.detach()
                self.replicas.detach()
            except BaseException:
                current.fail(Phase.TORN, "detach")
                raise
            self.detached = True

    def check_whole(self) -> None:
        """Refuse to go on from, or to save, what a failure has left half changed."""
        self.current.check_not_torn()
        if self.offload is not None:
            self.offload.check()
        if self.current.phase is Phase.SPOILED:
            if self.gradients.nonzero(self.gradients.watched):
                raise RuntimeError(
                    f"run.{self.current.failed_call}() failed when it had changed part of the "
                    "gradients, so they are no longer those of whole batches. Discard them with "
                    "model.zero_grad(), and start the step again. The weights are unharmed."
                )
            self.clear()

    def refresh(self) -> None:
        """Take in parameters that have joined an optimizer."""
        for bound in self.optimizers:
            bound.refresh(partial(self._take_in, bound))

    def adopt_new_weights(self, *, frozen_too: bool = False) -> None:
        """Keep loading, copying and detaching true to the masters in what has joined a model."""
        for group in self.groups if self.shards is None else ():  # FSDP swaps weights in and out
            group.weights.adopt_new(self.states, self._changes, frozen_too=frozen_too)

    def _take_in(self, bound: BoundOptimizer, weights: list[Tensor]) -> None:
        prefix, watched = f"optimizer[{self.optimizers.index(bound)}]", self.gradients.watched
        new = {w: f"{prefix} parameter {i}" for i, w in enumerate(weights) if w not in watched}
        if taken := [name for weight, name in new.items() if is_watched(weight)]:
            raise ValueError(
                f"{errors.listing(taken)} already belong to another run. Take them out of this "
                "optimizer, or prepare both models in one call."
            )
        for weight, name in new.items():
            self.gradients.watch(self.states[weight], name, self._changes)

    def _share_scale(self, groups: Sequence[Any]) -> None:
        scale = scale_of(self.scaler)
        for group in groups:
            scale.set(**self.ranks.share(scale.state_dict(), group))

    @internals.outside_graphs
    def backward(
        self,
        loss: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
        *,
        scaled_by: Tensor | None = None,
    ) -> None:
        """If it raises, the gradients are as they were, or complete, or the phase is SPOILED.

        `scaled_by`: what the run's scaler has already multiplied the loss by.
        """
        self._check_loss(loss)
        loss = plain(loss)
        self.bypasses.check_loss(loss, scale_of(self.scaler))
        current, gradients, earlier, complete = self.current, self.gradients, None, False
        try:
            with uninterrupted():
                self._before_backward(loss)
                before = current.phase, current.scale, current.stamps
                # DDP and FSDP move gradients where our hooks do not see it.
                earlier, gradients.added = gradients.present(), bool(self.ranks.groups)
                with gradients.stale.replacing(earlier):
                    self._backward(loss, (gradient, retain_graph, create_graph, inputs), scaled_by)
                complete = True
        except BaseException:
            if earlier is not None and not (complete and self.ranks.groups):
                if self.shards is not None:  # it holds gradients and buffers of its own
                    current.fail(Phase.TORN, "backward")
                elif gradients.take_back(earlier):
                    current.phase, current.scale, current.stamps = before
                elif not complete:
                    current.fail(Phase.SPOILED, "backward")
            raise
        if (refusal := self.groups[0].memory.refusal()) is not None:
            self._refuse(refusal)
            if not self.ranks.groups:  # else the others would wait for this rank for ever
                raise refusal

    def _refuse(self, refusal: Exception) -> None:
        with uninterrupted():
            self.discard()
            self.current.refusal = refusal

    def _before_backward(self, loss: Tensor) -> None:
        # A torn rank refuses in its step, where the others hear of it and do not wait.
        if not (self.ranks.groups and self.current.phase is Phase.TORN):
            self.check_whole()
        self._catch_up()
        self.unscaling.before_backward(loss, sharded=self.shards is not None)
        self.check_origin()

    def _backward(self, loss: Tensor, arguments: tuple[Any, ...], scaled_by: Tensor | None) -> None:
        current, first = self.current, self.groups[0]
        if current.phase is Phase.IDLE:  # the scaler may be shared, and move on meanwhile
            current.enter(Phase.ACCUMULATING, scale_of(self.scaler).in_force())
        if not self.ranks.groups:
            current.refusal = None
        with ExitStack() as stack:
            stack.callback(current.spent.drop_written)
            if (eager := eager_autograd()) is not None:  # the compiler could not follow our hooks
                stack.enter_context(eager)
                errors.warn("run.backward() does not use compiled autograd, which is switched on.")
            _, retain_graph, create_graph, _ = arguments
            retained = create_graph if retain_graph is None else retain_graph
            if self.offload is not None:
                self.offload.watch_backward(loss, stack)
            first.memory.watch_backward(loss, retained, stack)
            if current.scale is not None:
                self.bypasses.watch_backward(loss, current.scale, stack)
            if self.ranks.groups:
                stack.enter_context(self.replicas.reducing())
            relays = self.shards.before_backward() if self.shards else frozenset()
            self.gradients.backward(
                loss,
                current.scale,
                first.casts.for_backward(),
                relays if first.casts.casts or current.scale is not None else None,
                arguments,
                scaled_by,
            )
        self.edits.set_marks()
        if current.scale is not None:
            current.stamps = {weight: stamp(weight.grad) for weight in self.gradients.present()}

    def _check_loss(self, loss: Any) -> None:
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"run.backward() needs the loss as a tensor, not {type(loss).__name__}. Pass it "
                "before any .item(), and take it out of the model's output first."
            )
        if not loss.requires_grad:
            raise RuntimeError(
                "The loss does not require grad. Compute it outside torch.no_grad(), with no "
                ".detach(), from parameters that are not all frozen."
            )
        is_product = self.scaler.is_enabled() and SCALED in getattr(loss.grad_fn, "metadata", ())
        if is_product or carries_scale(loss):
            raise ValueError(
                "This loss comes from scaler.scale(), and run.backward() would scale it a "
                "second time. Pass the loss itself, or call its own backward()."
            )

    def _catch_up(self) -> None:
        """With what the user has done to the models and the optimizers since the last backward."""
        self.replacements.follow()
        replaced = {w for group in self.groups for w in group.weights.follow_replacements()}
        self.refresh()
        modules = (module for model in self._unchecked for module in model.modules())
        if self.shards is None and any(map(fsdp.is_unit, modules)):  # it replaced our weights
            raise RuntimeError(f"fully_shard came after halfstep.prepare. {SHARD_FIRST}")
        self._unchecked = []
        self._share_scale(self.replicas.take_up(replaced))

    def check_origin(self) -> None:
        self.unscaling.check_origin(self.scaler.is_enabled())

    @internals.outside_graphs
    def unscale(self, weights: Sequence[Tensor] | None = None) -> None:
        """All gradients, or those of some weights."""
        self.check_whole()
        self.refresh()
        self.check_origin()
        chosen = self.gradients.present() if weights is None else weights
        self.unscaling.note_overflows(chosen, self.kernels)
        self.unscaling.unscale(weights)

    def scale_again(self) -> None:
        """Undo `unscale` with today's scale, so that a further backward can add to what is here."""
        if self.current.phase is Phase.UNSCALED:
            self.unscaling.carry(scale_of(self.scaler).in_force())

    def discard(self) -> None:
        """Forget the step that is under way, as if its batches had never been seen."""
        with plain_arithmetic():
            self.buffers.settle(torch.tensor(False))
        self.clear()

    def clear(self) -> None:
        self.unscaling.clear()
