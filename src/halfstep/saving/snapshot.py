"""Collect a run's state, and put one back, all or nothing. docs/saving.md gives the format."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfstep import errors
from halfstep._nested import map_nested
from halfstep.kernels.formats import COMPACT_EXTRA, HALF_DTYPES
from halfstep.stepping import Stepper
from halfstep.weights.storage import WeightStorage, parameter_names

FORMAT, VERSION = "halfstep.run", 1


class Snapshots:
    def __init__(
        self, models: Sequence[nn.Module], storage: WeightStorage, stepper: Stepper
    ) -> None:
        self._models, self._storage, self._stepper = models, storage, stepper

    def collect(self) -> dict[str, Any]:
        """The result shares memory with the run."""
        stepper, gradients = self._stepper, self._stepper.gradients
        names, outside = self._names()
        state = {
            "format": FORMAT,
            "version": VERSION,
            "models": [self._storage.full_state(m, widen_frozen=False) for m in self._models],
            "remainders": [self._remainders(model) for model in self._models],
            "masters": [n for w, n in names.items() if self._storage.masters.extra(w) is not None],
            "outside": {names[weight]: self._storage.masters.read(weight) for weight in outside},
            "optimizers": [
                {**describe(bound.optimizer, names), "state": bound.state_dict()}
                for bound in stepper.optimizers
            ],
            "schedulers": [
                {"class": type(scheduler).__name__, "state": scheduler_state(scheduler)}
                for scheduler in stepper.schedulers
            ],
            "scaler": {"enabled": stepper.scaler.is_enabled(), "state": stepper.scaler._state()},
            "unfinished_step": {
                "gradients": {n: w.grad.detach() for w, n in names.items() if w.grad is not None},
                "overflows": {names[w]: v for w, v in stepper.overflows.items() if w in names},
                "scale": gradients.scale,
                "unscaled": gradients.unscaled,
                "statistics": stepper.statistics.state_dict(),
            },
            "random": random_state(),
        }
        return plain_numbers(state)

    def restore(self, state: Any) -> None:
        _check_version(state)
        stepper = self._stepper
        holders = [*(bound.optimizer for bound in stepper.optimizers), *stepper.schedulers]
        try:
            self._check_fit(state)
            incoming = [part["state"] for part in (*state["optimizers"], *state["schedulers"])]
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"The saved run is incomplete ({error!r}). Load all that state_dict() returned."
            ) from error
        # Others' code may still refuse. Loading replaces objects, so going back needs no copies.
        earlier = [bound.state_dict() for bound in stepper.optimizers]
        earlier += [copy.copy(scheduler.state_dict()) for scheduler in stepper.schedulers]
        try:
            for holder, part in zip(holders, incoming, strict=True):
                holder.load_state_dict(copy.deepcopy(part))
            self._load_scaler(state["scaler"])
        except BaseException:
            for holder, part in zip(holders, earlier, strict=True):
                holder.load_state_dict(part)
            raise
        self._load_tensors(state)
        set_random_state(state["random"])

    def _load_scaler(self, saved: Mapping[str, Any]) -> None:
        if saved["enabled"] == self._stepper.scaler.is_enabled():
            self._stepper.scaler._set_state(**saved["state"])

    def _load_tensors(self, state: Mapping[str, Any]) -> None:
        stepper, masters = self._stepper, self._storage.masters
        by_name = {name: weight for weight, name in self._names()[0].items()}
        for name in state["masters"] if stepper.optimizers else ():
            masters.ensure(by_name[name])  # it may have been unfrozen since `prepare`
        for model, weights in zip(self._models, state["models"], strict=True):
            model.load_state_dict(weights)
        for model, weights, remainders in self._with_remainders(state):
            ours = model.state_dict(keep_vars=True)
            for key, remainder in remainders.items():
                if stepper.optimizers or ours[key].dtype not in HALF_DTYPES:
                    masters.join(ours[key], weights[key], remainder)
        for name, value in state["outside"].items():
            masters.write(by_name[name], value)
        step = state["unfinished_step"]
        grads = {by_name[name]: grad for name, grad in step["gradients"].items()}
        stepper.gradients.restore(grads, step["scale"], step["unscaled"])
        stepper.overflows = {
            by_name[name]: value.to(by_name[name].device)
            for name, value in step["overflows"].items()
        }
        stepper.statistics.load_state_dict(step["statistics"])

    def _remainders(self, model: nn.Module) -> dict[str, Tensor]:
        """The bytes that complete a model's 16-bit weights to their compact masters."""
        masters = self._storage.masters
        return {
            key: extra
            for key, weight in model.state_dict(keep_vars=True).items()
            if isinstance(weight, Tensor) and weight in masters.compact
            if (extra := masters.extra(weight)) is not None
        }

    def _with_remainders(self, state: Mapping[str, Any]) -> Iterator[tuple[nn.Module, Any, Any]]:
        remainders = state.get("remainders", [{}] * len(self._models))
        return zip(self._models, state["models"], remainders, strict=True)

    def _names(self) -> tuple[dict[Tensor, str], list[Tensor]]:
        """A name for every parameter, and those that are in an optimizer but in no model."""
        self._stepper.refresh()
        names = parameter_names(self._models)
        stepped = (weight for bound in self._stepper.optimizers for weight in bound.weights)
        outside = [weight for weight in dict.fromkeys(stepped) if weight not in names]
        names.update({weight: f"outside[{index}]" for index, weight in enumerate(outside)})
        return names, outside

    def _check_fit(self, state: Mapping[str, Any]) -> None:
        stepper = self._stepper
        names, outside = self._names()
        ours = {
            "models": self._models,
            "optimizers": stepper.optimizers,
            "schedulers": stepper.schedulers,
        }
        for kind, parts in ours.items():
            if len(state[kind]) != len(parts):
                raise ValueError(
                    f"The saved run has {len(state[kind])} {kind}, and this one has {len(parts)}. "
                    f"Call halfstep.prepare as the saved run did. {_weights_alone(state)}"
                )
        for model, saved, remainders in self._with_remainders(state):
            _check_tensors(model.state_dict(keep_vars=True), saved)
            for key, remainder in remainders.items():
                form = remainder.shape, remainder.dtype
                if form != (saved[key].shape, COMPACT_EXTRA) or saved[key].dtype not in HALF_DTYPES:
                    raise TypeError(f"the remainder of {key!r} does not fit its weight")
        for bound, saved in zip(stepper.optimizers, state["optimizers"], strict=True):
            described = describe(bound.optimizer, names)
            _check_class("optimizer", described["class"], saved["class"])
            if described["groups"] != saved["groups"]:
                raise ValueError(
                    "The saved optimizer has other parameters, or another order of them: groups "
                    f"of {list(map(len, saved['groups']))} against "
                    f"{list(map(len, described['groups']))} here. Build the same groups, those "
                    "added later too, before loading."
                )
        _check_tensors({names[weight]: weight for weight in outside}, state["outside"])
        for scheduler, saved in zip(stepper.schedulers, state["schedulers"], strict=True):
            _check_class("scheduler", type(scheduler).__name__, saved["class"])
        step = state["unfinished_step"]
        missing = {"gradients", "overflows", "scale", "unscaled", "statistics"} - step.keys()
        unknown = {*state["masters"], *step["gradients"]} - set(names.values())
        missing |= {"enabled", "state"} - state["scaler"].keys()
        if missing or state["random"].keys() != {"cpu", "cuda"}:
            raise KeyError(*missing or ["random"])
        if unknown:
            raise _another_model(f"it has a parameter {errors.listing(sorted(unknown))} of its own")


def describe(optimizer: Any, names: Mapping[Tensor, str]) -> dict[str, Any]:
    groups = [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]
    return {"class": type(optimizer).__name__, "groups": groups}


def random_state() -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {"cpu": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    for device, generator in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(generator.cpu(), device)


def plain_numbers(value: Any) -> Any:
    """NumPy scalars, as schedules often leave in `lr`, become Python's, which load safely."""
    return map_nested(lambda number: number.item(), value, np.generic)


def scheduler_state(scheduler: Any) -> Any:
    if not hasattr(scheduler, "state_dict") or not hasattr(scheduler, "load_state_dict"):
        raise TypeError(
            f"The scheduler {type(scheduler).__name__} cannot be saved. Give it state_dict() and "
            "load_state_dict() methods."
        )
    return scheduler.state_dict()


def _check_version(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError(
            "This is not a saved halfstep run. Load what run.save() or run.state_dict() made; "
            "plain weights go to model.load_state_dict()."
        )
    if state.get("version") != VERSION:
        raise ValueError(
            f"The run was saved by a newer halfstep, in format version {state.get('version')!r}; "
            f"this one reads up to {VERSION}. Upgrade halfstep."
        )


def _weights_alone(state: Mapping[str, Any]) -> str:
    if any(state.get("remainders", ())):
        return (
            "For the weights alone, load it that way and call `run.export()`: the run is compact, "
            "so the file's 'models' are rounded to 16 bits."
        )
    return "For the weights alone, use `model.load_state_dict(torch.load(path)['models'][0])`."


def _check_class(kind: str, ours: str, saved: str) -> None:
    if ours != saved:
        raise ValueError(
            f"The saved run's {kind} is {saved!r}, but this one's is {ours!r}. Use the same kind."
        )


def _check_tensors(ours: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    if missing := [key for key in ours if key not in saved]:
        raise _another_model(f"it lacks {errors.listing(missing, 3)}")
    if surplus := [key for key in saved if key not in ours]:
        raise _another_model(f"this one has no {errors.listing(surplus, 3)}")
    for key, value in ours.items():
        if isinstance(value, Tensor) and value.shape != saved[key].shape:
            shapes = f"{list(saved[key].shape)} there and {list(value.shape)} here"
            raise _another_model(f"the shape of {key!r} is {shapes}")


def _another_model(difference: str) -> ValueError:
    return ValueError(
        f"The saved run is of another model: {difference}. Build the model as it was when saved."
    )
