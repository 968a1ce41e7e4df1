"""The gradients of a step's micro-batches."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from moedist.model.accumulation import accumulate


def backward_mean_loss(model: nn.Module, micro_batches: Sequence[Tensor]) -> Tensor:
    """Add up the gradients of the mean loss, and return it."""
    count, losses = len(micro_batches), []
    with accumulate(model, count):
        for batch in micro_batches:
            loss = model(batch) / count
            loss.backward()
            losses.append(loss.detach())
    return torch.stack(losses).sum()
