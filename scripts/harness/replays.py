"""Checking the statistics and the replay of routings on a converted model of any family."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import moedist
from moedist.hf.conversion import experts_modules
from moedist.router import bitmap_to_bytemap

# How a replay is refused, for reasons that docs/routing-replay.md gives.
DOCUMENTED = ("made no call of torch.topk", "runs more than once in a forward")
Forward = Callable[[Any, Tensor], Tensor]


def _step(model: Any, ids: Tensor, logits: Forward) -> list[Tensor]:
    model.zero_grad()
    (result := logits(model, ids)).logsumexp(-1).mean().backward()
    return [result.detach(), *(each.grad for each in model.parameters() if each.grad is not None)]


def check_statistics(model: Any, ids: Tensor, logits: Forward) -> None:
    """A training step counts the indices that the experts were given, and a forward in evaluation mode nothing."""
    given: list[Tensor] = []
    modules = experts_modules(model).values()
    hooks = [module.register_forward_pre_hook(lambda _, args: given.append(args[1])) for module in modules]
    _step(model.train(), ids, logits)
    for hook in hooks:
        hook.remove()
    logits(model.eval(), ids)
    got = sum(each.tokens_per_expert for each in moedist.balance_stats(model, reset=True).values())
    want = torch.cat([row.unique() for index in given for row in index]).bincount()
    if not torch.equal(torch.as_tensor(got)[: len(want)], want):
        raise AssertionError(f"the statistics are {got}, but the experts were given {want}")


def check_replay(model: Any, ids: Tensor, logits: Forward) -> None:
    """The model's own choice gives its own bits, and that for other tokens reaches the experts with weights."""
    with moedist.record_routing(model) as own:
        want = _step(model, ids, logits)
    with moedist.replay_routing(model, own):
        if not all(torch.equal(*pair) for pair in zip(_step(model, ids, logits), want, strict=True)):
            raise AssertionError("replaying the model's own choice changed its logits or gradients")
    if any(bitmap.ndim != 3 or len(bitmap) != len(ids) for bitmap in own.values()):
        raise AssertionError("a bitmap is not [B, L, ⌈E/8⌉]")
    others = {name: bitmap if _goes_by_ids(model, name) else bitmap.roll(1, 1) for name, bitmap in own.items()}
    calls: list[tuple[Any, ...]] = []
    for module in experts_modules(model).values():
        module.register_forward_pre_hook(lambda each, args: calls.append((*args[1:], len(each.down_proj))))
    with moedist.replay_routing(model, others):
        got = _step(model, ids, logits)
    for (index, weights, experts), bitmap in zip(calls, others.values(), strict=True):
        weighed = weights.new_zeros(len(index), experts).scatter_add(1, index, weights) != 0
        if not torch.equal(weighed, bitmap_to_bytemap(bitmap, 8 * bitmap.shape[-1]).flatten(0, 1)[:, :experts]):
            raise AssertionError("the experts with weights are not the imposed ones")
    if len(got) != len(want) or torch.equal(got[0], want[0]):
        raise AssertionError("another choice changed nothing, or cut a gradient off")


def _goes_by_ids(model: Any, name: str) -> bool:
    """DeepSeek-V4's first layers look a token's experts up, so that no other choice can have been recorded."""
    return getattr(model.get_submodule(name), "is_hash", False)


def routing_outcome(model: Any, ids: Tensor, logits: Forward) -> str:
    """Return "replays", or "does not replay" and the reason. Raises if the statistics or a replay are wrong."""
    check_statistics(model, ids, logits)
    try:
        check_replay(model, ids, logits)
    except ValueError as error:
        if not any(reason in str(error) for reason in DOCUMENTED):
            raise
        return f"does not replay: {error}"
    return "replays"
