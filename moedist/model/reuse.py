"""`reuse_weights`: quantize the experts once for several micro-batches."""

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from moedist.experts.state import NO_EXPERTS, expert_layers, mlp_of, state_of
from moedist.experts.weight_cache import WeightCache
from moedist.experts.weights import RankShare


@contextlib.contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Within this block, the expert layers of `model` prepare their weights' GEMM operands once and keep them.

    Put the forwards and backwards of one optimizer step inside it. Results are the same, bit for bit. The operands are
    made anew after any optimizer's step or in-place change of a weight, and freed when the block ends. A change that
    torch does not record, such as a write through `.data`, is an error by the block's end at the latest.
    """
    layers = expert_layers(model)
    if not layers:
        raise ValueError(f"model has no experts whose weights could be reused; {NO_EXPERTS}")
    layers = [layer for layer in layers if not state_of(layer).frozen]
    caches = {layer: WeightCache() for layer in layers if state_of(layer).weight_cache is None}

    def clear(*_: object) -> None:
        for cache in caches.values():
            cache.clear()

    hook = register_optimizer_step_post_hook(clear)  # a fused step does not move the parameters' versions
    try:
        for layer, cache in caches.items():
            state_of(layer).weight_cache = cache
        yield
        for layer, cache in caches.items():
            cache.verify(RankShare.of(mlp_of(layer), state_of(layer).storage))
    finally:
        hook.remove()
        for layer in caches:
            state_of(layer).weight_cache = None
