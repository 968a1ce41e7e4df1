"""Time one rank's share of an expert-parallel step on one GPU. It leaves out the wire: each all-to-all is a local copy.

The baseline is torch.compile + torch._grouped_mm in bf16 on as many experts and pairs, and exchanges nothing.
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from harness.bench.contenders import BASELINE, RECIPES, contender, layer_step, problem_step, with_reuse
from harness.bench.one_of_many import first_of, sharded_layer
from harness.bench.problem import SHAPES, Problem, Shape
from harness.bench.timing import ROUNDS, hardware, step_times

MODELS = {"qwen3-30b": (SHAPES["qwen3-30b"], 8), "dsv3": (Shape(4096, 7168, 2048, 256, 8), 32)}


def measure(shape: Shape, ranks: int, args: argparse.Namespace) -> None:
    torch.compiler.reset()
    problem = Problem.random(shape._replace(experts=shape.experts // ranks))
    with first_of(ranks) as mesh, ExitStack() as scope:
        steps: dict[str, Callable[[], object]] = {
            BASELINE: partial(problem_step, contender(BASELINE, problem, scope), problem)
        }
        for name in args.layers:
            layer = with_reuse(name, sharded_layer(shape, RECIPES[name], mesh), scope)
            steps[name] = partial(layer_step, layer, problem.x, problem.dy)
        times = step_times(steps, args.duration, args.turns)
    for name, time in times.items():
        print(f"  {name:13}{times[BASELINE].wall / time.wall:5.2f}×  {time}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", type=int, help="by default 8 for qwen3-30b and 32 for dsv3")
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096, 16384], help="of one rank")
    parser.add_argument("--layers", nargs="+", choices=RECIPES, default=["nvfp4", "nvfp4-reuse", "bf16"])
    parser.add_argument("--duration", type=int, default=120, help="milliseconds of each layer's turn at being timed")
    parser.add_argument("--turns", type=int, default=ROUNDS, help="more even out a host whose speed varies")
    args = parser.parse_args()
    print(f"{hardware()}. No time on the wire is counted.")
    for name in args.shapes:
        shape, ranks = MODELS[name][0], args.ranks or MODELS[name][1]
        if ranks < 2 or shape.experts % ranks or shape.experts // ranks < shape.top_k:
            parser.error(
                f"--ranks must be at least 2, and give each rank an equal share of {shape.top_k} experts or more"
            )
        for tokens in args.tokens:
            print(f"{name}, one rank of {ranks}, {tokens} tokens")
            measure(shape._replace(tokens=tokens), ranks, args)


if __name__ == "__main__":
    main()
