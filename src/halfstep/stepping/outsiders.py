"""Notice what the rest of the program does that a run would otherwise get silently wrong.

Parameters that nothing steps, optimizers that the run was not given and averages kept in 16 bits
all lie outside the objects that `prepare` was handed.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.devices.late import Readings, moved_to
from halfstep.internals.optim import alive
from halfstep.optim.binding import BoundOptimizer
from halfstep.stepping.edits import is_near, sample_of
from halfstep.tensors import HALF
from halfstep.weights import slices
from halfstep.weights.attachment import parameter_names
from halfstep.weights.gradients import Gradients

_SCANS = (16, 128, 1024)  # the steps at which all of Python's objects are searched for clones
_INTERVAL = 16  # steps after which any that were found are looked at again
_LEAST_BEHIND = 16  # values of a sample; fewer could have returned to their old ones by chance

Clones = dict[tuple[int, int], Tensor]  # a sample of each, by its address and version


class Outsiders:
    """The checks of one run. Each warns only once."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._models: list[nn.Module] = []
        self._original: dict[Tensor, int] = {}  # the versions at set-up
        self._tables: list[Iterable[Any]] = []  # live views
        self._ids: list[int] | None = None
        self._members: list[Any] = []
        self._unstepped: dict[Tensor, str] = {}  # those that have yet to get a gradient
        self._judged: set[Tensor] = set()
        self._steps = self._strikes = 0
        self._clones: tuple[Tensor, Tensor, Clones] | None = None
        self._unread = Readings()
        self.knows_all_optimizers = True

    def attach(self, models: Sequence[nn.Module], changes: Changes) -> None:
        changes.add(undo=partial(setattr, self, "_models", self._models))
        self._models = [*self._models, *models]
        self._original |= {w: internals.version(w) for w in parameter_names(models)}
        self._ids = None  # so that the next step looks

    def model_has_changed(self) -> bool:
        """Whether a module or a parameter has come or gone since the last call."""
        if list(map(id, chain.from_iterable(self._tables))) == self._ids:
            return False
        modules = [module for model in self._models for module in model.modules()]
        self._tables = [t.values() for each in modules for t in internals.member_tables(each)]
        self._members = list(chain.from_iterable(self._tables))  # held, so no id is reused
        self._ids = list(map(id, self._members))
        names = parameter_names(self._models).items()
        self._unstepped = {w: name for w, name in names if w.is_leaf and w not in self._judged}
        return True

    def check_parameters(self, optimizers: Sequence[BoundOptimizer]) -> None:
        """Each one that gets a gradient should have an optimizer, unless it never had."""
        if due := [weight for weight in self._unstepped if weight.grad is not None]:
            stepped = {weight for bound in optimizers for weight in bound.weights}
            self._judge([weight for weight in due if weight not in stepped], stepped)
            for weight in due:
                del self._unstepped[weight]
            self._judged.update(due)

    def _judge(self, weights: list[Tensor], stepped: set[Tensor]) -> None:
        if not weights:
            return
        held = {
            id(weight): type(each).__name__
            for each in alive(Optimizer)
            for group in vars(each).get("param_groups", ())
            for weight in group["params"]
        }
        ours, names = self._gradients.watched, self._unstepped
        new = [names[w] for w in weights if w not in ours and id(w) not in held]
        cure = (
            "Add them with optimizer.add_param_group(), or freeze them, or change the model before "
            "building the optimizer and calling halfstep.prepare."
        )
        if new and (stepped & self._original.keys()) - parameter_names(self._models).keys():
            raise RuntimeError(
                f"{errors.listing(new, 3)} have taken the place of parameters that the optimizer "
                f"holds, so they get gradients and nothing steps them. {cure}"
            )
        if new:
            errors.warn(
                f"{errors.listing(new, 3)} joined the model after halfstep.prepare. They get "
                f"gradients, but no optimizer steps them. {cure}"
            )
        foreign = [w for w in weights if w in ours and id(w) in held and not self._is_served(w)]
        if foreign and self.knows_all_optimizers:
            errors.warn(
                f"{errors.listing(map(names.get, foreign), 3)} belong to an optimizer "
                f"({held[id(foreign[0])]}) that this run was not given. It would find no gradients "
                "after run.step(), and before it neither true gradients nor master weights. Pass "
                "all optimizers to halfstep.prepare, as a list."
            )

    def _is_served(self, weight: Tensor) -> bool:
        """Whether that optimizer has just stepped it in fp32, which works without loss scaling."""
        moved = internals.version(weight) != self._original.get(weight)
        return moved and weight.dtype not in HALF and not self._gradients.were_scaled

    def check_averages(self, weights: Sequence[Tensor]) -> None:
        """Look for a 16-bit clone of the largest weight that is written to, yet lags far behind."""
        self._steps += 1
        self._unread.poll()
        if self._steps in _SCANS and self._strikes < 2:
            weight, self._strikes = max(weights, key=Tensor.numel), 0
            if weight.dtype in HALF and internals.has_own_memory(weight):
                self._search(weight, self._note_clones)
        elif self._clones is not None and self._steps % _INTERVAL == 0:
            (weight, previous, earlier), self._clones = self._clones, None
            if earlier:
                self._search(weight, partial(self._compare_clones, previous, earlier))

    def _search(self, weight: Tensor, act: Callable[[Tensor, Tensor, Clones], None]) -> None:
        """Sample it and all tensors like it. `act` follows when the host has the values."""
        alike = [
            each
            for each in alive(Tensor)
            if type(each) in (Tensor, nn.Parameter) and each.dtype is weight.dtype
            if internals.has_own_memory(each) and each.shape == weight.shape
            if each is not weight.grad
            if each.nbytes <= each.untyped_storage().nbytes()  # FSDP, for one, frees a storage
        ]
        marks = [(t.data_ptr(), internals.version(t), type(t) is not Tensor) for t in alike]
        samples = [moved_to(weight.device, _read_sample(each)) for each in (weight, *alike)]
        sizes = [len(sample) for sample in samples]

        def arrived(values: Tensor) -> None:
            own, *others = values.float().split(sizes)
            act(weight, own, _clones_among(own, marks, others))

        self._unread.add(torch.cat(samples), arrived)

    def _note_clones(self, weight: Tensor, now: Tensor, found: Clones) -> None:
        self._clones = weight, now, found

    def _compare_clones(
        self, previous: Tensor, earlier: Clones, weight: Tensor, now: Tensor, found: Clones
    ) -> None:
        if now.shape != previous.shape:
            return
        if any(
            _lags(old, values, previous, now)
            for mark, values in found.items()
            if mark not in earlier or not values.equal(earlier[mark])
            for old in earlier.values()
        ):
            self._strikes += 1  # once could be a copy of the best model so far
            self._clones = (weight, now, found) if self._strikes < 2 else None
        if self._strikes == 2:
            errors.warn(
                f"A 16-bit clone of {self._gradients.watched[weight].name!r} follows it "
                "slowly, as a moving average does. Its small updates are rounded or lost. "
                "Use run.average(decay), which keeps one in fp32 and reads the master weights."
            )


def _lags(old: Tensor, new: Tensor, previous: Tensor, now: Tensor) -> bool:
    """Whether a clone has hardly followed the weight, as that went from `previous` to `now`.

    Values near zero may keep up, so it is enough that most of those that it has left are stuck.
    """
    behind = ((previous - old) * (now - previous) > 0) & (old != 0)  # a zero may be masked
    is_stuck = behind.sum() >= _LEAST_BEHIND and (new == old)[behind].float().mean() > 0.5
    return bool(is_stuck or (new - old).norm() < (now - previous).norm() / 4)


def _read_sample(tensor: Tensor) -> Tensor:
    """It touches most pages of a tensor that is mapped from a file."""
    values = sample_of(tensor).clone()
    slices.hand_back(tensor)
    return values


def _clones_among(
    own: Tensor, marks: Sequence[tuple[int, int, bool]], samples: Sequence[Tensor]
) -> Clones:
    """Those that are close to the weight and no copy. `marks`: address, version, is a weight."""
    pairs = list(zip(marks, samples, strict=True))
    weights = {address: values for (address, _, is_weight), values in pairs if is_weight}
    found = {}
    for (address, version, _), values in pairs:
        is_copy = address in weights or (not version and any(map(values.equal, weights.values())))
        if is_near(values, own) and not is_copy:
            found[address, version] = values
    return found
