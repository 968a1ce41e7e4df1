"""The trainer's optimizers: which parameters each one takes, and the schedule of their learning rate."""

import importlib
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from moedist.parallel import Muon, expert_parameters
from moedist.train.model import Attention, LanguageModel
from moedist.train.settings import OptimizerSettings


def check_available(settings: OptimizerSettings, device: torch.device) -> None:
    """Raise unless the optimizer's library is installed and runs on this device."""
    if settings.name != "flash_adamw":
        return
    if device.type != "cuda":
        raise ValueError(f"optimizer=flash_adamw needs a GPU, and this run is on the {device.type}; use adamw or muon")
    try:
        importlib.import_module("flashoptim")
    except ImportError as error:
        raise ValueError(f"optimizer=flash_adamw needs moedist's extra `flashoptim`; install it ({error})") from None


def make_optimizers(model: LanguageModel, settings: OptimizerSettings) -> list[Optimizer]:
    """Build optimizers that together hold every parameter. `configure` gives them their hyperparameters."""
    if settings.name == "flash_adamw":
        from flashoptim import FlashAdamW

        return [FlashAdamW(_groups(model, model.parameters()))]
    if settings.name == "muon":
        attentions = [module for module in model.modules() if isinstance(module, Attention)]
        dense = [linear.weight for each in attentions for linear in (each.qkv, each.out)]
        muon = Muon(model, dense, adjust_lr_fn="match_rms_adamw")  # so that one rate and one decay suit both
        return [muon, torch.optim.AdamW(_groups(model, muon.others), fused=True)]
    return [torch.optim.AdamW(_groups(model, model.parameters()), fused=True)]


def _groups(model: LanguageModel, parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Experts get their own groups, since they may have another mesh and dtype. Norms and biases do not decay."""
    experts, chosen = set(expert_parameters(model)), set(parameters)
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter in chosen:
            decays = parameter.ndim > 1 and not name.endswith("bias")
            group = groups.setdefault((parameter in experts, decays), {"params": [], "decays": decays})
            group["params"].append(parameter)
    return list(groups.values())


def learning_rate(step: int, steps: int, settings: OptimizerSettings) -> float:
    """The rate at `step`, counted from 1: a linear warm-up, then a decay over the last `decay_steps` or the rest."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    start = max(settings.warmup_steps, steps - (settings.decay_steps or steps))
    done = max(0, step - start) / (steps - start)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[settings.schedule]
    return settings.lr * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * left)


def configure(optimizer: Optimizer, rate: float, settings: OptimizerSettings) -> None:
    """Set the hyperparameters before each step, so that they come from the settings and not from a checkpoint."""
    for group in optimizer.param_groups:
        if isinstance(optimizer, Muon):
            group.update(lr=rate, momentum=settings.muon_momentum, weight_decay=settings.weight_decay)
        else:
            group.update(lr=rate, betas=tuple(settings.betas), weight_decay=settings.weight_decay * group["decays"])
