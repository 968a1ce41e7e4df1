"""The trainer's optimizers: which parameters each one takes, and the schedule of their learning rate."""

import importlib
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moedist.layer import MoE
from moedist.model.routers import named_blocks
from moedist.parallel import Muon, expert_parameters
from moedist.train.models.causal_lm import blocks_in
from moedist.train.settings.optimizer import HYPERPARAMETERS, OptimizerSettings
from moedist.train.targets import make_target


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


def make_optimizers(model: nn.Module, settings: OptimizerSettings) -> list[Optimizer]:
    """Build optimizers that together hold all that is trained. `configure` gives them their hyperparameters."""
    if settings._target_:
        return [_own(_groups(model, model.parameters()), settings)]
    if settings.name == "flash_adamw":
        from flashoptim import FlashAdamW

        return [FlashAdamW(_groups(model, model.parameters()))]
    if settings.name == "muon":
        muon = Muon(
            model, _dense_matrices(model), adjust_lr_fn="match_rms_adamw"
        )  # so that one rate and one decay suit both
        return [muon, torch.optim.AdamW(_groups(model, muon.others), fused=True)]
    return [torch.optim.AdamW(_groups(model, model.parameters()), fused=True)]


def _own(groups: list[dict[str, Any]], settings: OptimizerSettings) -> Optimizer:
    optimizer = make_target("optimizer", settings, Optimizer, groups, lr=settings.lr)
    key, defaults = f"optimizer._target_={settings._target_}", optimizer.defaults
    for name, usual in HYPERPARAMETERS.items():
        if name not in defaults and (value := getattr(settings, name)) not in (usual, 0):
            raise ValueError(f"optimizer.{name}={value} would be ignored, since {key} has no {name}; leave it out")
    if "betas" in defaults and len(defaults["betas"]) != len(settings.betas):
        raise ValueError(f"optimizer.betas={settings.betas} must be as many as those of {key}, {defaults['betas']}")
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if any(parameter not in held for group in groups for parameter in group["params"]):
        raise ValueError(f"{key} leaves out some of the parameters that it was given; it must hold them all")
    return optimizer


def _dense_matrices(model: nn.Module) -> list[Tensor]:
    """The weights of the blocks' linear layers, such as attention's, but for routers and all else in a MoE layer."""
    sparse = [each for each in model.modules() if isinstance(each, MoE)]
    inside = set(nn.ModuleList([*sparse, *(each.module for each in named_blocks(model).values())]).modules())
    linears = [each for each in nn.ModuleList(blocks_in(model)).modules() if isinstance(each, nn.Linear)]
    return [each.weight for each in linears if each not in inside and each.weight.requires_grad]


def _groups(model: nn.Module, parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Experts get their own groups, since they may have another mesh and dtype. Norms and biases do not decay."""
    experts, chosen = set(expert_parameters(model)), set(parameters)
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter in chosen and parameter.requires_grad:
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
        decay = settings.weight_decay * group.get("decays", True)
        values = {"betas": tuple(settings.betas), "weight_decay": decay}
        if isinstance(optimizer, Muon):
            values["momentum"] = settings.muon_momentum
        group.update({name: value for name, value in values.items() if name in group}, lr=rate)
