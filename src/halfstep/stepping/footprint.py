"""Count the bytes of a step apart from its activations, before the optimizer has made its state."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from halfstep.containers import tensors_in
from halfstep.devices import stand_ins
from halfstep.kernels import Kernels
from halfstep.memory.footprint import Footprint
from halfstep.optim.binding import BoundOptimizer
from halfstep.stepping.edits import SAMPLE_BYTES
from halfstep.tensors import HALF, size_of, total_bytes
from halfstep.weights.gradients import bytes_to_widen
from halfstep.weights.state import ParameterState


def count(
    models: Sequence[nn.Module],
    watched: Iterable[ParameterState],
    optimizers: Sequence[BoundOptimizer],
    kernels: Kernels,
    device: torch.device,
) -> Footprint:
    """It changes nothing, so a forward pass may call it."""
    states = {state: None for state in watched if state.home.device_of(state.weight) == device}
    buffers = list({b: None for model in models for b in model.buffers() if b.device == device})
    moments, shelved, to_come, unpacked, update = [], 0, 0, 0, 0
    for bound in optimizers:
        temporaries, stepped = 0, []
        for state, entry, moment_bytes in bound.entries():
            weight = state.weight
            if weight.device == device:
                states[state] = None  # it may have joined the optimizer since the last backward
                moments += tensors_in(entry)
                if state.home.shelves_moments():  # offloading takes them off the count itself
                    shelved += total_bytes(each for each in tensors_in(entry) if each.is_cpu)
                if weight.requires_grad:
                    stepped.append(weight)
                    to_come += state.bytes_to_come(entry, moment_bytes, bound.compact)
                    unpacked += int(weight.numel() * moment_bytes)
                    # Its own code gets a true gradient and a master, and makes a temporary or two.
                    temporaries += weight.numel() * (12 if weight.dtype in HALF else 8)
        if bound.is_fused():  # the stand-in for a GPU has Triton's kernels, which need none
            temporaries = 0 if device == stand_ins.META else kernels.temporaries(stepped)
            temporaries += bound.stage_bytes(kernels, device)
        update = max(update, temporaries)
    weights = [state.weight for state in states]
    trained = [weight for weight in weights if weight.requires_grad]
    extras = [extra for state in states if (extra := state.extra()) is not None]
    return Footprint(
        parameters=total_bytes(weights),
        buffers=total_bytes(buffers),
        masters=total_bytes(extras),
        moments=total_bytes(moments, device) + shelved,
        to_come=to_come,
        gradients=total_bytes(trained),
        update=update,
        in_fp32=(sum(map(_in_fp32, weights)), unpacked, sum(map(_in_fp32, trained))),
        widening=bytes_to_widen(trained),
        accumulating=any(state.parameter.grad is not None for state in states),
        tensors=[*weights, *buffers, *extras, *moments],
        headroom=SAMPLE_BYTES * sum(weight.dtype in HALF for weight in weights),
    )


def _in_fp32(weight: torch.Tensor) -> int:
    return max(size_of(weight), 4 * weight.numel() * weight.is_floating_point())
