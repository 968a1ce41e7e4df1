"""An expert-parallel mixture-of-experts training layer with NVFP4 activations and bitmap routing."""

from moedist import comm, gemm, quant, router
from moedist.config import MoEConfig, RouterConfig
from moedist.layer import MoE
from moedist.parallel import clip_grad_norm_, expert_parameters, shard_experts
from moedist.recipe import Recipe
from moedist.reuse import reuse_weights

__all__ = [
    "MoE",
    "MoEConfig",
    "Recipe",
    "RouterConfig",
    "clip_grad_norm_",
    "comm",
    "expert_parameters",
    "gemm",
    "quant",
    "reuse_weights",
    "router",
    "shard_experts",
]
