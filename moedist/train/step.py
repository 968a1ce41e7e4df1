"""The parts of an optimizer step: AdamW, its schedule, and the gradients of the micro-batches."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moedist.model import accumulation
from moedist.parallel import expert_parameters
from moedist.train.settings import OptimizerSettings


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Build AdamW. Experts get their own groups, since they lie on another mesh. Norms and biases do not decay."""
    experts = set(expert_parameters(model))
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        decays = parameter.ndim > 1 and not name.endswith("bias")
        groups.setdefault((parameter in experts, decays), {"params": [], "decays": decays})["params"].append(parameter)
    return torch.optim.AdamW(list(groups.values()), fused=True)


def learning_rate(step: int, steps: int, settings: OptimizerSettings) -> float:
    """The rate at `step`, counted from 1: a linear warm-up, then a decay over the last `decay_steps` or the rest."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    start = max(settings.warmup_steps, steps - (settings.decay_steps or steps))
    done = max(0, step - start) / (steps - start)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[settings.schedule]
    return settings.lr * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * left)


def configure(optimizer: torch.optim.Optimizer, rate: float, settings: OptimizerSettings) -> None:
    """Set the hyperparameters before each step, so that they come from the settings and not from a checkpoint."""
    for group in optimizer.param_groups:
        group.update(lr=rate, betas=tuple(settings.betas), weight_decay=settings.weight_decay * group["decays"])


def accumulate(model: nn.Module, micro_batches: Sequence[Tensor]) -> Tensor:
    """Add up the gradients of the mean loss, and return it."""
    count, losses = len(micro_batches), []
    with accumulation.accumulate(model, count):
        for batch in micro_batches:
            loss = model(batch) / count
            loss.backward()
            losses.append(loss.detach())
    return torch.stack(losses).sum()
