"""Time steps whose token count is drawn anew each time, beside steps at the mean count, on one GPU.

It also counts what the varying steps compile and record, and compares the peak memory with and without replay.
"""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
import triton

from harness.bench.contenders import RECIPES, WITHOUT_REUSE, layer_step, our_layer, without_replay
from harness.bench.one_of_many import first_of, sharded_layer
from harness.bench.problem import SHAPES, Problem
from harness.bench.timing import hardware, step_times
from moedist import MoE
from moedist.runtime.replay.cache import RECORDINGS

STEPS = 200  # of each turn


def next_step(layer: MoE, problem: Problem, counts: Iterator[int]) -> None:
    tokens = next(counts)
    layer_step(layer, problem.x.detach()[:tokens].requires_grad_(), problem.dy[:tokens])


def peak_mib(step: Callable[[], object]) -> float:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def measure(layer: MoE, problem: Problem, low: int, high: int) -> None:
    mean, draw = (low + high) // 2, random.Random(0)
    # Each count is followed by its mirror image, so that any run of steps has the same mean.
    drawn = (
        count for _ in itertools.count() for first in [draw.randint(low, high)] for count in (first, low + high - first)
    )
    fixed, varying = (partial(next_step, layer, problem, counts) for counts in (itertools.repeat(mean), drawn))
    fixed()
    compiled, recordings = [], sum(map(len, RECORDINGS.values()))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **kernel: compiled.append(kernel["repr"])
        for _ in range(STEPS):
            varying()
        times = step_times({"fixed": fixed, "varying": varying}, 300)
    for name, time in times.items():
        print(f"  {name:9}{time.wall / times['fixed'].wall:5.2f}×  {time}")
    added = sum(map(len, RECORDINGS.values())) - recordings
    print(f"  after the first step: {len(compiled)} kernels compiled, {added} recordings made")
    replayed = peak_mib(fixed)
    with without_replay():
        plain = peak_mib(fixed)
        print(f"  without replay: {step_times({'fixed': fixed})['fixed']}")
    print(f"  peak {replayed:.0f} MiB, and {plain:.0f} MiB without replay", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--tokens", nargs=2, type=int, default=[2000, 6000], metavar=("LEAST", "MOST"))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 8], help="one of several leaves out the wire")
    parser.add_argument("--layers", nargs="+", choices=WITHOUT_REUSE, default=["nvfp4", "bf16"])
    args = parser.parse_args()
    print(hardware())
    problem = Problem.random(SHAPES[args.shape]._replace(tokens=args.tokens[1]))
    for ranks, name in itertools.product(args.ranks, args.layers):
        print(f"{args.shape}, {name}, one rank of {ranks}, {args.tokens[0]} to {args.tokens[1]} tokens")
        with ExitStack() as scope:
            if ranks == 1:
                layer = our_layer(RECIPES[name], problem)
            else:
                layer = sharded_layer(problem.shape, RECIPES[name], scope.enter_context(first_of(ranks)))
            measure(layer, problem, *args.tokens)


if __name__ == "__main__":
    main()
