"""From Hydra's config to `Settings`, with the defaults that depend on the run: the balancing and the learning rate."""

import contextlib
import re
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf

from moedist.config import BalanceConfig
from moedist.train.settings.presets import CONFIGS
from moedist.train.settings.run import Settings
from moedist.train.settings.schema import build, flatten, meaning
from moedist.train.settings.settings_file import read_settings

OWN_LOSS = "model.own_aux_loss"  # a key of model=hf that is part of the balancing


def _preset(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONFIGS / "balance" / f"{name}.yaml").read_text())


def _default_lr(model: DictConfig) -> float:
    if "pretrained" not in model:  # a key of model=hf alone
        return 4e-3
    if meaning("model.adapter_rank", model.adapter_rank):
        return 2e-4
    return 2e-5 if meaning("model.pretrained", model.pretrained) else 4e-4


# These are resolvers because an interpolation needs a value, even in the name of the run's directory.
OmegaConf.register_new_resolver("default_lr", _default_lr, replace=True)
OmegaConf.register_new_resolver("auto", lambda value: value, replace=True)


class Chooser:
    """Makes the settings of a command's runs, and chooses their balancing if the command says nothing of it.

    The default was once `none`. A command that started such a run must continue it when it is repeated, and the runs of
    its sweep that have not begun must stay comparable with those that have.
    """

    def __init__(self) -> None:
        self._unbalanced = False

    def settings(self, config: DictConfig, run: Path, hydra: object = None) -> Settings:
        """Build the settings of the run in the directory `run`. `hydra` is Hydra's own config, which names that."""
        values = flatten(cast(dict[str, Any], OmegaConf.to_container(config, resolve=True)))
        raw = cast(dict[str, Any], OmegaConf.to_container(config))
        interpolated = re.search(r"\$\{[^}]*\bbalance\.", f"{raw} {hydra}")  # what was read there must stay true
        auto = raw.get("balance") == _preset("auto") and not interpolated
        if "model.name" in values:  # transformers' routers have their own loss, and its coefficient is in their config
            if values.get("balance.bias_update_rate"):  # and their own scores, which `balance=bias` sets for ours
                rule = flatten(_preset("bias")["model"], "model.").items()
                values = dict(item for item in values.items() if item not in rule)
            if meaning(OWN_LOSS, values.get(OWN_LOSS)) is None:
                values[OWN_LOSS] = auto
        elif auto and not meaning("model.gate._target_", values.get("model.gate._target_")):  # our gate has the loss
            with contextlib.suppress(ValueError):  # it holds no run, or a damaged one, which resuming names
                self._unbalanced = read_settings(run).model.balance == BalanceConfig()
            if self._unbalanced:
                print("keeping balance=none, with which this directory was begun", flush=True)
            else:
                values |= flatten(_preset("aux_loss"), "balance.")
        return build(values)
