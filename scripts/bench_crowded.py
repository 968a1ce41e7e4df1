"""Time a layer's step while another stream holds some of the multiprocessors, as a long NCCL transfer does.

Each step is a CUDA graph replay. The kernel that holds them moves no data, so it costs no memory bandwidth.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from harness.bench.contenders import BASELINE, RECIPES, contender, problem_step
from harness.bench.problem import SHAPES, Problem
from harness.bench.timing import as_graph, hardware

TURNS = 7
# Like a block of NCCL's, this takes enough shared memory to keep a GEMM's program off its multiprocessor.
OCCUPANT = """
extern "C" __global__ void occupy(volatile int* release, int* unused) {
    __shared__ int ballast[8192];
    ballast[threadIdx.x] = threadIdx.x;
    long long deadline = clock64() + 4000000000;  // about two seconds, in case the release never comes
    if (threadIdx.x == 0) while (!*release && clock64() < deadline) __nanosleep(4000);
    __syncthreads();
    *unused = ballast[*release];
}
"""


@functools.cache
def occupant() -> tuple[Any, torch.cuda.Stream]:
    return torch.cuda._compile_kernel(OCCUPANT, "occupy"), torch.cuda.Stream()


def milliseconds(step: Callable[[], object], held: int) -> float:
    """Time the second of two steps. The first gives the occupant time to start, and the host time to run ahead."""
    (occupy, stream), (release, unused) = occupant(), torch.zeros(2, 1, dtype=torch.int32, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    release.fill_(0)  # loading a kernel at its first launch would wait for the occupant
    torch.cuda.synchronize()
    if held:
        occupy(grid=(held, 1, 1), block=(512, 1, 1), args=[release, unused], stream=stream)
    step()
    start.record()
    step()
    end.record()
    release.fill_(1)
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["dsv3-shard", "qwen3-30b"])
    parser.add_argument("--layers", nargs="+", choices=[BASELINE, *RECIPES], default=[BASELINE, "nvfp4", "bf16"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[16384, 4096])
    parser.add_argument("--held", nargs="+", type=int, default=[4, 16, 32], help="counts of multiprocessors")
    args = parser.parse_args()
    print(f"{hardware()}. The step's ms on an idle GPU, and its time over that with multiprocessors held.")
    total = torch.cuda.get_device_properties().multi_processor_count
    if not all(0 < held < total for held in args.held):
        parser.error(f"--held must be from 1 to {total - 1}")
    print(f"{'':30}{'idle':>8}" + "".join(f"{held:>7} " for held in args.held))
    print(f"{'in proportion':38}" + "".join(f"{total / (total - held):7.2f}×" for held in args.held))
    for shape, tokens in itertools.product(args.shapes, args.tokens):
        problem = Problem.random(SHAPES[shape]._replace(tokens=tokens))
        torch.compiler.reset()
        for name in args.layers:
            with ExitStack() as scope:
                step = as_graph(partial(problem_step, contender(name, problem, scope), problem))
                step()
                turns = [[milliseconds(step, held) for held in (0, *args.held)] for _ in range(TURNS)]
            idle, *times = map(statistics.median, zip(*turns, strict=True))
            label = f"{shape}, {tokens}, {name}"
            print(f"{label:30}{idle:8.2f}" + "".join(f"{time / idle:7.2f}×" for time in times), flush=True)


if __name__ == "__main__":
    main()
