"""Generating inside a trainer. Sharded experts need every rank in every forward, also one that has finished."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from moedist.experts.shared import all_expert_layers
from moedist.hf.adapters.parts import base_of
from moedist.model.reuse import caching
from moedist.parallel.frameworks import mesh_of
from moedist.runtime.compat import is_managed_by_fsdp


@contextlib.contextmanager
def generating_together(model: nn.Module) -> Iterator[None]:
    """In this block `generate` quantizes the weights once a call, and with shards ends on all ranks together."""
    base = base_of(model)
    own = vars(base).get("generate")
    if not hasattr(base, "generate") or not all_expert_layers(base) or getattr(own, "func", None) is _generate:
        yield
        return
    base.generate = ours = partial(_generate, base, base.generate)
    try:
        yield
    finally:
        if base.generate is ours:  # under FSDP the trainer puts a wrapper around it, which must stay
            del base.generate
            if own is not None:
                base.generate = own


def _generate(model: Any, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if mesh_of(model) is not None:
        _anyone_generates(model, True)
    return _in_step(model, generate, *args, **kwargs)


def _in_step(model: Any, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    synced = {} if mesh_of(model) is None else {"synced_gpus": True}
    # Keeping the operands of weights that FSDP gathers would undo its sharding.
    with caching(state for layer, state in all_expert_layers(model).items() if not is_managed_by_fsdp(layer)):
        return generate(*args, **kwargs | synced)


def _anyone_generates(model: Any, this_rank: bool) -> bool:
    ranks = torch.tensor(int(this_rank), device=model.device)
    dist.all_reduce(ranks)
    return bool(ranks)


def serve_peers(model: nn.Module) -> None:
    """Join the other ranks' further calls of `generate`, until all ranks have come here."""
    base = base_of(model)
    if mesh_of(base) is None:
        return
    prompt, modes = torch.zeros(1, 1, dtype=torch.long, device=base.device), {m: m.training for m in base.modules()}
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 1, "do_sample": False, "use_cache": True}
    try:
        base.eval()  # or activation checkpointing would drop the cache
        while _anyone_generates(base, False):
            _in_step(base, partial(type(base).generate, base), prompt, **options)
    finally:
        for module, mode in modes.items():
            module.training = mode
