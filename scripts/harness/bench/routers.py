"""The router beside the same rule in `torch.compile`, timed as CUDA graph replays: both are shorter than a launch."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from harness.bench.timing import ROUNDS
from moedist import RouterConfig
from moedist.router import bitmap_to_bytemap, fused_topk_with_score_function, route

TOKENS, TOP_K, GROUPS, WINNERS = 16384, 8, 8, 4
Rule = Callable[[Tensor], tuple[Tensor, Tensor]]


def _dense(like: Tensor, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    probs = torch.zeros_like(like).scatter(1, index, weights)
    return probs, torch.zeros_like(like, dtype=torch.bool).scatter(1, index, True)


def softmax_rule(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, index = logits.topk(TOP_K)
    return _dense(logits, index, best.softmax(-1))


def grouped_sigmoid_rule(logits: Tensor) -> tuple[Tensor, Tensor]:
    runs = logits.sigmoid().unflatten(1, (GROUPS, -1))
    totals = runs.topk(TOP_K // WINNERS).values.sum(-1)
    won = torch.zeros_like(totals, dtype=torch.bool).scatter(1, totals.topk(WINNERS).indices, True)
    best, index = runs.masked_fill(~won[..., None], -torch.inf).flatten(1).topk(TOP_K)
    return _dense(logits, index, best / best.sum(-1, keepdim=True))


CASES: dict[str, tuple[int, Rule, RouterConfig]] = {
    "softmax": (128, softmax_rule, RouterConfig()),
    "grouped sigmoid": (
        256,
        grouped_sigmoid_rule,
        RouterConfig(score_function="sigmoid", num_groups=GROUPS, group_topk=WINNERS),
    ),
}


def router_table() -> None:
    """Print the routers' times. The baseline writes dense probabilities and a bytemap, as TransformerEngine's does."""
    torch.manual_seed(0)
    for name, (experts, rule, config) in CASES.items():
        logits = torch.randn(TOKENS, experts, device="cuda")
        options = TOP_K, False, config.num_groups, config.group_topk, None, config.score_function, None
        steps: dict[str, Callable[[], object]] = {
            "torch.compile": partial(torch.compile(rule, dynamic=False), logits),
            "route": partial(route, logits, TOP_K, config),
            "fused_topk_with_score_function": partial(fused_topk_with_score_function, logits, *options),
        }
        (probs, chosen), routing = rule(logits), route(logits, TOP_K, config)
        agree = (bitmap_to_bytemap(routing.bitmap, experts) == chosen).all(1)  # a near tie may round either way
        if agree.float().mean() < 0.999:
            raise SystemExit(f"{name}: route chose other experts than the baseline in {int((~agree).sum())} rows")
        torch.testing.assert_close(routing.weights[agree], probs[chosen].view(TOKENS, TOP_K)[agree])
        rounds = [
            {who: do_bench_cudagraph(run, 20, return_mode="median") for who, run in steps.items()}
            for _ in range(ROUNDS)
        ]
        times = {who: statistics.median(times[who] for times in rounds) for who in steps}
        print(f"router, {name}: T={TOKENS}, E={experts}, k={TOP_K}")
        for who, time in times.items():
            print(f"  {who:36}{time * 1e3:6.1f} µs{times['torch.compile'] / time:6.1f}×")
