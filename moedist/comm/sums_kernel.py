"""The kernel of sums.py."""

import triton.language as tl
from torch import Tensor

from moedist.comm.layout import Packed
from moedist.comm.packing import Run
from moedist.comm.sums import Sums
from moedist.quant.formats.arithmetic_device import GAIN
from moedist.quant.formats.floats_device import decode_e4m3
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2


@kernel("first", "count")
def sum_rows_kernel(
    rows: tl.tensor, scales: tl.tensor, weights: tl.tensor, position: tl.tensor, out: tl.tensor, weights_out: tl.tensor,
    first: tl.tensor, count: tl.tensor, SLOTS: tl.constexpr, STRIDE: tl.constexpr, K: tl.constexpr,
    OUT_STRIDE: tl.constexpr, OUT_K: tl.constexpr, FLOATS_STRIDE: tl.constexpr, WEIGHTS_OUT_STRIDE: tl.constexpr,
    WEIGHTS_OUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WEIGHT_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """FLOATS_STRIDE is that of `scales` and `weights`. Without it each row has one weight, which goes to its slot."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token, live = first + index, index < count
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(SLOTS):
        row = tl.load(position + token * SLOTS + slot, live, other=-1).to(tl.int64)
        values = tl.load(rows + row * STRIDE + column, (row >= 0) & (column < K), other=0)
        if scales is not None:
            scale = tl.load(scales + row * FLOATS_STRIDE, row >= 0, other=0) * GAIN
            values = decode_e4m3(values.to(tl.int32), 0) * scale
        total += values.to(tl.float32)
    tl.store(out + token * OUT_STRIDE + column, total, live & (column < OUT_K))

    if weights is not None and tl.program_id(1) == 0:
        place = tl.arange(0, WEIGHT_COLUMNS)[None, :]
        sums = tl.zeros((ROWS, WEIGHT_COLUMNS), tl.float32)
        if FLOATS_STRIDE is None:
            pair = tl.load(position + token * SLOTS + place, live & (place < SLOTS), other=-1)
            sums += tl.load(weights + pair, pair >= 0, other=0)
        else:
            for each in tl.static_range(SLOTS):
                at = tl.load(position + token * SLOTS + each, live, other=-1).to(tl.int64)
                sums += tl.load(weights + at * FLOATS_STRIDE + place, (at >= 0) & (place < WEIGHTS_OUT), other=0)
        tl.store(weights_out + token * WEIGHTS_OUT_STRIDE + place, sums, live & (place < WEIGHTS_OUT))


def _launch(
    rows: Tensor, scales: Tensor | None, weights: Tensor | None, stride: int | None, position: Tensor, run: Run,
    out: Sums,
) -> None:  # fmt: skip
    slots, width = position.shape[1], out.values.shape[1]
    weights_stride, top_k = (0, 0) if out.weights is None else (out.weights.stride(0), out.weights.shape[1])
    columns = min(1024, next_power_of_2(width))
    step = min(32, (1024 if slots > 2 else 2048) // columns)
    sum_rows_kernel[cdiv(run[1], step), cdiv(width, columns)](
        rows, scales, weights, position, *out, *run, slots, rows.stride(0), rows.shape[1], out.values.stride(0), width,
        stride, weights_stride, top_k, step, columns, next_power_of_2(top_k),
    )  # fmt: skip


def sum_pairs(results: Tensor, d_weights: Tensor | None, position: Tensor, out: Sums) -> None:
    _launch(results, None, d_weights, None, position, (0, position.shape[0]), out)


def sum_ranks(returned: Packed, position: Tensor, run: Run, out: Sums) -> None:
    rows, weights = returned.rows, None if out.weights is None else returned.weights
    values, scales = (rows, None) if isinstance(rows, Tensor) else (rows.codes, rows.outer_scale)
    _launch(values, scales, weights, returned.data.shape[1] // 4, position, run, out)
