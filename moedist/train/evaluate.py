"""Measurements on held-out text. They draw no random bits and count for no balancing, so they never change a run."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moedist.experts.state import expert_layers, state_of
from moedist.model.routers import named_routers
from moedist.model.switch import set_recipe
from moedist.router.gate import Gate
from moedist.router.order import count_pairs
from moedist.router.routing import Routing
from moedist.train.models.causal_lm import CausalLM
from moedist.train.ranks import Ranks


@contextlib.contextmanager
def _watching(model: nn.Module, device: torch.device) -> Iterator[contextlib.ExitStack]:
    """Yield a scope for hooks. Compiled blocks run eagerly in it, since a graph would not call a later hook."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), contextlib.ExitStack() as scope:
        scope.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        scope.callback(model.train)
        model.eval()
        yield scope


def validate(model: CausalLM, batches: Iterable[Tensor], ranks: Ranks) -> tuple[float, list[list[int]]]:
    """Return the mean loss, and how many tokens chose each expert in each layer, over all ranks."""
    counts: list[Tensor] = []

    def count(number: int, routing: Routing) -> Routing:
        counts[number] += count_pairs(routing)
        return routing

    with _watching(model, ranks.device) as scope:
        for number, router in enumerate(named_routers(model.module).values()):
            note = partial(count, number)
            if isinstance(router, Gate):  # before any tokens are dropped
                experts = router.config.num_experts
                scope.enter_context(router.balancer.register_forward_pre_hook(partial(_before_balancer, note)))
            else:
                experts, router.given.listener = router.given.load.num_experts, partial(_listen, note)
                scope.callback(setattr, router.given, "listener", None)
            counts.append(torch.zeros(experts, dtype=torch.int64, device=ranks.device))
        losses = torch.stack([model.loss(batch) for batch in batches])
    load = ranks.total(torch.cat(counts)).split([len(each) for each in counts])
    return ranks.total(losses.mean()).item() / ranks.count, [each.tolist() for each in load]


def _before_balancer(note: Any, _: nn.Module, args: tuple[Any, ...]) -> None:
    note(args[0])


def _listen(note: Any, _x: Tensor, routing: Routing, _index: object) -> Routing:
    return note(routing)


def quantization_errors(model: CausalLM, batch: Tensor, ranks: Ranks) -> list[float]:
    """For each layer, its output's relative error against what the recipe bf16 gives for the same input."""
    squares = torch.zeros(len(model.layers), 2, device=ranks.device)

    def compare(number: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> None:
        recipe = state_of(expert_layers(layer)[0]).config.recipe
        set_recipe(layer, "bf16")
        exact = layer.forward(*args, **kwargs).float()
        set_recipe(layer, recipe)
        squares[number] += torch.stack([(y - exact).square().sum(), exact.square().sum()])

    with _watching(model, ranks.device) as scope:
        for number, layer in enumerate(model.layers):
            scope.enter_context(layer.register_forward_hook(partial(compare, number), with_kwargs=True))
        model.loss(batch)
    errors, norms = ranks.total(squares).T
    return (errors / norms.clamp_min(1e-30)).sqrt().tolist()
