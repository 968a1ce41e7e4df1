"""Where a step's time goes: each kernel's time, and its share of its own ceiling."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from harness.bench.contenders import without_replay
from harness.bench.problem import Shape
from moedist.quant.groups import TILE_ROWS, max_tiles
from moedist.runtime.kernels.launch import Kernel

# Dense tensor-core rates of the H100 SXM and the H200, from NVIDIA's data sheet, by operand bytes.
PEAK_FLOPS = {1: 1979e12, 2: 989e12}
STEPS = 7


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "block_shape"):
        yield value.base


def _floors(step: Callable[[], object], shape: Shape, copy_rate: float) -> list[tuple[str, float]]:
    """Each Triton launch of a step, with the seconds that it must take: every argument moved once, or its FLOPs."""
    launches, run, pairs = [], Kernel.launch, shape.tokens * shape.top_k

    def record(kernel: Kernel, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        tensors, named = list(_tensors(args)), dict(zip(kernel.jit.arg_names, args, strict=False))
        # Transposed tiles have room for the worst padding, which is not traffic.
        tiles = {id(t) for t in tensors if t.shape[2:] == (TILE_ROWS,) and len(t) == max_tiles(pairs, shape.experts)}
        moved = sum(pairs * t.shape[1] * t.itemsize if id(t) in tiles else t.nbytes for t in tensors)
        flops = 2 * pairs * named["N"] * named["K"] / PEAK_FLOPS[tensors[0].itemsize] if "BM" in options else 0
        launches.append((kernel.jit.__name__, max(moved / copy_rate, flops)))
        run(kernel, grid, *args, **options)

    with mock.patch.object(Kernel, "launch", record), without_replay():
        step()
    return launches


def kernel_table(step: Callable[[], object], shape: Shape, copy_rate: float) -> list[dict[str, Any]]:
    """Time a step's kernels: a row for each of ours in launch order, then one for all of torch's own."""
    floors = _floors(step, shape, copy_rate)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    ours = [event.device_time for event in events if event.name in dict(floors)]
    rows: list[dict[str, Any]] = []
    for number, (name, floor) in enumerate(floors):
        micros = statistics.median(ours[number :: len(floors)])
        rows.append({"kernel": name.removesuffix("_kernel"), "us": micros, "share": floor * 1e6 / micros})
    rest = (sum(event.device_time for event in events) - sum(ours)) / STEPS
    return [*rows, {"kernel": f"{(len(events) - len(ours)) // STEPS} of torch's", "us": rest, "share": None}]
