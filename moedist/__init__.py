"""An expert-parallel mixture-of-experts training layer with NVFP4 activations and bitmap routing."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from moedist import comm, gemm, quant, router
from moedist.config import BalanceConfig, ExchangeConfig, MoEConfig, RouterConfig
from moedist.layer import MoE
from moedist.model.accumulation import accumulate
from moedist.model.adapting import add_adapters, disable_adapters
from moedist.model.balance import BalanceStats, balance_stats, set_balance_group, set_balance_scale, update_balance
from moedist.model.freezing import freeze
from moedist.model.merging import merge_adapters
from moedist.model.replay import record_routing, replay_routing
from moedist.model.reuse import reuse_weights
from moedist.model.switch import set_recipe
from moedist.parallel import Muon, TrainingState, clip_grad_norm_, expert_parameters, no_sync, shard_experts
from moedist.parallel.style import TokenParallel
from moedist.recipe import Recipe
from moedist.runtime.moved import MOVED, MovedModules
from moedist.w4a16.linear import W4A16Linear

if TYPE_CHECKING:
    from moedist import hf as hf

sys.meta_path.insert(0, MovedModules())

__version__ = "0.1.0"  # pyproject.toml reads it from here

__all__ = [
    "BalanceConfig",
    "BalanceStats",
    "ExchangeConfig",
    "MoE",
    "MoEConfig",
    "Muon",
    "Recipe",
    "RouterConfig",
    "TokenParallel",
    "TrainingState",
    "W4A16Linear",
    "accumulate",
    "add_adapters",
    "balance_stats",
    "clip_grad_norm_",
    "comm",
    "disable_adapters",
    "expert_parameters",
    "freeze",
    "gemm",
    "merge_adapters",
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
    if name == "hf" or f"moedist.{name}" in MOVED:  # hf needs transformers, which is optional and slow to import
        return importlib.import_module(f"moedist.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
