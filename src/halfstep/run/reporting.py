"""Collect a `Report` from the parts of a run."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from halfstep._nested import tensors_in
from halfstep.kernels import Kernels
from halfstep.memory.attachment import MemoryAttachment
from halfstep.memory.budget import Footprint
from halfstep.memory.census import OFFLOADED, RECOMPUTED
from halfstep.memory.storages import size_of
from halfstep.memory.survey import Pass
from halfstep.optim._binding import BoundOptimizer
from halfstep.precision import PolicyAttachment
from halfstep.report import Report
from halfstep.report.records import Bytes, Level, RegionBytes, ScaleBin
from halfstep.report.wording import dtype_name
from halfstep.stepping import Stepper
from halfstep.stepping.footprint import FootprintCounter
from halfstep.stepping.sharded import own_parts
from halfstep.weights.masters import Masters
from halfstep.weights.storage import module_names

_BACKENDS = {"cpu": "numba", "gpu": "triton"}


def gather(
    models: Sequence[nn.Module],
    casts: PolicyAttachment,
    masters: Masters,
    stepper: Stepper,
    memory: MemoryAttachment,
) -> Report:
    device, seen = memory.device, memory.survey.highest
    counter = FootprintCounter(models, masters, stepper)
    footprint = counter(device)
    parts, optimizers = own_parts(stepper.shards, stepper.gradients.names, stepper.optimizers)
    weights = [weight for weight in parts if weight.device == device]
    buffers = list({b: None for model in models for b in model.buffers() if b.device == device})
    extras = _total(extra for weight in weights if (extra := masters.extra(weight)) is not None)
    states = [bound.optimizer.state.values() for bound in optimizers]
    moments = _total(t for state in states for t in tensors_in([*state]) if t.device == device)
    trained = [weight for weight in weights if weight.requires_grad and stepper.optimizers]
    ours = Bytes(
        weights=_total([*weights, *buffers]),
        masters=extras,
        moments=moments or footprint.state - extras,
        gradients=seen.gradients if seen is not None and seen.gradients else _total(trained),
        activations=None if seen is None else seen.activations,
    )
    compact = any(bound._exact.compact for bound in optimizers)
    stock = Bytes(
        weights=sum(map(_in_fp32, weights)) + _total(buffers),
        masters=0,
        moments=_unpacked_moments(optimizers, counter, device) if compact else ours.moments,
        gradients=sum(map(_in_fp32, trained)),
        activations=None if seen is None else seen.activations_in_fp32,
    )
    fixed = ours.weights + ours.masters + ours.moments
    timeline = () if seen is None else _timeline(seen, ours, footprint)
    planned = None if seen is None else seen.planned_peak
    history = tuple(ScaleBin(*each) for each in stepper.history.bins())
    return Report(
        policy=casts.policy,
        state="compact" if compact else "exact",
        memory=memory.setting,
        device=str(device),
        arithmetic={
            dtype_name(dtype): "native" if casts.is_native(dtype, device) else "wide"
            for dtype in sorted(casts.dtypes, key=str)
        },
        operations=casts.fast_paths(),
        kernels=tuple(_kernels(bound, stepper._kernels, device) for bound in stepper.optimizers),
        bytes=ours,
        stock_bytes=stock,
        regions=() if seen is None else _regions(models, seen),
        planned_peak=planned and max(planned, fixed + ours.gradients + footprint.update),
        measured_peak=max((fixed + e.gradients + e.activations for e in timeline), default=None),
        peak_is_partial=seen is not None and seen.hidden,
        timeline=timeline,
        steps=history[-1].last if history else 0,
        skipped_steps=sum(each.skipped for each in history),
        loss_scale=stepper.scaler.get_scale(),
        scale_history=history,
    )


def _total(tensors: Iterable[Tensor]) -> int:
    return sum(map(size_of, tensors))


def _in_fp32(weight: Tensor) -> int:
    return max(size_of(weight), 4 * weight.numel() * weight.is_floating_point())


def _unpacked_moments(
    optimizers: Sequence[BoundOptimizer], counter: FootprintCounter, device: torch.device
) -> int:
    return int(
        sum(
            weight.numel() * counter.state_size(bound.optimizer, index)
            for bound in optimizers
            for index, group in enumerate(bound.optimizer.param_groups)
            for weight in group["params"]
            if weight.requires_grad and weight.device == device
        )
    )


def _timeline(seen: Pass, ours: Bytes, footprint: Footprint) -> tuple[Level, ...]:
    return (
        *(Level("forward", *level) for level in seen.forward),
        *(Level("backward", *level) for level in seen.backward),
        Level("update", footprint.update, ours.gradients),
    )


def _regions(models: Sequence[nn.Module], seen: Pass) -> tuple[RegionBytes, ...]:
    names: dict[int | None, str] = {
        id(module): name for module, name in module_names(models).items()
    }
    rows = []
    for key, sizes in sorted(seen.regions.items(), key=lambda item: item[0] is None):
        kept = {
            why: size for why, size in sizes.most_common() if why not in (RECOMPUTED, OFFLOADED)
        }
        name = None if key is None else names.get(key, "(of another model)")
        rows.append(
            RegionBytes(name, sum(kept.values()), sizes[RECOMPUTED], sizes[OFFLOADED], kept)
        )
    return tuple(rows)


def _kernels(bound: BoundOptimizer, kernels: Kernels, device: torch.device) -> tuple[str, str]:
    name = getattr(kernels.backend(device), "__name__", "").rpartition(".")[2]
    backend = _BACKENDS.get(name, name) if bound.is_fused() else "its own code"
    return type(bound.optimizer).__name__, backend
