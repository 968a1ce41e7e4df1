"""The fused top-k and its backward."""

import torch
from torch import Tensor

from moedist.backend import with_kernel
from moedist.config import RouterConfig
from moedist.router.routing import pack_bits, unpack_bits


def _choose(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """Mark the `count` best allowed scores of each row. NaN is best, and ties go to the lowest index."""
    ranked = scores.sort(dim=-1, descending=True, stable=True).indices
    allowed = allowed.gather(-1, ranked)
    return torch.zeros_like(allowed).scatter(-1, ranked, allowed & (allowed.cumsum(-1) <= count))


def _probabilities(logits: Tensor, chosen: Tensor, config: RouterConfig) -> Tensor:
    if config.use_pre_softmax:
        return logits.softmax(-1)
    return logits.masked_fill(~chosen, -torch.inf).softmax(-1).masked_fill(~chosen, 0)


@with_kernel
def top_k_forward(logits: Tensor, top_k: int, config: RouterConfig) -> tuple[Tensor, Tensor]:
    """Contiguous logits [T, E] to the bitmap and the weights of a `Routing`."""
    logits = logits.float()
    allowed = torch.ones_like(logits, dtype=torch.bool)
    if config.num_groups and config.group_topk:
        runs = (logits.softmax(-1) if config.use_pre_softmax else logits).unflatten(1, (config.num_groups, -1))
        scores = runs.topk(top_k // config.group_topk).values.sum(-1)
        winners = _choose(scores, allowed[:, : config.num_groups], config.group_topk)
        allowed = winners.repeat_interleave(runs.shape[-1], dim=1)
    # Softmax keeps the order of the logits, and choosing by them does not depend on how a device rounds exp.
    chosen = _choose(logits, allowed, top_k)
    weights = config.scaling_factor * _probabilities(logits, chosen, config)
    return pack_bits(chosen), weights[chosen].view(-1, top_k)


@with_kernel
def top_k_backward(logits: Tensor, bitmap: Tensor, d_weights: Tensor, config: RouterConfig) -> Tensor:
    """The logits' gradient, from the bitmap that the forward wrote."""
    chosen = unpack_bits(bitmap, logits.shape[1])
    p = _probabilities(logits.float(), chosen, config)
    d_p = torch.zeros_like(p).masked_scatter(chosen, d_weights * config.scaling_factor)
    return (p * (d_p - (p * d_p).sum(-1, keepdim=True))).to(logits.dtype)
