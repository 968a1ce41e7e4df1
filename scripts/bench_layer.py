"""Time a layer's forward and backward on one GPU, beside torch.compile + torch._grouped_mm in bf16."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench.contenders import BASELINE, PEERS, RECIPES, Forward, contender, installed_peers, stock_layer
from bench.kernel_table import kernel_table
from bench.problem import MAIN_SHAPES, SHAPES, Problem
from torch import Tensor
from triton import __version__ as triton_version
from triton.testing import do_bench

ROUNDS = 3
# Of y and every gradient. NVFP4 rounds six operands by about 10% each, and gradients stochastically.
ERROR_LIMITS = {"bf16": 0.02, "nvfp4": 0.4}


def step(forward: Forward, problem: Problem) -> tuple[Tensor, ...]:
    y = forward()
    return y.detach(), *torch.autograd.grad(y, problem.inputs, problem.dy)


def check(name: str, forward: Forward, problem: Problem) -> float:
    """The worst relative error against the stock layer run eagerly, with the contender's own precision of logits."""
    want = step(partial(stock_layer, *problem.inputs, problem.shape.top_k, name in RECIPES), problem)
    errors = [
        (a - b).norm(dtype=torch.float32) / b.norm(dtype=torch.float32)
        for a, b in zip(step(forward, problem), want, strict=True)
    ]
    worst = torch.stack(errors).max().item()
    # Another top-k may break ties between bf16 logits differently.
    limit = ERROR_LIMITS[name.split("-")[0]] if name in RECIPES else 0.15
    if not worst < limit:
        sys.exit(f"{name} is wrong: its relative error is {worst:.3g}, and must be under {limit}")
    return worst


def memory(forward: Forward, problem: Problem) -> dict[str, float]:
    """MiB beyond inputs and parameters: kept for backward, y aside, and at the peak, gradients included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = forward()
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    torch.autograd.grad(y, problem.inputs, problem.dy)
    return {"kept_mib": kept / 2**20, "peak_mib": (torch.cuda.max_memory_allocated() - before) / 2**20}


def milliseconds(steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Medians. Contenders take turns, so that none always meets a warmer card."""
    rounds = [
        {name: do_bench(run, 30, 120, return_mode="median") for name, run in steps.items()} for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


def copy_rate() -> float:
    """Bytes read and written per second by a device copy."""
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2e3 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median")


def measure(problem: Problem, names: list[str], tables: list[str], rate: float) -> dict[str, Any]:
    torch.compiler.reset()
    forwards = {name: contender(name, problem) for name in (BASELINE, *names)}
    rows: dict[str, Any] = {
        name: {"error": check(name, f, problem), **memory(f, problem)} for name, f in forwards.items()
    }
    steps: dict[str, Callable[[], object]] = {name: partial(step, f, problem) for name, f in forwards.items()}
    times = milliseconds(steps)
    for name, row in rows.items():
        row.update(ms=times[name], speedup=times[BASELINE] / times[name])
        print(
            f"  {name:14}{row['ms']:8.2f} ms {row['speedup']:6.2f}×   error {row['error']:.3f}   "
            f"kept {row['kept_mib']:5.0f} MiB   peak {row['peak_mib']:5.0f} MiB",
            flush=True,
        )
    for name in tables:
        print(f"  kernels of {name}: time, and share of the copy rate or of the tensor cores' peak")
        rows[name]["kernels"] = kernel_table(steps[name], problem.shape, rate)
        for kernel in rows[name]["kernels"]:
            share = "" if kernel["share"] is None else f"{kernel['share']:6.0%}"
            print(f"    {kernel['kernel']:30}{kernel['us']:8.0f} µs{share}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(MAIN_SHAPES))
    parser.add_argument("--layers", nargs="+", choices=[*RECIPES, *PEERS], default=[*RECIPES, *installed_peers()])
    parser.add_argument("--tokens", nargs="+", type=int, default=[None], help="in place of each shape's own count")
    parser.add_argument("--routing", nargs="+", choices=["uniform", "skewed"], default=["uniform"])
    parser.add_argument("--kernels", nargs="+", choices=RECIPES, default=[], help="print these layers' kernel tables")
    parser.add_argument("--json", type=Path, help="write the results here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    rate = copy_rate()
    hardware = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton_version}"
    print(f"{hardware}, copy {rate / 1e12:.2f} TB/s")
    report: dict[str, Any] = {"hardware": hardware, "copy_bytes_per_second": rate, "cases": []}
    for name, tokens, routing in ((s, t, r) for s in args.shapes for t in args.tokens for r in args.routing):
        problem = Problem.random(SHAPES[name]._replace(tokens=tokens or SHAPES[name].tokens))
        problem = problem.skewed() if routing == "skewed" else problem
        load = problem.load()
        print(f"{name}, {problem.shape.tokens} tokens, busiest expert {load.max():.2f}×, {(load == 0).sum()} empty")
        layers = measure(problem, list(dict.fromkeys(args.layers + args.kernels)), args.kernels, rate)
        report["cases"].append({"shape": name, **problem.shape._asdict(), "routing": routing, "layers": layers})
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
