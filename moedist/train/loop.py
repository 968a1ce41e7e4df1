"""Training, validation and the closing report."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from moedist.balance import balance_stats, set_balance_scale, update_balance
from moedist.comm import bytes_sent
from moedist.parallel import clip_grad_norm_, expert_parameters, shard_experts
from moedist.reuse import reuse_weights
from moedist.router.gate import named_gates
from moedist.router.order import count_pairs
from moedist.train.data import batches
from moedist.train.model import LanguageModel
from moedist.train.ranks import Ranks
from moedist.train.report import describe_balance, describe_load
from moedist.train.settings import OptimizerSettings, Settings

VALIDATION_SEED = 0


def make_optimizer(model: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    """Experts get a group of their own, because a fused step cannot mix DTensors with plain tensors."""
    experts = list(expert_parameters(model))
    sharded = set(experts)
    dense = [parameter for parameter in model.parameters() if parameter not in sharded]
    groups: list[dict[str, Any]] = [
        {"params": experts},
        {"params": [parameter for parameter in dense if parameter.ndim > 1]},
        {"params": [parameter for parameter in dense if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    betas = float(settings.betas[0]), float(settings.betas[1])
    return torch.optim.AdamW(groups, settings.lr, betas, weight_decay=settings.weight_decay, fused=True)


def learning_rate(step: int, steps: int, settings: OptimizerSettings) -> float:
    """For steps counted from 1: a linear warm-up, then a cosine decay."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    cosine = (1 + math.cos(math.pi * (step - settings.warmup_steps) / (steps - settings.warmup_steps))) / 2
    return settings.lr * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * cosine)


def accumulate(model: nn.Module, micro_batches: Sequence[Tensor]) -> Tensor:
    """Add up the gradients of the mean loss, and return it. Weights are quantized, and gradients reduced, only once."""
    count, losses = len(micro_batches), []
    set_balance_scale(model, 1 / count)
    with reuse_weights(model) if count > 1 else nullcontext():
        for number, batch in enumerate(micro_batches, 1):
            with model.no_sync() if isinstance(model, DistributedDataParallel) and number < count else nullcontext():
                loss = model(batch) / count
                loss.backward()
            losses.append(loss.detach())
    return torch.stack(losses).sum()


def run_steps(model: nn.Module, data: Iterator[Tensor], settings: Settings, ranks: Ranks) -> tuple[float, Tensor]:
    """Train. Returns the seconds that a step takes, and the experts' tokens [layers, E] in the last logged steps.

    The first step compiles, and is timed only if it is alone.
    """
    optimizer = make_optimizer(model, settings.optimizer)
    replicated = DistributedDataParallel(model) if ranks.count > 1 else model
    losses: list[Tensor] = []
    start = first_end = end = time.perf_counter()
    for step in range(1, settings.steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, settings.steps, settings.optimizer)
        losses.append(accumulate(replicated, next(data).chunk(settings.accumulation_steps)))
        norm = clip_grad_norm_(model.parameters(), settings.optimizer.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        update_balance(model)
        if step in (1, settings.steps) or step % settings.log_every == 0:
            mean = ranks.total(torch.stack(losses).mean()).item() / ranks.count
            if not math.isfinite(mean):
                raise SystemExit(f"moedist.train: the loss is {mean} by step {step}; try a lower optimizer.lr")
            losses.clear()
            end = time.perf_counter()
            first_end = end if step == 1 else first_end
            layers = balance_stats(model, reset=True, over_ranks=True).values()
            figures = f"loss {mean:.4f}  grad norm {norm:.3f}  {describe_balance(layers, settings.model.balance)}"
            ranks.say(f"step {step:>5}/{settings.steps}  {figures}  {end - start:.1f} s")
    seconds = (end - first_end) / (settings.steps - 1) if settings.steps > 1 else end - start
    return seconds, torch.stack([layer.tokens_per_expert for layer in layers])


@torch.no_grad()
def validate(model: nn.Module, data: Iterator[Tensor], ranks: Ranks) -> tuple[float, Tensor]:
    """The mean loss, and the tokens that chose each expert [layers, E], over all ranks."""
    counts: list[Tensor] = []
    hooks = [
        gate.balancer.register_forward_hook(lambda _module, args, _routing: counts.append(count_pairs(args[0])))
        for gate in named_gates(model).values()
    ]
    losses = torch.stack([model(batch) for batch in data])
    for hook in hooks:
        hook.remove()
    load = torch.stack(counts).unflatten(0, (len(losses), -1)).sum(0)
    return ranks.total(losses.mean()).item() / ranks.count, ranks.total(load)


def train(settings: Settings, corpus: tuple[Tensor, Tensor], ranks: Ranks) -> None:
    torch.manual_seed(settings.seed)
    model = LanguageModel(settings.model).to(ranks.device)
    if settings.parallel.shard_experts and ranks.count > 1:
        shard_experts(model, init_device_mesh(ranks.device.type, (ranks.count,)))
    ranks.say(
        f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters, {settings.model.recipe}\n"
        f"{ranks.count} × {ranks.device.type} over {dist.get_backend()}, {len(corpus[0]):,} bytes of training text"
    )

    sent_before = bytes_sent()
    seconds, load = run_steps(model, batches(corpus[0], settings.data, ranks, settings.seed), settings, ranks)
    sent = int(ranks.total(bytes_sent() - sent_before))
    held_out = islice(batches(corpus[1], settings.data, ranks, VALIDATION_SEED), settings.data.validation_batches)
    loss, held_out_load = validate(model.eval(), held_out, ranks)

    tokens = settings.data.batch_size * settings.data.sequence_length
    ranks.say(
        f"validation loss    {loss:.4f} nats per byte\n"
        f"tokens per second  {tokens / seconds:,.0f}\n"
        f"expert load        {describe_load(load)}\n"
        f"on held-out text   {describe_load(held_out_load)}\n"
        f"bytes on the wire  {sent:,} between ranks, {sent / (tokens * settings.steps):,.0f} per token"
    )
