"""Measurements on held-out text. They draw no random bits and count for no balancing, so they never change a run."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moedist.layer import MoE
from moedist.model.switch import set_recipe
from moedist.router.order import count_pairs
from moedist.train.model import LanguageModel
from moedist.train.ranks import Ranks


@contextlib.contextmanager
def _watching(model: nn.Module, modules: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Compiled blocks run eagerly here, since a graph would not call a hook that came after it."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), contextlib.ExitStack() as scope:
        scope.callback(model.train)
        model.eval()
        for module in modules:
            scope.enter_context(module.register_forward_hook(hook))
        yield


def validate(model: LanguageModel, batches: Iterable[Tensor], ranks: Ranks) -> tuple[float, list[list[int]]]:
    """Return the mean loss, and how many tokens chose each expert [layers, E], over all ranks."""
    counts: list[Tensor] = []
    balancers = [moe.gate.balancer for moe in model.moes]
    with _watching(model, balancers, lambda _module, args, _routing: counts.append(count_pairs(args[0]))):
        losses = torch.stack([model(batch) for batch in batches])
    load = torch.stack(counts).unflatten(0, (len(losses), -1)).sum(0)
    return ranks.total(losses.mean()).item() / ranks.count, ranks.total(load).tolist()


def quantization_errors(model: LanguageModel, batch: Tensor, ranks: Ranks) -> list[float]:
    """For each layer, its output's relative error against what the recipe bf16 gives for the same input."""
    squares = []

    def compare(moe: MoE, args: tuple[Any, ...], y: Tensor) -> None:
        recipe = moe.config.recipe
        set_recipe(moe, "bf16")
        exact = moe.forward(*args).float()
        set_recipe(moe, recipe)
        squares.append(torch.stack([(y - exact).square().sum(), exact.square().sum()]))

    with _watching(model, model.moes, compare):
        model(batch)
    errors, norms = ranks.total(torch.stack(squares)).T
    return (errors / norms.clamp_min(1e-30)).sqrt().tolist()
