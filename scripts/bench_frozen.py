"""Time frozen weights at generation's batch sizes on one GPU, as CUDA graph replays with the weights out of cache.

The table "host" instead times the Python of eager calls.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moedist
from harness.bench.contenders import compiled_baseline, stock_layer
from harness.bench.problem import FP4_BYTES, SHAPES
from harness.bench.timing import as_graph, hardware
from moedist.runtime.sizes import cdiv

MATRICES = (28672, 8192), (14336, 4096), (4096, 4096), (11008, 5120), (18432, 7168)
# Matrices of 50M weights or more, to which the rule for launch shapes was not fitted.
HELD_OUT = {
    "Llama-30B": [(17920, 6656), (6656, 17920)],
    "Llama-2-13B": [(13824, 5120), (5120, 13824)],
    "Llama-3-8B": [(128256, 4096)],
    "Llama-3-70B": [(10240, 8192), (8192, 28672)],
    "Llama-3.1-405B": [(16384, 16384)],
    "Qwen2.5-7B": [(18944, 3584), (3584, 18944)],
    "Qwen3-32B": [(25600, 5120), (5120, 25600)],
    "Qwen2.5-32B": [(27648, 5120), (5120, 27648)],
    "Gemma-2-9B": [(14336, 3584), (3584, 14336)],
    "Gemma-2-27B": [(36864, 4608), (4608, 36864)],
    "Yi-34B": [(7168, 7168)],
    "Phi-4": [(5120, 17920)],
}
ROTATED_BYTES = 2**28  # over five times an H100's L2 cache
REPLAYS, TURNS, INT4_GROUP = 5, 7, 128
BF16 = {"device": "cuda", "dtype": torch.bfloat16}
Call = Callable[[], Tensor]


def microseconds(contenders: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """Return the median time of one call. Each contender's calls, which read different weights, are one graph."""
    graphs = {name: as_graph(partial(_call_all, calls)) for name, calls in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(TURNS):
        for name, replay in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            replay()  # so that the GPU is busy while the others are queued
            start.record()
            for _ in range(REPLAYS):
                replay()
            end.record()
            end.synchronize()
            times[name].append(1e3 * start.elapsed_time(end) / (REPLAYS * len(contenders[name])))
    return {name: statistics.median(values) for name, values in times.items()}


def _call_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def check(got: Tensor, want: Tensor) -> None:
    if not (error := (got.float() - want).norm() / want.float().norm()) < 0.01:
        raise SystemExit(f"the frozen module is {error:.3f} from bf16 on the same weights")


def int4_weights(rows: int, columns: int) -> tuple[Tensor, int, Tensor]:
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device="cuda")
    scales = torch.rand(columns // INT4_GROUP, rows, 2, device="cuda").bfloat16()
    return torch._convert_weight_to_int4pack(codes, 8), INT4_GROUP, scales


def dense_table(matrices: Sequence[tuple[int, int]], token_counts: Sequence[int]) -> None:
    print(f"{'N × K':>14}{'M':>6}{'µs':>9}{'TB/s':>7}{'cuBLAS µs':>11}{'speed':>8}{'int4 µs':>9}{'speed':>8}")
    for rows, columns in matrices:
        copies = max(4, cdiv(ROTATED_BYTES, int(rows * columns * FP4_BYTES)))
        frozen = [moedist.W4A16Linear.from_linear(nn.Linear(columns, rows, False, **BF16)) for _ in range(copies)]
        wide = [linear.weight.dequantize(torch.bfloat16) for linear in frozen]
        int4 = [int4_weights(rows, columns) for _ in frozen]
        for tokens in token_counts:
            x = torch.randn(tokens, columns, device="cuda").bfloat16()
            check(frozen[0](x), F.linear(x, wide[0]))
            calls = {"ours": [partial(f, x) for f in frozen], "bf16": [partial(F.linear, x, w) for w in wide]}
            if tokens <= 16:
                calls["int4"] = [partial(torch._weight_int4pack_mm, x, *packed) for packed in int4]
            ours, *others = microseconds(calls).values()
            rate = rows * columns * FP4_BYTES / ours / 1e6
            speeds = "".join(f"{other:10.1f}{other / ours:7.2f}×" for other in others)
            print(f"{f'{rows} × {columns}':>14}{tokens:6}{ours:9.1f}{rate:7.2f}{speeds}")


def in_bf16(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    up, down = (weight.dequantize(torch.bfloat16) for weight in (layer.experts.gate_up_proj, layer.experts.down_proj))
    return layer.gate.weight, up, down


def layer_table(name: str, token_counts: Sequence[int], layers: int = 4) -> None:
    """Print the times of a whole frozen layer, router included. Each call has new tokens, and so other experts."""
    shape, start = SHAPES[name], torch.cuda.memory_allocated()
    frozen = [moedist.MoE(moedist.MoEConfig(*shape[1:]), "cuda", torch.bfloat16).eval()]
    before = torch.cuda.memory_allocated() - start
    moedist.freeze(frozen[0])
    after = torch.cuda.memory_allocated() - start
    print(f"{name}: {after / 2**20:.0f} MiB frozen, {before / 2**20:.0f} MiB in bf16, {after / before:.3f}×")
    frozen += [copy.deepcopy(frozen[0]) for _ in range(layers - 1)]
    wide = [in_bf16(layer) for layer in frozen]
    compiled = compiled_baseline()
    print(f"{'T':>6}{'µs':>9}{'compiled µs':>13}{'speed':>8}{'uncompiled µs':>15}{'speed':>8}")
    for tokens in token_counts:
        xs = torch.randn(16, tokens, shape.hidden, device="cuda").bfloat16().unbind()
        check(frozen[0](xs[0]), stock_layer(xs[0], *wide[0], shape.top_k, exact_gate=True))
        calls = {"ours": [partial(frozen[i % layers], x) for i, x in enumerate(xs)]}
        for label, function in (("compiled", compiled), ("uncompiled", stock_layer)):
            calls[label] = [partial(function, x, *wide[i % layers], shape.top_k) for i, x in enumerate(xs)]
        ours, *others = microseconds(calls).values()
        print(f"{tokens:6}{ours:9.1f}" + "".join(f"{other:14.1f}{other / ours:7.2f}×" for other in others))


def host_microseconds(call: Call, calls: int = 50) -> float:
    """Time the Python of one call. The calls are few enough to fit into the launch queue, so none waits."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return 1e6 * (time.perf_counter() - start) / calls


def host_table(token_counts: Sequence[int]) -> None:
    shape = SHAPES["qwen3-30b"]
    linear = nn.Linear(shape.hidden, 4096, False, **BF16)
    layer = moedist.MoE(moedist.MoEConfig(*shape[1:]), "cuda", torch.bfloat16).eval()
    moedist.freeze(layer)
    modules = {"nn.Linear": linear, "W4A16Linear": moedist.W4A16Linear.from_linear(linear), "frozen layer": layer}
    print(f"host µs of an eager call, and over nn.Linear's\n{'T':>6}" + "".join(f"{name:>18}" for name in modules))
    for tokens in token_counts:
        x = torch.randn(tokens, 1, shape.hidden, device="cuda").bfloat16()
        turns = [[host_microseconds(partial(module, x)) for module in modules.values()] for _ in range(3 * TURNS)]
        times = [statistics.median(each) for each in zip(*turns, strict=True)]
        print(f"{tokens:6}" + "".join(f"{each:10.1f}{each / times[0]:7.2f}×" for each in times))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", nargs="+", choices=["dense", "held-out", "host", *SHAPES], default=["dense", "qwen3-30b", "host"]
    )
    parser.add_argument("--tokens", nargs="+", type=int, help="each table has its own default")
    args = parser.parse_args()
    print(hardware())
    for table in args.tables:
        if table == "dense":
            dense_table(MATRICES, args.tokens or (1, 8, 16, 32, 64))
        elif table == "held-out":
            dense_table([matrix for model in HELD_OUT.values() for matrix in model], args.tokens or (1, 8, 13, 16))
        elif table == "host":
            host_table(args.tokens or (1, 8, 64))
        else:
            layer_table(table, args.tokens or (1, 8, 64))


if __name__ == "__main__":
    main()
