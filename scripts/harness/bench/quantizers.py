"""Each fused quantizer against a device copy, beside the same work as a plain quantizer and a swizzle."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.bench.timing import as_graph, copy_rate, milliseconds
from moedist.quant import quantize
from moedist.quant.formats import FORMATS

SHAPES, GROUPS = ((262144, 2048), (65536, 7168)), 64
COLUMNS = {"grouped": True, "transpose": True, "hadamard": True, "rounding": "stochastic"}
CASES: dict[str, dict[str, Any]] = {
    "nvfp4, per row": {"outer": "row"},
    "nvfp4, per row, groups": {"outer": "row", "grouped": True},
    "nvfp4, per row, groups, stochastic": {"outer": "row", "grouped": True, "rounding": "stochastic"},
    "nvfp4, per tensor": {},
    "nvfp4, given outer scale": {"given": True},
    "nvfp4, per group": {"outer": "group", "grouped": True},
    "nvfp4, stack": {"outer": "group", "stack": True},
    "nvfp4, stack, 16×16": {"outer": "group", "stack": True, "block_rows": 16},
    "nvfp4, per row, four-over-six": {"outer": "row", "four_over_six": True},
    "nvfp4, stack, four-over-six": {"outer": "group", "stack": True, "four_over_six": True},
    "nvfp4, transposed groups": {"outer": "group", "grouped": True, "transpose": True},
    "nvfp4, Hadamard, stochastic": {"outer": "group", **COLUMNS},
    "mxfp4, groups": {"format": "mxfp4", "grouped": True},
    "mxfp4, groups, aiter": {"format": "mxfp4", "grouped": True, "layout": "aiter"},
    "mxfp4, groups, stochastic": {"format": "mxfp4", "grouped": True, "rounding": "stochastic"},
    "mxfp4, transposed groups": {"format": "mxfp4", "grouped": True, "transpose": True},
    "mxfp4, Hadamard, stochastic": {"format": "mxfp4", **COLUMNS},
}


def swizzle(scales: Tensor, layout: str) -> Tensor:
    """Lay out scales in one copy kernel. It ignores groups and ragged edges, which favours the two-step baseline."""
    scales = scales.flatten()
    scales = scales[: len(scales) // 2**14 * 2**14]
    if layout == "blocked":
        return scales.view(torch.int32).view(-1, 4, 32, 32).permute(0, 3, 2, 1).contiguous()
    return scales.view(-1, 2, 16, 8, 2, 4).permute(0, 3, 5, 2, 4, 1).contiguous()


def prepare(x: Tensor, ends: Tensor, case: dict[str, Any]) -> tuple[float, Callable[[], object], Callable[[], object]]:
    """Return the bytes that must move, with x twice if an amax is shared, and the fused and the two-step call."""
    options: dict[str, Any] = {"format": "nvfp4", "layout": "blocked"} | case
    x = x.unflatten(0, (GROUPS, -1)) if options.pop("stack", False) else x
    offsets = ends if options.pop("grouped", False) else None
    given = x.new_full((), 2e-3, dtype=torch.float32) if options.pop("given", False) else None
    format = FORMATS[options["format"]]
    reads = 2 if format.has_outer_scale and options.get("outer") != "row" and given is None else 1
    moved = x.numel() * (reads * x.itemsize + 0.5 + 1 / format.block)
    fused = partial(quantize, x, offsets=offsets, outer_scale=given, **options)
    return moved, fused, lambda: swizzle(fused(layout="plain").scales, options["layout"])


def quantizer_table() -> None:
    """Print each quantizer's time, taken from CUDA graph replays so that it is the GPU's and not the host's."""
    rate = copy_rate()
    for rows, width in SHAPES:
        x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
        ends = torch.randint(GROUPS, (rows,), device="cuda").bincount(minlength=GROUPS).cumsum(0).int()
        print(f"{f'quantize {rows} × {width}, copy {rate / 1e12:.2f} TB/s':42}{'fused':>11}{'then swizzle':>15}")
        for name, case in CASES.items():
            moved, fused, apart = prepare(x, ends, case)
            times = milliseconds({"fused": as_graph(fused), "apart": as_graph(apart)}, 10).values()
            print(f"  {name:36}", *(f"{ms * 1e3:6.0f} µs{moved / (ms * 1e-3 * rate):6.0%}" for ms in times), sep="")
