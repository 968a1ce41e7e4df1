"""What the default preset, `balance=auto`, stands for in each run."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from moedist.config import BalanceConfig
from moedist.train.presets import CONFIGS
from moedist.train.schema import flatten, meaning
from moedist.train.settings_file import NAME, read_settings

AUTO = {f"balance.{each.name}": "auto" for each in fields(BalanceConfig)}
OWN_LOSS = "model.own_aux_loss"  # a key of model=hf that is part of the balancing


class AutoBalance:
    """Chooses the balancing of a command's runs, where the command says nothing of it.

    The default was once `none`. A command that started such a run must continue it when it is repeated, and the runs of
    its sweep that have not begun must stay comparable with those that have.
    """

    def __init__(self) -> None:
        self._unbalanced = False

    def resolve(self, values: dict[str, Any], run: Path) -> dict[str, Any]:
        """Return `values`, by dotted key, without any `auto` in the balancing of the run in the directory `run`."""
        given = {key: value for key, value in values.items() if (key, value) not in AUTO.items()}
        unset = len(values) - len(given) == len(AUTO)
        if "model.name" in values:  # transformers' routers have their own loss, and its coefficient is in their config
            if given.get("balance.bias_update_rate"):  # and their own scores, which `balance=bias` sets for ours
                rule = flatten(_preset("bias")["model"], "model.").items()
                given = dict(item for item in given.items() if item not in rule)
            return given | {OWN_LOSS: unset} if meaning(OWN_LOSS, values.get(OWN_LOSS)) is None else given
        if not unset or meaning("model.gate._target_", values.get("model.gate._target_")):  # our gate has the loss
            return given
        if (run / NAME).exists():
            self._unbalanced = read_settings(run).model.balance == BalanceConfig()
        if self._unbalanced:
            print("keeping balance=none, with which this directory was begun", flush=True)
            return given
        return given | flatten(_preset("aux_loss"), "balance.")


def _preset(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONFIGS / "balance" / f"{name}.yaml").read_text())
