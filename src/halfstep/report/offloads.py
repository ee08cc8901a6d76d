"""Where the bytes of an offloaded run reside, for a report and for a plan.

Pickles name this class, so it must stay in this module.
"""

import os
from dataclasses import dataclass

from halfstep.offload.placement import Kind, Placement


@dataclass(frozen=True)
class Offloaded:
    """What `offload=` keeps out of memory, and what that costs. All sizes are in bytes."""

    target: str
    weights: int  # trained and frozen
    state: int  # masters, moments and averages
    gradients: int
    window: int  # in memory, for the blocks that are in use or on their way
    stored: int  # at the target; frozen weights may stay in their checkpoint instead
    read: int  # by one step, at most
    written: int


def offloaded(target: object, placement: Placement) -> Offloaded:
    sizes = {kind: placement.sizes.get(kind, 0) for kind in Kind}
    return Offloaded(
        target=os.fsdecode(target) if isinstance(target, os.PathLike) else str(target),
        weights=sizes[Kind.WEIGHT] + sizes[Kind.FROZEN],
        state=sizes[Kind.STATE],
        gradients=sizes[Kind.GRADIENT],
        window=placement.window,
        stored=sum(placement.stored.values()),
        read=placement.read,
        written=placement.written,
    )
