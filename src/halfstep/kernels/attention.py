"""Attention in plain torch: the definition of the CPU kernel.

Tensors are (batch, heads, positions, width) and have 16 bits; all arithmetic is in fp32. Several
query heads may share a head of keys and values. A mask is boolean or additive, and broadcasts.
"""

from typing import Any

import torch
from torch import Tensor


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and for each query its largest score and the reciprocal of its weights' sum."""
    scores = _scores(query, key, mask, causal, scale)
    top = scores.detach().amax(-1, keepdim=True)
    top = top.masked_fill(top == -torch.inf, 0)  # a query that sees no key gives zeros
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    share = total.masked_fill(total == 0, torch.inf).reciprocal()
    out = weights @ _for_each_head(value, query) * share
    return laid_out_like(query).copy_(out), torch.cat([top, share], -1)


def backward(
    d_out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    stats: Tensor, causal: bool, scale: float,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the query, the key and the value."""
    d_out = d_out.float()
    weights = (_scores(query, key, mask, causal, scale) - stats[..., :1]).exp() * stats[..., 1:]
    d_weights = d_out @ _for_each_head(value, query).mT
    slopes = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * scale
    shared = [slopes.mT @ query.float(), weights.mT @ d_out]
    grads = [slopes @ _for_each_head(key, query)]
    grads += [grad.unflatten(1, (key.shape[1], -1)).sum(2) for grad in shared]
    return [grad.to(query.dtype) for grad in grads]


def blank_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return laid_out_like(query), query.new_empty((*query.shape[:3], 2), dtype=torch.float32)


def blank_gradients(d_out: Tensor, *rest: Any) -> list[Tensor]:
    """Laid out by position, and then by head."""
    return [t.new_empty(t.transpose(1, 2).shape).transpose(1, 2) for t in rest[:3]]


def laid_out_like(query: Tensor) -> Tensor:
    """A blank output with the strides that torch's has, which users' `view` calls rely on."""
    order = torch.preserve_format if query.stride(3) == 1 else torch.contiguous_format
    out = torch.empty_like(query, memory_format=order)
    return out if out.stride(3) == 1 else query.new_empty(query.shape)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = query.float() * scale @ _for_each_head(key, query).mT
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -torch.inf) if mask.dtype is torch.bool else mask)
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    return scores


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)
