"""Time a layer's forward and backward on one GPU, beside torch.compile + torch._grouped_mm in bf16."""

import argparse
import importlib
import itertools
import json
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.bench.contenders import (
    BASELINE,
    PEERS,
    RECIPES,
    Forward,
    contender,
    installed_peers,
    problem_step,
    stock_layer,
)
from harness.bench.kernel_table import kernel_table
from harness.bench.problem import MAIN_SHAPES, SHAPES, Problem
from harness.bench.timing import ROUNDS, Times, as_graph, copy_rate, hardware, step_times

# Limits on the relative error of y and of every gradient. NVFP4 rounds each of several operands by about 10%. MXFP4 and
# 16×16 blocks are coarser, and `requantize` rounds twice. Another library's top-k may break ties between bf16 logits
# differently.
ERROR_LIMITS = (
    dict.fromkeys(RECIPES, 0.35)
    | dict.fromkeys(("mxfp4", "nvidia", "requantize"), 0.45)
    | dict.fromkeys((BASELINE, *PEERS), 0.15)
    | {"bf16": 0.02}
)


def check(name: str, forward: Forward, problem: Problem) -> dict[str, float]:
    """Return the worst relative error against the eager stock layer, and this first step's time, or exit."""
    want = problem_step(partial(stock_layer, *problem.inputs, problem.shape.top_k, name in RECIPES), problem)
    start = time.perf_counter()
    pairs = zip(problem_step(forward, problem), want, strict=True)
    errors = [(got - wanted).norm(dtype=torch.float32) / wanted.norm(dtype=torch.float32) for got, wanted in pairs]
    worst, limit = torch.stack(errors).max().item(), ERROR_LIMITS[name]
    if not worst < limit:
        sys.exit(f"{name} is wrong: its relative error is {worst:.3g}, and must be under {limit}")
    return {"error": worst, "first_step_s": time.perf_counter() - start}


def memory(name: str, forward: Forward, problem: Problem) -> dict[str, float]:
    """Measure MiB beyond inputs, parameters and the reuse cache: saved for backward (without y), and at the peak."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = forward()
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    torch.autograd.grad(y, problem.inputs, problem.dy)
    weights = 0
    if name in RECIPES and not RECIPES[name].keeps_inputs and not name.endswith("reuse"):
        format, count = RECIPES[name].formats.weights, problem.gate_up.numel() + problem.down.numel()
        weights = count * format.code_bits // 8 + format.scale_columns(count)
    sizes = {
        "activations_mib": kept - weights,
        "weights_mib": weights,
        "peak_mib": torch.cuda.max_memory_allocated() - before,
    }
    return {key: size / 2**20 for key, size in sizes.items()}


def measure(problem: Problem, args: argparse.Namespace, rate: float) -> dict[str, Any]:
    torch.compiler.reset()
    with ExitStack() as scope:
        forwards = {
            name: contender(name, problem, scope) for name in dict.fromkeys([BASELINE, *args.layers, *args.kernels])
        }
        rows: dict[str, Any] = {
            name: check(name, f, problem) | memory(name, f, problem) for name, f in forwards.items()
        }
        steps = {name: partial(problem_step, forward, problem) for name, forward in forwards.items()}
        times = step_times(
            {name: as_graph(run) for name, run in steps.items()} if args.graph else steps, args.duration, args.turns
        )
        for name in args.kernels:
            rows[name]["kernels"] = kernel_table(steps[name], problem.shape, rate)
    for name, (wall, host, busy, launches) in times.items():
        rows[name] |= {"ms": wall, "host_ms": host, "busy_ms": busy, "launches": launches}
        rows[name]["speedup"] = times[BASELINE].wall / wall
    return rows


def show(layers: dict[str, Any]) -> None:
    for name, row in layers.items():
        print(
            f"  {name:13}{row['speedup']:5.2f}×  {Times(row['ms'], row['host_ms'], row['busy_ms'], row['launches'])}  "
            f"error {row['error']:.3f}  "
            f"kept {row['activations_mib']:4.0f} + {row['weights_mib']:3.0f} MiB  peak {row['peak_mib']:5.0f} MiB  "
            f"first step {row['first_step_s']:.1f} s",
            flush=True,
        )
    for name in (name for name, row in layers.items() if "kernels" in row):
        print(f"  kernels of {name}: time, and share of the copy rate or of the tensor cores' peak")
        for kernel in layers[name]["kernels"]:
            share = "" if kernel["share"] is None else f"{kernel['share']:6.0%}"
            print(f"    {kernel['kernel']:30}{kernel['us']:8.0f} µs{share}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(MAIN_SHAPES))
    parser.add_argument("--layers", nargs="+", choices=[*RECIPES, *PEERS], default=[*RECIPES, *installed_peers()])
    parser.add_argument("--tokens", nargs="+", type=int, default=[None], help="in place of each shape's own count")
    parser.add_argument("--routing", nargs="+", choices=["uniform", "skewed"], default=["uniform"])
    parser.add_argument("--graph", action="store_true", help="time every layer as a CUDA graph replay")
    parser.add_argument("--duration", type=int, default=120, help="milliseconds of each layer's turn at being timed")
    parser.add_argument("--turns", type=int, default=ROUNDS, help="more even out a host whose speed varies")
    parser.add_argument("--kernels", nargs="+", choices=RECIPES, default=[], help="print these layers' kernel tables")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--plot", type=Path, help="draw the results here; needs matplotlib")
    args = parser.parse_args()
    plot = importlib.import_module("harness.bench.plot").plot if args.plot else None

    report: dict[str, Any] = {"hardware": hardware(), "copy_rate": copy_rate(), "graph": args.graph, "cases": []}
    print(f"{report['hardware']}, copy {report['copy_rate'] / 1e12:.2f} TB/s. Kept: activations + quantized weights.")
    for name, tokens, routing in itertools.product(args.shapes, args.tokens, args.routing):
        problem = Problem.random(SHAPES[name]._replace(tokens=tokens or SHAPES[name].tokens))
        problem = problem.skewed() if routing == "skewed" else problem
        load = problem.load()
        print(f"{name}, {problem.shape.tokens} tokens, busiest expert {load.max():.2f}×, {(load == 0).sum()} empty")
        layers = measure(problem, args, report["copy_rate"])
        show(layers)
        report["cases"].append({"shape": name, **problem.shape._asdict(), "routing": routing, "layers": layers})
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")
    if plot:
        plot(report, args.plot)


if __name__ == "__main__":
    main()
