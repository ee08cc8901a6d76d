"""The copy of a run's models that holds a moving average. `averages.py` moves it.

A trained weight has a *twin* of its own there, in fp32. The average of a frozen weight is that
weight, so its twin shares its memory until it is unfrozen. Beside shared 16-bit weights fp32 ones
could not compute, so only such a copy gets the run's cast policy.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.containers import tensors_in
from halfstep.kernels.bounds import check_storages
from halfstep.kernels.layout import is_dense
from halfstep.offload.attachment import Offload
from halfstep.precision import PolicyAttachment
from halfstep.stepping.buffers import may_be_statistic
from halfstep.stepping.models import ModelGroup
from halfstep.stepping.state import plain_arithmetic
from halfstep.tensors import CASTABLE, HALF, at_least_fp32
from halfstep.weights import masters, slices
from halfstep.weights.attachment import copy_as, module_names, parameter_names
from halfstep.weights.state import States
from halfstep.wrappers import Layer, Order, merging_methods, modules_behind


class ModelCopy:
    """Making one changes nothing, and takes memory only for buffers. `attach` gives it weights.

    Attributes:
        models: The copies.
        own: The twins that have memory of their own, by the weight that they follow.
        loaded: The frozen weights among those whose twins a load has separated since the last step.
    """

    def __init__(
        self, groups: Sequence[ModelGroup], states: States, offload: Offload | None
    ) -> None:
        self._sources = [model for group in groups for model in group.models]
        self._states, self._offload = states, offload
        self._policy = groups[0].casts.policy
        self._codes = {w for group in groups for w in group.quantised if not w.requires_grad}
        self._names = parameter_names(self._sources)
        self._twins = {weight: self._twin(weight) for weight in self._names}
        self._originals = {twin: weight for weight, twin in self._twins.items()}
        self.own: dict[Tensor, Tensor] = {}
        self.loaded: set[Tensor] = set()
        self._wrappers, self._casts, self._is_mixed = Changes(), Changes(), False
        self._check_trained()
        self.models, self._modules = _copied(self._sources, self._twins)
        self._places = {(m, name) for m in self._modules for name in internals.own_parameters(m)}

    def _twin(self, weight: Tensor) -> Tensor:
        if weight in self._codes or not internals.has_own_memory(weight.data):
            return weight
        twin = nn.Parameter(weight.data, requires_grad=False)
        copy_as(twin, weight)
        return twin

    def attach(self) -> None:
        self.separate(w for w in self._twins if self._states[w].extra() is not None or _learns(w))
        self.catch_up()  # making room may have moved frozen weights
        self._choose_arithmetic()
        if self._offload is not None:
            self._offload.serve(self._modules, self._wrappers)
        shared = {twin for weight, twin in self._twins.items() if weight not in self.own}
        for source, module in self._modules.items():
            if not shared.isdisjoint(internals.own_parameters(module).values()):
                self._wrappers.wrap(module, _SeparateOnLoad(self), internals.LOAD_METHOD)
                self._wrappers.wrap(source, _ShareAfterLoad(self), internals.LOAD_METHOD)
            if shared and merging_methods(module):
                self._wrappers.wrap(module, _NoMerge(), "merge")
                for name in merging_methods(source):
                    self._wrappers.wrap(source, _SeparateFirst(self), name)
            is_free = self._offload is None and isinstance(module, nn.RNNBase)
            if is_free and shared.isdisjoint(module.parameters()):
                module.flatten_parameters()  # type: ignore[operator]

    def discard(self) -> None:
        """For a copy that nobody has seen."""
        self._casts.detach()
        self._wrappers.detach()
        for weight in list(self.own):
            self._share(weight)

    def detach(self) -> None:
        """Leave it plain and fp32, and safe from what becomes of the model."""
        self._wrappers.detach()
        self._casts.detach()
        for weight, twin in self._twins.items():
            if twin is not weight:
                state = self._states[weight]
                value = twin.data if weight in self.own else state.read()
                twin.data = value.to(state.home.device_of(weight))
                copy_as(twin, None)
        self._widen_buffers()

    def separate(self, weights: Iterable[Tensor]) -> None:
        """Give their twins memory of their own, which holds the masters. All or none."""
        if not (new := [weight for weight in weights if weight not in self.own]):
            return
        with Changes().all_or_nothing() as changes:
            for weight in new:
                changes.add(undo=partial(self._share, weight))
                twin = self.own[weight] = self._twins[weight]
                dtype = torch.float32 if weight.dtype in CASTABLE else weight.dtype
                twin.data = weight.data.new_empty(0, dtype=dtype)
                copy_as(twin, None)
                self._states[weight].averages += (twin,)
            if self._offload is not None:  # first, so that each is made where it will wait
                self._offload.recount()
            for weight in new:
                twin = self.own[weight]
                twin.data = self._states[weight].blank(weight.data, twin.dtype)
                self.restart(weight)
        self._choose_arithmetic()

    def stop_sharing(self, weights: Iterable[Tensor]) -> None:
        """Before a write to frozen weights of the model, or to their twins."""
        with torch.inference_mode(False), plain_arithmetic():
            self.catch_up()
            self.separate(w for w in weights if self._twins.get(w, w) is not w)

    def before_load(self, twin: Tensor, value: Tensor) -> None:
        """Other values for a shared weight must not reach the model."""
        weight = self._originals.get(twin, twin)
        if weight is not twin and weight not in self.own and not _rounds_to(value, weight):
            self.stop_sharing([weight])
            self.loaded.add(weight)

    def share_again(self, weights: Iterable[Tensor]) -> None:
        """The model has loaded these, perhaps with the values that the copy was given."""
        loaded = (weight for weight in weights if weight in self.loaded and not _learns(weight))
        if same := [weight for weight in loaded if _rounds_to(self.own[weight], weight)]:
            with torch.inference_mode(False), plain_arithmetic():
                for weight in same:
                    self._share(weight)
                self._choose_arithmetic()

    def _share(self, weight: Tensor) -> None:
        state, twin = self._states[weight], self._twins[weight]
        self.own.pop(weight, None)
        self.loaded.discard(weight)
        state.averages = tuple(each for each in state.averages if each is not twin)
        twin.data = weight.data
        copy_as(twin, weight)

    def restart(self, weight: Tensor) -> None:
        """Make its average equal to its master."""
        state = self._states[weight]
        masters.write(self.own[weight].detach(), None, weight.detach(), state.extra())
        state.home.put_away()

    def _choose_arithmetic(self) -> None:
        is_mixed = any(w.dtype in HALF for w in self._twins if w not in self.own)
        if is_mixed and not self._is_mixed:
            PolicyAttachment(self.models, self._policy, defers=False).attach(self._casts)
        elif not is_mixed:
            self._casts.detach()
            self._widen_buffers()
        self._is_mixed = is_mixed

    def _widen_buffers(self) -> None:
        for module in () if self._codes else self._modules.values():  # they may be scales
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if buffer.dtype in HALF:
                    setattr(module, name, buffer.float())

    def check(self) -> None:
        """Refuse what the user has done to the model or the copy, if it cannot be followed."""
        now = {weight for model in self._sources for weight in model.parameters()}
        changed = [name for weight, name in self._names.items() if weight not in now]
        changed += [self._names[w] for w, twin in self.own.items() if w.shape != twin.shape]
        if added := [
            weight for weight in now if weight.requires_grad and weight not in self._names
        ]:
            changed += sorted(map(parameter_names(self._sources).__getitem__, added))
        if changed:
            raise RuntimeError(
                f"{errors.listing(dict.fromkeys(changed), 3)} have been added, removed or resized "
                "since run.average(), so the average no longer fits the model. Change the model "
                "before that call. To go on now, call run.detach(), and prepare the model again."
            )
        held = {twin for model in self.models for twin in model.parameters()}
        if lost := [self._names[weight] for weight, twin in self.own.items() if twin not in held]:
            raise RuntimeError(
                f"{errors.listing(lost, 3)} have been replaced in the average, which would stop "
                "following them. Put the old parameters back, and load without assign=True. Make "
                "other changes to a copy.deepcopy() of the average."
            )
        if narrow := [self._names[w] for w, twin in self.own.items() if twin.dtype in HALF]:
            raise RuntimeError(
                f"The average of {errors.listing(narrow, 3)} has been cast to 16 bits, where its "
                "small updates would be lost. Call .float() on it to go on from the rounded "
                "values. To compute in 16 bits, call it under run.autocast()."
            )
        self._check_trained()
        self._warn_of_renamed()
        check_storages([*self.own, *self.own.values()], "a weight or its average")

    def _warn_of_renamed(self) -> None:
        """Pruning and parametrizations keep a parameter, but give it another name and meaning."""
        own = internals.own_parameters
        gone = {(module, name) for module, name in self._places if name not in own(module)}
        self._places -= gone
        if left := [(module, name) for module, name in gone if name in own(self._modules[module])]:
            paths = module_names(self._sources)
            names = sorted(f"{paths.get(module, '')}.{name}".lstrip(".") for module, name in left)
            errors.warn(
                "The model has gained or lost a mask or a parametrization of "
                f"{errors.listing(names, 3)} since run.average(). The average still computes as "
                "the model did then. Make that change first, or make it in the average too."
            )

    def _check_trained(self) -> None:
        if odd := [self._names[w] for w, twin in self._twins.items() if twin is w and _learns(w)]:
            raise TypeError(
                f"{errors.listing(odd, 3)} are sparse, quantised or tensor subclasses, which "
                "run.average() cannot follow. Freeze them, or train plain parameters."
            )

    def catch_up(self) -> None:
        """With weights that have moved, or been unfrozen. It changes no value."""
        has_moved = is_new = False
        for weight, twin in self._twins.items():
            has_moved |= twin.device != weight.device
            if weight not in self.own:
                if twin is not weight and not _is_alias(twin, weight):
                    self._share(weight)
                    is_new = True
            elif twin.device != weight.device or (
                twin.stride() != weight.stride() and is_dense(weight)
            ):
                twin.data = slices.copy(self._states[weight].blank(weight.data, twin.dtype), twin)
        for source, module in self._modules.items() if has_moved else ():
            for name, buffer in source.named_buffers(recurse=False, remove_duplicate=False):
                if isinstance(ours := getattr(module, name, None), Tensor):
                    setattr(module, name, ours.to(buffer.device))
        self.separate(filter(_learns, self._twins))
        if is_new:
            self._choose_arithmetic()

    def buffers(self) -> Iterator[tuple[nn.Module, str, Tensor, Tensor]]:
        """For each that may change: the model's module, its name, the copy's and the model's."""
        for source, module in self._modules.items():
            if not (found := internals.persistent_buffers(source)):
                continue
            held = internals.persistent_buffers(module)
            for name, theirs in found.items():
                ours = held.get(name)
                if not may_be_statistic(theirs):
                    if ours is not theirs:
                        module.register_buffer(name, theirs)
                    continue
                if ours is None or (ours.shape, ours.device) != (theirs.shape, theirs.device):
                    ours = theirs.detach().clone()
                    is_kept = self._is_mixed or self._codes
                    module.register_buffer(name, ours := ours if is_kept else at_least_fp32(ours))
                yield source, name, ours, theirs

    def own_buffers(self) -> list[Tensor]:
        """It changes nothing."""
        theirs = {buffer for model in self._sources for buffer in model.buffers()}
        return list({buffer for model in self.models for buffer in model.buffers()} - theirs)


def _learns(weight: Tensor) -> bool:
    return weight.requires_grad or weight.grad is not None


def _rounds_to(value: Tensor, weight: Tensor) -> bool:
    return all(torch.equal(old, new.to(old)) for old, new in slices.walk(weight, value))


def _is_alias(twin: Tensor, weight: Tensor) -> bool:
    same = internals.storage_id(twin) == internals.storage_id(weight)
    return same and (twin.shape, twin.storage_offset()) == (weight.shape, weight.storage_offset())


def _copied(
    models: list[nn.Module], twins: dict[Tensor, Tensor]
) -> tuple[list[nn.Module], dict[nn.Module, nn.Module]]:
    """The copies in eval mode, and that of each module."""
    memo: dict[int, Any] = {id(weight): twin for weight, twin in twins.items()}
    modules = module_names(models)
    for module in modules:
        for buffer in internals.persistent_buffers(module).values():
            memo[id(buffer)] = buffer.detach().clone() if may_be_statistic(buffer) else buffer
        # Results that a module keeps, as `spectral_norm` does. Torch would refuse to copy them.
        results = (each for each in tensors_in(vars(module)) if not each.is_leaf)
        memo.update({id(each): each.detach().clone() for each in results})
    try:
        copies = copy.deepcopy(models, memo)
    except Exception as error:
        error.add_note(
            "run.average() could not copy the model. Take the attribute that copy.deepcopy() "
            "refuses off it for this call."
        )
        raise
    if parameter_names(copies).keys() != set(twins.values()) or any(
        id(module) not in memo for module in modules
    ):
        raise TypeError(
            "run.average() cannot follow this model, because it copies its parameters in a way of "
            "its own, as TorchScript does. Use the eager module, and have any __deepcopy__ pass "
            "its `memo` on."
        )
    for module, name in modules.items():
        reached = modules_behind(vars(memo[id(module)]).get("forward"))
        if any(each in modules and list(each.parameters()) for each in reached):
            raise TypeError(
                f"The forward of {repr(name) if name else 'the model'} has been replaced by a "
                "function that holds the model itself, so a copy would compute with the trained "
                "weights. Call run.average() before you replace it. To compile, use "
                "model.compile() or torch.compile(model)."
            )
    for each in copies:
        each.eval()
    return copies, {module: memo[id(module)] for module in modules}


class _Sharing(Layer):
    """On a method that writes to weights which the model and the copy may share."""

    def __init__(self, copy: ModelCopy) -> None:
        self.copy = copy


class _SeparateFirst(_Sharing):
    """On an adapter's `merge` and `unmerge` in the model, which write to the shared base."""

    order = Order.PROBE  # before any other layer changes the weights

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.copy.stop_sharing(self.wrapper.module.parameters())
        return self.inner(*args, **kwargs)


class _SeparateOnLoad(_Sharing):
    """On a module of the copy that shares a weight with the model."""

    def __call__(self, given: Any, prefix: str, notes: Any, *args: Any, **kwargs: Any) -> Any:
        replaces = notes.get(internals.ASSIGN_FLAG)
        written = {} if replaces else internals.own_parameters(self.wrapper.module)
        for name, twin in written.items():
            if isinstance(value := given.get(prefix + name), Tensor) and value.shape == twin.shape:
                self.copy.before_load(twin, value)
        return self.inner(given, prefix, notes, *args, **kwargs)


class _ShareAfterLoad(_Sharing):
    """On that module in the model, which a program may load second."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.inner(*args, **kwargs)
        self.copy.share_again(self.wrapper.module.parameters(recurse=False))


class _NoMerge(Layer):
    """On an adapter's `merge`, which would write to the base that the model is training on."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "The average shares its frozen weights with the model, so merging would change both. "
            "Merge a copy.deepcopy() of the average, or call run.detach() first."
        )
