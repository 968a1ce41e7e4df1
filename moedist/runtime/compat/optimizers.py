"""Private names of torch's optimizers."""

from collections.abc import Callable
from typing import Any

import torch


def run_last(optimizer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Make these an optimizer's last step hooks. Call it from a global hook, which torch runs before those."""
    for hook, hooks, register in (
        (before, optimizer._optimizer_step_pre_hooks, optimizer.register_step_pre_hook),
        (after, optimizer._optimizer_step_post_hooks, optimizer.register_step_post_hook),
    ):
        key = next((key for key, each in hooks.items() if each is hook), None)
        hooks.move_to_end(register(hook).id if key is None else key)


def muon_rate(lr: float, adjust_lr_fn: str | None, shape: torch.Size) -> float:
    """The rate that `torch.optim.Muon` gives the orthogonalized update of an [outputs, inputs] matrix."""
    from torch.optim._muon import _adjust_lr

    return _adjust_lr(lr, adjust_lr_fn, shape)
