"""An expert-parallel mixture-of-experts training layer with NVFP4 activations and bitmap routing."""

import importlib
from typing import TYPE_CHECKING, Any

from moedist import comm, gemm, quant, router
from moedist.balance import BalanceStats, balance_stats, set_balance_group, set_balance_scale, update_balance
from moedist.config import BalanceConfig, ExchangeConfig, MoEConfig, RouterConfig
from moedist.freezing import freeze
from moedist.frozen.linear import W4A16Linear
from moedist.layer import MoE
from moedist.parallel import TrainingState, clip_grad_norm_, expert_parameters, no_sync, shard_experts
from moedist.recipe import Recipe
from moedist.replay import record_routing, replay_routing
from moedist.reuse import reuse_weights
from moedist.switch import set_recipe

if TYPE_CHECKING:
    from moedist import hf as hf

__version__ = "0.1.0"  # pyproject.toml reads it from here

__all__ = [
    "BalanceConfig",
    "BalanceStats",
    "ExchangeConfig",
    "MoE",
    "MoEConfig",
    "Recipe",
    "RouterConfig",
    "TrainingState",
    "W4A16Linear",
    "balance_stats",
    "clip_grad_norm_",
    "comm",
    "expert_parameters",
    "freeze",
    "gemm",
    "no_sync",
    "quant",
    "record_routing",
    "replay_routing",
    "reuse_weights",
    "router",
    "set_balance_group",
    "set_balance_scale",
    "set_recipe",
    "shard_experts",
    "update_balance",
]


def __getattr__(name: str) -> Any:
    if name == "hf":  # it needs transformers, which is optional and slow to import
        return importlib.import_module("moedist.hf")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
