"""Sharding experts over ranks, and making DDP, FSDP, optimizers and checkpoints agree with that."""

from moedist.experts.state import expert_parameters
from moedist.parallel.clip import clip_grad_norm_
from moedist.parallel.muon import Muon
from moedist.parallel.shard import no_sync, shard_experts
from moedist.parallel.style import TokenParallel
from moedist.parallel.training_state import TrainingState

__all__ = ["Muon", "TokenParallel", "TrainingState", "clip_grad_norm_", "expert_parameters", "no_sync", "shard_experts"]
