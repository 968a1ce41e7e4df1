"""The gradients of a step's micro-batches."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from moedist.model.balance import set_balance_scale
from moedist.model.reuse import reuse_weights
from moedist.parallel import no_sync


def accumulate(model: nn.Module, micro_batches: Sequence[Tensor]) -> Tensor:
    """Add up the gradients of the mean loss, and return it. Weights are quantized only once.

    Gradients are reduced only once too, except FSDP's, which it would otherwise have to keep whole.
    """
    count, losses = len(micro_batches), []
    set_balance_scale(model, 1 / count)
    with reuse_weights(model) if count > 1 else nullcontext():
        for number, batch in enumerate(micro_batches, 1):
            with no_sync(model) if number < count else nullcontext():
                loss = model(batch) / count
                loss.backward()
            losses.append(loss.detach())
    return torch.stack(losses).sum()
