"""The model on its ranks: experts sharded, and the dense part under DDP or FSDP2."""

import functools

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from moedist.parallel import expert_parameters, shard_experts
from moedist.train.model import LanguageModel
from moedist.train.ranks import Ranks
from moedist.train.settings import Settings


@functools.cache
def _mesh(device_type: str, *shape: int) -> DeviceMesh:
    """Return a mesh that all runs of a sweep share, since its process groups are never freed."""
    return init_device_mesh(device_type, shape)


def make_model(settings: Settings, vocab_size: int, ranks: Ranks) -> LanguageModel:
    """Build the model on its ranks. A seed gives the same weights in any placement; no rank holds another's experts."""
    with torch.device("meta"):
        model = LanguageModel(settings.model, vocab_size, settings.activation_checkpointing)
    narrowed = [moe.experts for moe in model.moes] if settings.optimizer.bf16_experts else []
    for experts in narrowed:  # before they have memory, so that they never exist in float32
        experts.bfloat16()
    parallel, kind = settings.parallel, ranks.device.type
    sharded = parallel.shard_experts and ranks.count > 1
    if sharded:
        shape = (ranks.count,) if parallel.replicas == 1 else (parallel.replicas, ranks.count // parallel.replicas)
        shard_experts(model, _mesh(kind, *shape))
    torch.manual_seed(settings.seed)
    for module in model.to_empty(device=ranks.device).modules():
        if reset := getattr(module, "reset_parameters", None):
            reset()
    if parallel.fsdp:
        ignored = set(expert_parameters(model)) if sharded else None
        apart = [] if sharded else narrowed  # FSDP takes one dtype at a time
        for module in (*apart, *model.blocks, model):
            fully_shard(module, mesh=_mesh(kind, ranks.count), reshard_after_forward=True, ignored_params=ignored)
    return model


def replicate(model: LanguageModel, settings: Settings, ranks: Ranks) -> nn.Module:
    """Return the module that a step calls: the model in DDP, or as it is under FSDP or on one rank.

    DDP forms its buckets anew after its first backward, which changes the order of the sums over three ranks or more.
    That backward is spent here, so that a resumed run's first step adds up as it would have in the unbroken run.
    """
    if settings.parallel.fsdp or ranks.count == 1:
        return model
    wrapped = DistributedDataParallel(model)
    with torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []):
        wrapped.eval()(torch.zeros(1, 2, dtype=torch.long, device=ranks.device)).backward()
    wrapped.zero_grad()
    return wrapped.train()
