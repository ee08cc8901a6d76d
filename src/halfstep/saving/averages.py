"""Save a run's moving averages, and load them, whether or not the user has asked for them yet."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep import errors
from halfstep.changes import Changes
from halfstep.stepping import Engine
from halfstep.stepping.averages import Average, own_work
from halfstep.weights import slices
from halfstep.weights.attachment import module_names, parameter_names

Saved = Sequence[Mapping[str, Any]]


def collect(engine: Engine) -> list[dict[str, Any]]:
    """The result shares memory with the run. A weight that the copy only shares is left out."""
    names, found = parameter_names(engine.models), []
    for average in engine.averages:
        average.copy.check()
        found.append(
            {
                "steps": [average.steps[position] for position in range(len(engine.optimizers))],
                "weights": {names[w]: twin.detach() for w, twin in average.copy.own.items()},
                "buffers": {key: ours for key, (ours, _) in _buffers(engine, average).items()},
            }
        )
    return found


def _buffers(engine: Engine, average: Average) -> dict[str, tuple[Tensor, Tensor]]:
    """The copy's, and the model's."""
    prefixes = module_names(engine.models)
    with own_work():
        return {
            f"{prefixes[module]}.{name}".lstrip("."): (ours.detach(), theirs.detach())
            for module, name, ours, theirs in average.copy.buffers()
        }


def make_room(engine: Engine, saved: Saved, changes: Changes) -> None:
    """All that can refuse or allocate. It changes no value, and `changes` can undo the rest."""
    for average in engine.averages:
        average.copy.check()
    weights = {name: weight for weight, name in parameter_names(engine.models).items()}
    for each in saved:
        _check_fit(weights, each["weights"])
        if [type(count) for count in each["steps"]] != [int] * len(engine.optimizers):
            raise TypeError(f"{each['steps']!r} are not the steps of an average")
    if any(average.decay is not None for average in engine.averages[len(saved) :]):
        errors.warn(
            f"This run has more moving averages than the {len(saved)} of the saved one, so the "
            "others start again from the loaded weights. If you mean that, call run.average() "
            "after loading."
        )
    while len(engine.averages) < len(saved):
        engine.averages.new(changes)
    for average, each in zip(engine.averages, saved, strict=False):
        buffers = {key: ours for key, (ours, _) in _buffers(engine, average).items()}
        _check_fit(buffers, each["buffers"])
        with own_work():
            average.copy.catch_up()
            average.copy.separate(map(weights.__getitem__, each["weights"]))


def _check_fit(ours: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    if odd := [k for k, value in saved.items() if k not in ours or ours[k].shape != value.shape]:
        raise ValueError(
            f"The saved average is of another model: {errors.listing(odd, 3)} do not fit this "
            "one. Build the model as it was when saved."
        )


def load(engine: Engine, saved: Saved) -> None:
    """After `make_room`, and after the models. What `saved` lacks starts from those."""
    names = parameter_names(engine.models)
    for average in engine.averages[len(saved) :]:
        if average.decay is None:  # of an earlier file
            engine.averages.discard(average)
    for index, average in enumerate(engine.averages):
        each = saved[index] if index < len(saved) else {"steps": (), "weights": {}, "buffers": {}}
        average.steps, average.origin = defaultdict(int, enumerate(each["steps"])), {}
        with own_work():
            average.copy.catch_up()  # loading may have moved a frozen weight to fp32
            for weight, twin in average.copy.own.items():
                if (value := each["weights"].get(names[weight])) is None:
                    average.copy.restart(weight)
                else:
                    slices.copy(twin, value)
                    engine.states[weight].home.put_away()
            for key, (ours, theirs) in _buffers(engine, average).items():
                slices.copy(ours, each["buffers"].get(key, theirs))
