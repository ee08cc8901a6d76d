"""Compact moments in an optimizer's state, and the way to and from torch's fp32 ones.

They have keys of their own, so that no other code takes codes for values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import layout, packing
from halfstep.weights.masters import laid_out_like

State = dict[str, Any]

ORDER_KEY = "dim_order"  # of the weight when its moments were packed; marks the state as compact
_ADAM, _SGD = ("exp_avg", "exp_avg_sq"), ("momentum_buffer",)
PACKED_KEYS: dict[tuple[str, ...], tuple[str, ...]] = {
    _ADAM: ("exp_avg_codes", "exp_avg_scales", "exp_avg_sq_codes", "exp_avg_sq_grids"),
    _SGD: ("momentum_codes", "momentum_scales"),
}
WHAT_WORKS = (
    "state='compact' serves torch.optim.Adam, AdamW and SGD, and halfstep.optim.AdamW and SGD, "
    "on plain parameters with dense gradients, without amsgrad, differentiable or hooks on step(), "
    "and with beta1 <= beta2. For anything else use state='exact'."
)


def refusal(cause: str) -> ValueError:
    return ValueError(f"The state cannot be compact, because {cause}. {WHAT_WORKS}")


def check_options(groups: Sequence[dict[str, Any]]) -> None:
    for group in groups:
        if group.get("amsgrad"):  # the maximum of a noisy value only creeps up
            raise refusal("the optimizer has amsgrad=True")
        if group.get("differentiable"):
            raise refusal("the optimizer has differentiable=True")
        beta1, beta2 = map(float, group.get("betas", (0, 0)))
        # On a coarse grid, an idle entry's second moment can fall twice as fast as it should. The
        # first must still fall as fast as that one's root, or their ratio, the step, grows.
        if beta1 > beta2:
            raise refusal(f"the optimizer has betas=({beta1:g}, {beta2:g})")


def check_packed(state: Any, weight: Tensor) -> None:
    """Of state that comes from outside, before anything is changed."""
    if not isinstance(state, dict) or ORDER_KEY not in state:
        return
    keys = _moments_in(state)
    names = PACKED_KEYS.get(keys, ())
    for name, (shape, dtype) in zip(names, packing.layout(weight.numel(), len(keys)), strict=True):
        if name not in state or state[name].shape != shape:
            raise ValueError(
                f"The optimizer's {name!r} does not fit a parameter of shape {list(weight.shape)}. "
                "Load the state of this model, or delete this parameter's entry."
            )
        if dtype is torch.float32 and state[name].dtype is not dtype:
            raise ValueError(
                "The optimizer's compact state was cast to another dtype, which ruins it. Torch "
                "does that when it loads onto 16-bit parameters: load it after halfstep.prepare."
            )
    if not keys or sorted(state[ORDER_KEY]) != list(range(weight.dim())):
        raise ValueError(
            f"The optimizer's compact state does not fit a parameter of shape {list(weight.shape)}."
            " Load the state of this model, or delete this parameter's entry."
        )


def has_moments(state: State, keys: tuple[str, ...]) -> bool:
    return state[keys[0]] is not None if keys[0] in state else ORDER_KEY in state


def packed(state: State, keys: tuple[str, ...], weight: Tensor) -> list[Tensor]:
    """The tensors for a kernel. Makes, converts or moves them first, if need be."""
    if not keys:
        return []
    order, names = layout.dim_order(weight), PACKED_KEYS[keys]
    if state.get(ORDER_KEY) != order or not state.keys().isdisjoint(keys):
        unpack(state, weight)
        made = _packed_from([state.get(key) for key in keys], keys, weight, order)
        for key in keys:
            state.pop(key, None)
        state.update(zip(names, made, strict=True), **{ORDER_KEY: order})
    device = weight.device
    for name, form in zip(names, packing.layout(weight.numel(), len(keys)), strict=True):
        # The kernels work on raw memory, so nothing about a stored tensor is taken on trust.
        held = state.get(name)
        if (
            held is None
            or (held.shape, held.dtype) != form
            or held.device != device
            or not held.is_contiguous()
        ):
            check_packed(state, weight)
            state[name] = state[name].to(device, form[1]).contiguous()
    return [state[name] for name in names]


def pack(state: State, weight: Tensor) -> None:
    """Whatever moments the state has."""
    keys = _moments_in(state)
    if keys and not has_moments(state, keys):  # reset with None, which to SGD is not zero
        unpack(state, weight)
    else:
        packed(state, keys, weight)


def unpack(state: State, weight: Tensor) -> None:
    """Back to torch's keys. One that a user has set in the meantime wins, even None."""
    if ORDER_KEY not in state:
        return
    check_packed(state, weight)
    keys, order, size = _moments_in(state), state[ORDER_KEY], weight.numel()
    forms = zip(PACKED_KEYS[keys], packing.layout(size, len(keys)), strict=True)
    codes = [state[name].to(weight.device, dtype) for name, (_, dtype) in forms]
    moments = [
        torch.empty_permuted(weight.shape, order, dtype=torch.float32, device=weight.device)
        for _ in keys
    ]
    for start, stop in layout.stretches(size):
        for moment, part in zip(moments, packing.read(codes, start, stop), strict=True):
            layout.flat(moment, order)[start:stop] = part
    for key, moment in zip(keys, moments, strict=True):
        if key not in state:
            in_order = order == layout.dim_order(weight)
            state[key] = moment if in_order else laid_out_like(weight, moment, torch.float32)
    for name in (*PACKED_KEYS[keys], ORDER_KEY):
        del state[name]


def _moments_in(state: State) -> tuple[str, ...]:
    for keys, names in PACKED_KEYS.items():
        if names[0] in state or state.get(keys[0]) is not None:
            return keys
    return ()


def _packed_from(
    moments: Sequence[Tensor | None], keys: Sequence[str], weight: Tensor, order: list[int]
) -> list[Tensor]:
    result = packing.blank(weight.numel(), len(keys), weight.device)
    if all(moment is None for moment in moments):
        return result
    flats = []
    for key, moment in zip(keys, moments, strict=True):
        moment = weight.new_zeros(()).expand(weight.shape) if moment is None else moment
        check_shape(key, moment, weight)
        flats.append(layout.flat(moment.to_dense(), order))
    for start, stop in layout.stretches(weight.numel()):
        parts = [flat[start:stop].to(weight.device, torch.float32) for flat in flats]
        packing.write(result, start, packing.encode(parts))
    return result


def check_shape(key: str, moment: Tensor, weight: Tensor) -> None:
    if moment.shape != weight.shape:
        raise ValueError(
            f"The optimizer's {key!r} has shape {list(moment.shape)}, but its parameter has "
            f"{list(weight.shape)}. Load the state of this model, or delete this entry."
        )
