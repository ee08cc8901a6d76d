"""The plan of an offloaded run: the placement that `prepare` would choose for a rehearsed pass.

Fake tensors cannot be moved to files, and need not be: a placement follows from sizes alone.
"""

import os
from dataclasses import replace

import torch

from halfstep.offload import inventory
from halfstep.offload.attachment import make_store
from halfstep.report import Plan
from halfstep.report.offloads import offloaded
from halfstep.report.records import Level, in_memory
from halfstep.stepping import Engine

_OWN_COPY = (
    "Frozen weights are copied to the offload target. Those that are mapped from safetensors files "
    "in the run's dtype stay there instead, and take no space in a folder."
)


def check_target(target: object, device: torch.device) -> None:
    """As `prepare` does, but a folder is not looked at: it may be on another machine."""
    name = str(target).strip().lower() if isinstance(target, str | os.PathLike) else ""
    if not name or name == device.type == "cpu":
        make_store(target, device)


def placed(least: Plan, engine: Engine, target: object, limit: int | None, passes: int) -> Plan:
    """`least` is of the one pass that `engine` has measured, which kept nothing.

    Where `limit` cannot be met, the peak is over it.
    """
    memory, optimizers = engine.groups[0].memory, [each.optimizer for each in engine.optimizers]
    assert memory.budget is not None
    inventory.check_optimizers(optimizers, limit)
    stock = inventory.Inventory(engine.states, memory.device)
    stock.add(engine.models, training=bool(optimizers))
    demand = stock.demand(optimizers, passes, in_flight=1 if memory.device.type == "cpu" else 2)
    peaks = inventory.Peaks(*memory.budget.peaks())
    whole = engine.footprint(memory.device)._replace(accumulating=passes > 1)
    placement = inventory.fit(demand, whole, peaks, limit, memory.device)
    counted, away = inventory.resident(whole, demand, placement), offloaded(target, placement)
    rise = peaks.without_gradients if counted.has_all_gradients else peaks.with_gradients
    sizes = replace(least.bytes, gradients=whole.in_fp32[2]) if passes > 1 else least.bytes
    staying = in_memory(sizes, away).gradients
    has_frozen = any(not weight.requires_grad for weight in stock.weights())
    return replace(
        least,
        peak=max(counted.fixed + rise, counted.at_update),
        bytes=sizes,
        assumptions=(*least.assumptions, *[_OWN_COPY] * has_frozen),
        timeline=tuple(
            Level(at.phase, at.activations, staying if counted.accumulating else at.gradients)
            for at in least.timeline
        ),
        offloaded=away,
    )


def with_activations(plan: Plan, could_keep: int, limit: int, device: torch.device) -> Plan:
    """They get what the placement and its headroom have left of the budget."""
    room = limit - sum(inventory.headroom(device, limit)) - plan.peak
    return replace(plan, peak=plan.peak + max(0, min(room, could_keep)))
