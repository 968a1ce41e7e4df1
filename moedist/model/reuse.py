"""`reuse_weights`: quantize the experts once for several micro-batches."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from moedist.experts.accumulation.weight_cache import WeightCache
from moedist.experts.shared import all_expert_layers
from moedist.experts.state import NO_EXPERTS, ExpertState


@contextlib.contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Within this block, the expert layers of `model` prepare their weights' GEMM operands once and keep them.

    Results are the same, bit for bit. The operands are made anew after any optimizer's step or in-place change of a
    weight, and freed when the block ends. A change that torch does not record, such as a write through `.data`, is an
    error if it reaches the sample that each use compares. For the micro-batches of a step, `accumulate` does more.
    """
    layers = all_expert_layers(model)
    if not layers:
        raise ValueError(f"model has no experts whose weights could be reused; {NO_EXPERTS}")
    with caching(layers.values()):
        yield


@contextlib.contextmanager
def caching(states: Iterable[ExpertState]) -> Iterator[set[WeightCache]]:
    """Give a cache to each of these layers that has none and is not frozen, and yield the new ones."""
    caches = [(state, WeightCache()) for state in states if not state.frozen and state.weight_cache is None]

    def clear(*_: object) -> None:
        for _state, cache in caches:
            cache.clear()

    # A fused step does not move the parameters' versions, and one that raises halfway gets no second hook.
    hooks = register_optimizer_step_pre_hook(clear), register_optimizer_step_post_hook(clear)
    try:
        for state, cache in caches:
            state.weight_cache = cache
        yield {cache for _, cache in caches}
    finally:
        for hook in hooks:
            hook.remove()
        clear()
        for state, _ in caches:
            state.weight_cache = None
