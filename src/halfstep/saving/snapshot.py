"""Collect a run's state, and put one back, all or nothing. docs/saving.md gives the format."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import devices, errors
from halfstep.changes import Changes
from halfstep.containers import map_nested
from halfstep.devices import generators
from halfstep.internals import fsdp
from halfstep.interrupts import uninterrupted
from halfstep.kernels.formats import COMPACT_EXTRA
from halfstep.memory import heap
from halfstep.saving import averages, bases
from halfstep.saving.optimizers import Incoming
from halfstep.scaling.scaler import scale_of
from halfstep.stepping import Engine
from halfstep.stepping.state import Phase
from halfstep.stepping.unscaling import Unfinished
from halfstep.tensors import HALF
from halfstep.weights import masters, quantised, slices
from halfstep.weights.attachment import parameter_names
from halfstep.weights.slices import Streamed
from halfstep.weights.state import ParameterState

FORMAT, VERSION = "halfstep.run", 1
WITHOUT_BASE = 2  # the version of a file that has "frozen", which older releases must refuse
WITH_AVERAGES = 3  # the same for "averages", which they would lose
# `restore` copies these.
LARGE = ("models", "remainders", "outside", "optimizers", "unfinished_step", "averages")


def model_state(
    engine: Engine, model: nn.Module, read: Callable[[ParameterState], Tensor | Streamed]
) -> dict[str, Any]:
    """The model's `state_dict`, with what `read` makes of each parameter's record. Ties stay."""
    state = model.state_dict(keep_vars=True)
    state.update(quantised.scales_of_shards(model, state))
    codes = {w for group in engine.groups for w in group.quantised if not fsdp.is_dtensor(w)}
    made = {
        value: read(engine.states[value])
        if isinstance(value, nn.Parameter) and value not in codes
        else value.detach()
        for value in dict.fromkeys(v for v in state.values() if isinstance(v, Tensor))
    }
    state.update({key: made[v] for key, v in state.items() if isinstance(v, Tensor)})
    return state


def _as_saved(state: ParameterState) -> Tensor | Streamed:
    """A weight with no master, or a compact one, stays as it is."""
    return state.weight.detach() if state.compact else with_master(state)


def with_master(state: ParameterState) -> Tensor | Streamed:
    weight, extra = state.weight.detach(), state.extra()
    return weight if extra is None else masters.streamed(weight, extra, torch.float32)


def on_host(state: Any) -> Any:
    """A deep copy on the CPU, in which ties stay."""
    memo: dict[int, Any] = {}

    def note(value: Tensor | Streamed) -> Any:
        if id(value) not in memo:
            made = value.whole() if isinstance(value, Streamed) else slices.on_host(value)
            memo[id(value)] = made
        return value

    map_nested(note, state, (Tensor, Streamed))
    return copy.deepcopy(state, memo)


def random_owner(engine: Engine) -> tuple[list[torch.device], int]:
    """The devices of the run's models, and this process's rank."""
    used = sorted({weight.device for weight in parameter_names(engine.models)}, key=str)
    return used, dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def collect(engine: Engine, *, frozen: bool = True) -> dict[str, Any]:
    """The result shares memory with the run."""
    engine.current.settle()
    engine.check_whole()
    bases.warn_if_merged(engine.models, "saved", "Another model would add it a second time")
    heap.trim()  # the check reads whole weights
    engine.edits.check(everything=True)
    states, step = engine.states, engine.current
    names, outside = _names(engine)
    narrow = (w for group in engine.groups for w, dtype in group.dtypes.items() if dtype in HALF)
    # As by `weight.data = other`. With no master, the run that loads them would round them.
    replaced = {w for w in narrow if w.dtype is torch.float32 and not w.requires_grad}
    grads, scale, unscaled, some, is_scaling, zeros = engine.unscaling.unfinished(_in_force(engine))
    if any(step.stepped.values()) and (is_scaling or len(engine.optimizers) > 1):
        errors.warn(
            "The run is saved between scaler.step() and scaler.update(), so the saved loss scale "
            "has not learned from this step, and the gradients that it has used are left out. "
            "Save after update()."
        )
    state: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "models": [model_state(engine, m, _as_saved) for m in engine.models],
        "remainders": [_remainders(engine, model) for model in engine.models],
        "masters": [n for w, n in names.items() if states[w].extra() is not None],
        "widened": [n for w, n in names.items() if states[w].stays_wide or w in replaced],
        "outside": {names[weight]: with_master(states[weight]) for weight in outside},
        "optimizers": [
            {**describe(bound.optimizer, names), "state": bound.state_dict()}
            for bound in engine.optimizers
        ],
        "schedulers": [
            {"class": type(scheduler).__name__, "state": scheduler_state(scheduler)}
            for scheduler in engine.schedulers
        ],
        "scaler": {
            "enabled": engine.scaler.is_enabled(),
            "state": scale_of(engine.scaler).state_dict(),
        },
        "unfinished_step": {
            "gradients": {
                name: _gradient(engine, grads[w]) for w, name in names.items() if w in grads
            },
            "overflows": {names[w]: v for w, v in step.overflows.items() if w in names},
            "scale": scale,
            "unscaled": unscaled,
            "were_unscaled": [name for weight, name in names.items() if weight in some],
            "zeros": {name: zeros[weight] for weight, name in names.items() if weight in zeros},
            "statistics": engine.buffers.state_dict(),
        },
        "random": generators.saved_state(*random_owner(engine)),
    }
    if not frozen:
        pairs = zip(engine.models, state["models"], strict=True)
        left_out = [bases.leave_out(model, states, weights) for model, weights in pairs]
        state.update(version=WITHOUT_BASE, frozen=left_out)
    if engine.averages:
        state.update(version=WITH_AVERAGES, averages=averages.collect(engine))
    return plain_numbers(state)


def _gradient(engine: Engine, grad: Tensor) -> Tensor | Streamed:
    """A compact sum is put together in fp32, on the host."""
    low = engine.gradients.remainders.of(grad)
    return grad.detach() if low is None else masters.streamed(grad.detach(), low, torch.float32)


def restore(engine: Engine, state: Any) -> None:
    """Nothing of the run refers to `state` afterwards, so its tensors may lie in a mapped file."""
    _check_version(state)
    engine.current.settle(quietly=True)
    bases.warn_if_merged(engine.models, "loaded", "Unmerging would subtract it from other weights")
    heap.trim()  # what the last step has freed may fill the budget
    holders = [*(bound.optimizer for bound in engine.optimizers), *engine.schedulers]
    with _refusing_gaps():
        _check_fit(engine, state)
        pairs = zip(engine.optimizers, state["optimizers"], strict=True)
        loading = [Incoming(bound, engine.states, saved["state"]) for bound, saved in pairs]
        incoming = [each.first for each in loading]
        incoming += [slices.deep_copy(saved["state"]) for saved in state["schedulers"]]
        step = state["unfinished_step"]
        step = slices.deep_copy(step, shared=step["gradients"].values())
        averaged = state["averages"] if state["version"] == WITH_AVERAGES else []
    with uninterrupted():
        with Changes().all_or_nothing() as changes:
            with _refusing_gaps():
                averages.make_room(engine, averaged, changes)
            _load_all_or_none(engine, holders, incoming, state["scaler"])
        with engine.current.replacing():
            engine.clear()
            _load_tensors(engine, state, step)
            for each in loading:
                each.finish()
            averages.load(engine, averaged)
            generators.load_state(state["random"], *random_owner(engine))


@contextmanager
def _refusing_gaps() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The saved run is incomplete ({error!r}). Load all that state_dict() returned."
        ) from error


def _load_all_or_none(engine: Engine, holders: list[Any], parts: list[Any], scaler: Any) -> None:
    """Others' code may still refuse. Loading replaces objects, so going back needs no copies."""
    earlier = [bound.state_dict() for bound in engine.optimizers]
    earlier += [copy.copy(scheduler.state_dict()) for scheduler in engine.schedulers]
    scale = scale_of(engine.scaler)
    earlier_scale = scale.state_dict()
    try:
        for holder, part in zip(holders, parts, strict=True):
            holder.load_state_dict(part)
        _load_scaler(engine, scaler)
        engine.current.fail(Phase.TORN, "load")  # until the weights follow
    except BaseException:
        for holder, part in zip(holders, earlier, strict=True):
            holder.load_state_dict(part)
        scale.set(**earlier_scale)
        raise


def _in_force(engine: Engine) -> Tensor | None:
    return scale_of(engine.scaler).in_force()


def _load_scaler(engine: Engine, saved: Mapping[str, Any]) -> None:
    if saved["enabled"] == engine.scaler.is_enabled():
        scale_of(engine.scaler).set(**saved["state"])


def _load_tensors(engine: Engine, state: Mapping[str, Any], step: Any) -> None:
    states = engine.states
    by_name = {name: weight for weight, name in _names(engine)[0].items()}
    engine.adopt_new_weights()
    for name in state.get("widened", ()):
        states[by_name[name]].widen()
    for name in state["masters"] if engine.optimizers else ():
        states[by_name[name]].ensure_master()  # it may have been unfrozen since `prepare`
    states.forget_loads()  # or the masters that are replaced would be copied first
    for model, weights, _, left_out in _by_model(engine, state):
        bases.drop_masters(model, states, left_out)
        _load_model(model, weights, is_whole=not left_out)
    for model, weights, remainders, _ in _by_model(engine, state):
        ours = model.state_dict(keep_vars=True)
        for key, remainder in remainders.items():
            if engine.optimizers or ours[key].dtype not in HALF:
                states[ours[key]].join(weights[key], remainder)
    for name, value in state["outside"].items():
        states[by_name[name]].write(value)
    grads = {by_name[name]: grad for name, grad in step["gradients"].items()}
    some = {by_name[name] for name in step.get("were_unscaled", ()) if name in by_name}
    zeros = {by_name[name]: dtype for name, dtype in step.get("zeros", {}).items()}
    is_scaling = state["scaler"]["enabled"]
    saved = Unfinished(grads, step["scale"], step["unscaled"], some, is_scaling, zeros)
    engine.unscaling.resume(saved, _in_force(engine))
    engine.current.overflows = {
        by_name[name]: value.to(devices.home_of_fp64(by_name[name].device))
        for name, value in step["overflows"].items()
    }
    engine.buffers.load_state_dict(step["statistics"])


def _load_model(model: nn.Module, saved: Any, *, is_whole: bool) -> None:
    ours, weights = model.state_dict(keep_vars=True), copy.copy(saved)
    for key in (same := quantised.unloadable(ours)):  # `_check_fit` saw to it
        weights.pop(key, None)
    # A module's own code may keep what it is given, as `set_extra_state` does.
    copied = {*model.parameters(), *(b for b in model.buffers() if b.numel() > slices.SLICE)}
    large = [v for k, v in weights.items() if isinstance(ours[k], Tensor) and ours[k] in copied]
    weights = slices.deep_copy(weights, shared=large)
    with slices.Copying():
        model.load_state_dict(weights, strict=is_whole and not same)


def _remainders(engine: Engine, model: nn.Module) -> dict[str, Tensor]:
    """The bytes that complete a model's 16-bit weights to their compact masters."""
    return {
        key: extra
        for key, weight in model.state_dict(keep_vars=True).items()
        if isinstance(weight, nn.Parameter) and engine.states[weight].compact
        if (extra := engine.states[weight].extra()) is not None
    }


def _by_model(engine: Engine, state: Mapping[str, Any]) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Each model with its saved weights, their remainders, and the records of those left out."""
    others = (state.get(key, [{}] * len(engine.models)) for key in ("remainders", "frozen"))
    return zip(engine.models, state["models"], *others, strict=True)


def _names(engine: Engine) -> tuple[dict[Tensor, str], list[Tensor]]:
    """A name for every parameter, and those that are in an optimizer but in no model."""
    engine.refresh()
    names = parameter_names(engine.models)
    stepped = (weight for bound in engine.optimizers for weight in bound.weights)
    outside = [weight for weight in dict.fromkeys(stepped) if weight not in names]
    names.update({weight: f"outside[{index}]" for index, weight in enumerate(outside)})
    return names, outside


def _check_fit(engine: Engine, state: Mapping[str, Any]) -> None:
    names, outside = _names(engine)
    ours: dict[str, Sequence[Any]] = {
        "models": engine.models,
        "optimizers": engine.optimizers,
        "schedulers": engine.schedulers,
    }
    for kind, parts in ours.items():
        if len(state[kind]) != len(parts):
            raise ValueError(
                f"The saved run has {len(state[kind])} {kind}, and this one has {len(parts)}. "
                f"Call halfstep.prepare as the saved run did. {_weights_alone(state)}"
            )
    for model, saved, remainders, left_out in _by_model(engine, state):
        _check_tensors(model.state_dict(keep_vars=True), saved, left_out)
        for key, remainder in remainders.items():
            form = remainder.shape, remainder.dtype
            if form != (saved[key].shape, COMPACT_EXTRA) or saved[key].dtype not in HALF:
                raise TypeError(f"the remainder of {key!r} does not fit its weight")
    for bound, saved in zip(engine.optimizers, state["optimizers"], strict=True):
        described = describe(bound.optimizer, names)
        _check_class("optimizer", described["class"], saved["class"])
        if described["groups"] != saved["groups"]:
            raise ValueError(
                "The saved optimizer has other parameters, or another order of them: groups "
                f"of {list(map(len, saved['groups']))} against "
                f"{list(map(len, described['groups']))} here. Build the same groups, those "
                "added later too, before loading."
            )
    _check_tensors({names[weight]: weight for weight in outside}, state["outside"], {})
    for scheduler, saved in zip(engine.schedulers, state["schedulers"], strict=True):
        _check_class("scheduler", type(scheduler).__name__, saved["class"])
    step = state["unfinished_step"]
    missing = {"gradients", "overflows", "scale", "unscaled", "statistics"} - step.keys()
    unknown = {*state["masters"], *state.get("widened", ()), *step["gradients"]}
    unknown = unknown.union(step.get("zeros", {}).keys()).difference(names.values())
    missing |= {"enabled", "state"} - state["scaler"].keys()
    if missing or not generators.is_complete(state["random"]):
        raise KeyError(*missing or ["random"])
    if unknown:
        raise _another_model(f"it has a parameter {errors.listing(sorted(unknown))} of its own")
    for model, _, _, left_out in _by_model(engine, state):  # last, since it reads them all
        bases.check(model, engine.states, left_out)


def describe(optimizer: Any, names: Mapping[Tensor, str]) -> dict[str, Any]:
    groups = [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]
    return {"class": type(optimizer).__name__, "groups": groups}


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
    if state.get("version") not in (VERSION, WITHOUT_BASE, WITH_AVERAGES):
        raise ValueError(
            f"The run was saved by a newer halfstep, in format version {state.get('version')!r}; "
            f"this one reads up to {WITH_AVERAGES}. Upgrade halfstep."
        )


def _weights_alone(state: Mapping[str, Any]) -> str:
    if any(state.get("remainders", ())):
        return (
            "For the weights alone, load it that way and call `run.export()`: the run is compact, "
            "so the file's 'models' are rounded to 16 bits."
        )
    strict = ", strict=False" if any(state.get("frozen", ())) else ""
    call = f"model.load_state_dict(torch.load(path)['models'][0]{strict})"
    return f"For the weights alone, use `{call}`."


def _check_class(kind: str, ours: str, saved: str) -> None:
    if ours != saved:
        raise ValueError(
            f"The saved run's {kind} is {saved!r}, but this one's is {ours!r}. Use the same kind."
        )


def _check_tensors(ours: Mapping[str, Any], saved: Mapping[str, Any], left_out: Any) -> None:
    if missing := [key for key in ours if key not in saved and key not in left_out]:
        raise _another_model(f"it lacks {errors.listing(missing, 3)}")
    if surplus := [key for key in (*saved, *left_out) if key not in ours]:
        raise _another_model(f"this one has no {errors.listing(surplus, 3)}")
    for key, value in ours.items():
        if key in saved and isinstance(value, Tensor) and value.shape != saved[key].shape:
            shapes = f"{list(saved[key].shape)} there and {list(value.shape)} here"
            raise _another_model(f"the shape of {key!r} is {shapes}")
    quantised.check_loadable(ours, saved)


def _another_model(difference: str) -> ValueError:
    return ValueError(
        f"The saved run is of another model: {difference}. Build the model as it was when saved."
    )
