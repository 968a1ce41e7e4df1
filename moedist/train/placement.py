"""The model on its ranks: experts sharded, and the dense part under DDP or FSDP2."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moedist.experts.state import expert_layers
from moedist.parallel import expert_parameters
from moedist.train.models.causal_lm import CausalLM, Loss
from moedist.train.models.moe_models import make_built_in, make_custom
from moedist.train.ranks import Ranks
from moedist.train.settings import Settings
from moedist.train.settings.model import CustomModelSettings, HfModelSettings, ModelSettings
from moedist.train.targets import find_target


@functools.cache
def _mesh(device_type: str, *shape: int) -> DeviceMesh:
    """Return a mesh that all runs of a sweep share, since its process groups are never freed."""
    return init_device_mesh(device_type, shape)


def _expert_mesh(settings: Settings, ranks: Ranks) -> DeviceMesh | None:
    replicas = settings.parallel.replicas
    if not settings.parallel.shard_experts or ranks.count == 1:
        return None
    return _mesh(ranks.device.type, *([replicas] if replicas > 1 else []), ranks.count // replicas)


def _hf_model() -> Any:
    try:
        from moedist.train.models import hf_model
    except ImportError as error:
        raise ValueError(f"model=hf needs transformers; install moedist with the extra 'hf' ({error})") from None
    return hf_model


def check_model(settings: Settings, ranks: Ranks) -> None:
    """Refuse what can be seen without data, weights or other ranks."""
    if isinstance(settings.model, HfModelSettings):
        holders = ranks.count // settings.parallel.replicas if settings.parallel.shard_experts else 1
        _hf_model().check_config(settings.model, holders, settings.data.tokenizer)
        return
    for group, target in ("model", settings.model), ("model.gate", settings.model.gate):
        if name := getattr(target, "_target_", None):
            find_target(group, name)


def make_model(settings: Settings, vocab_size: int, ranks: Ranks) -> CausalLM:
    """Build the model on its ranks. A seed gives the same weights in any placement; no rank holds another's experts."""
    given, mesh = settings.model, _expert_mesh(settings, ranks)
    bf16_experts = settings.optimizer.bf16_experts and given.trains_experts
    first, last = settings.recipe_at(0), settings.recipe_at(settings.steps)
    torch.manual_seed(settings.seed)
    model: CausalLM
    if isinstance(given, ModelSettings):
        model = make_built_in(given, vocab_size, ranks.device, mesh, bf16_experts)
    elif isinstance(given, CustomModelSettings):
        model = make_custom(given, vocab_size, ranks.device, mesh, bf16_experts)
    else:  # the layers that stay in bf16 show only beside a recipe that quantizes
        recipe = first if first.quantized or given.frozen else last
        model = _hf_model().make_transformers(given, recipe, vocab_size, ranks, mesh, bf16_experts)
    model.use(last)  # refuses now what a switch would refuse later
    model.use(first)
    return model.train()


def distribute(model: CausalLM, settings: Settings, ranks: Ranks) -> nn.Module:
    """Wrap the model for its steps, and return the module that gives a batch's loss.

    DDP forms its buckets anew after its first backward, which changes the order of the sums over three ranks or more.
    That backward is spent here, so that a resumed run's first step adds up as it would have in the unbroken run.
    """
    loss: nn.Module = Loss(model)
    with torch.no_grad():  # a model that gives no logits is refused before the run writes anything
        _try(loss, ranks)
    if settings.parallel.fsdp:
        _fully_shard(model, settings, ranks)
    elif ranks.count > 1 and any(p.requires_grad and not isinstance(p, DTensor) for p in model.parameters()):
        loss = DistributedDataParallel(loss, find_unused_parameters=_try(loss, ranks))
        _try(loss, ranks)
    model.wrap_blocks(settings.compile, settings.activation_checkpointing)
    return loss


def _try(loss: nn.Module, ranks: Ranks) -> bool:
    """Run a pass that leaves no trace, and say whether it missed a parameter, as text misses a vision tower."""
    with torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []):
        value = loss.eval()(torch.zeros(1, 3, dtype=torch.long, device=ranks.device))
        if value.requires_grad:
            value.backward()
    unused = any(each.requires_grad and each.grad is None for each in loss.parameters())
    loss.train().zero_grad()
    return unused


def _fully_shard(model: CausalLM, settings: Settings, ranks: Ranks) -> None:
    """Leave out sharded experts, which reduce their own gradients, and frozen ones, whose integers torch 2.11 refuses.

    Whole experts in bf16 go apart, since FSDP takes one dtype at a time.
    """
    sharded = _expert_mesh(settings, ranks) is not None
    ignored = set(expert_parameters(model)) if sharded else model.packed_parameters()
    apart = expert_layers(model) if settings.optimizer.bf16_experts and not sharded else []
    mesh = _mesh(ranks.device.type, ranks.count)
    for module in (*apart, *model.blocks, model.module):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)
