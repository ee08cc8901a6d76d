"""The figures of a `Report`, read from a run's engine."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from halfstep.kernels import Kernels
from halfstep.memory.footprint import Footprint
from halfstep.memory.meter import Pass
from halfstep.memory.storages import OFFLOADED, RECOMPUTED
from halfstep.optim.binding import BoundOptimizer
from halfstep.report.offloads import offloaded
from halfstep.report.records import Bytes, Level, RegionBytes, Report, ScaleBin, in_memory
from halfstep.stepping import Engine
from halfstep.tensors import dtype_name
from halfstep.weights.attachment import module_names

_BACKENDS = {"cpu": "numba", "gpu": "triton"}


def report_of(engine: Engine) -> Report:
    """Activations and peaks are those of the measured backward pass that used the most memory."""
    engine.refresh()
    casts, memory, models = engine.groups[0].casts, engine.groups[0].memory, engine.models
    device, seen, trains = memory.device, memory.survey.highest, bool(engine.optimizers)
    footprint = engine.footprint(device)
    ours = Bytes(
        weights=footprint.parameters + footprint.buffers,
        masters=footprint.masters,
        moments=footprint.moments or footprint.to_come,
        gradients=seen.gradients if seen and seen.gradients else footprint.gradients * trains,
        activations=None if seen is None else seen.activations,
        averages=footprint.averages,
    )
    compact = any(bound.compact for bound in engine.optimizers)
    parameters, moments, gradients = footprint.in_fp32
    stock = Bytes(
        weights=parameters + footprint.buffers,
        masters=0,
        moments=moments if compact else ours.moments,
        gradients=gradients * trains,
        activations=None if seen is None else seen.activations_in_fp32,
        averages=len(engine.averages) * (parameters + footprint.buffers),  # a deepcopy each
    )
    offload = engine.offload
    away = None if offload is None else offloaded(offload.target, offload.placement)
    held = in_memory(ours, away)
    fixed = held.weights + held.masters + held.moments + held.averages
    timeline = () if seen is None else _timeline(seen, held, footprint)
    if away is not None and away.gradients:  # the survey has counted those that left, too
        timeline = tuple(
            replace(at, gradients=min(at.gradients, held.gradients)) for at in timeline
        )
    planned = None if seen is None else seen.planned_peak
    history = tuple(ScaleBin(*each) for each in engine.history.bins())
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
        kernels=tuple(_kernels(bound, engine.kernels, device) for bound in engine.optimizers),
        bytes=ours,
        stock_bytes=stock,
        regions=() if seen is None else _regions(models, seen),
        planned_peak=planned and max(planned, fixed + held.gradients + footprint.update),
        measured_peak=max((fixed + e.gradients + e.activations for e in timeline), default=None),
        peak_is_partial=seen is not None and seen.hidden,
        timeline=timeline,
        steps=history[-1].last if history else 0,
        skipped_steps=sum(each.skipped for each in history),
        loss_scale=engine.scaler.get_scale(),
        scale_history=history,
        offloaded=away,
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
