"""Two `QTensor`s as the arguments of `torch.nn.functional.scaled_grouped_mm`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from moedist.gemm.quantized import check_operands
from moedist.quant.qtensor import QTensor
from moedist.runtime.checks import check_multiple
from moedist.runtime.sizes import round_up

MAX_GROUPS = 1024


def _scale_arguments(q: QTensor, side: str, groups: int) -> dict[str, Any]:
    scales = q.scales
    if q.groups is not None:
        scales = scales.view(-1, round_up(q.shape[1] // q.number_format.block, 4))
    elif q.column_groups is not None:
        scales = scales.view(round_up(q.shape[0], 128), -1)
    lists: tuple[list[Any], ...]
    if q.number_format.power_of_two_scales or q.outer_scale is None:
        lists = [scales.view(torch.float8_e8m0fnu)], [ScalingType.BlockWise1x32], [SwizzleType.SWIZZLE_32_4_4]
    else:
        outer = q.outer_scale.new_ones(groups) if q.outer == "row" else q.outer_scale.expand(groups).contiguous()
        lists = (
            [scales.view(torch.float8_e4m3fn), outer],
            [ScalingType.BlockWise1x16, ScalingType.TensorWise],
            [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE],
        )
    return dict(zip((f"scale_{side}", f"scale_recipe_{side}", f"swizzle_{side}"), lists, strict=True))


def scaled_grouped_mm_arguments(a: QTensor, b: QTensor) -> tuple[dict[str, Any], Tensor | None]:
    """The keyword arguments for the product that `grouped_mm(a, b)` gives, and a factor for its result, or None.

    Codes and scales are views, and must have the layout "blocked". torch has no outer scale per row, so a's is returned
    as the factor [M, 1]. torch writes neither the rows past the last group nor an empty group's sum.

    torch's kernel runs only on compute capability 10.x. On other GPUs, 12.x among them, use `grouped_mm`.
    """
    check_operands(a, b)
    assert a.offsets is not None
    for name, q in (("a", a), ("b", b)):
        if q.layout != "blocked":
            raise ValueError(f"{name} has the layout {q.layout!r}; torch reads only layout='blocked'")
    if b.outer == "row":
        raise ValueError("b has an outer scale per row, which torch cannot apply; use outer='group' or 'tensor'")
    if (groups := len(a.offsets)) > MAX_GROUPS:
        raise ValueError(f"a has {groups} groups; torch takes at most {MAX_GROUPS}")
    check_multiple("K", a.shape[-1], 32, "for torch")
    check_multiple("N", b.shape[-2], 16, "for torch")
    arguments = {
        "mat_a": a.codes.view(torch.float4_e2m1fn_x2),
        "mat_b": b.codes.view(torch.float4_e2m1fn_x2).mT,
        **_scale_arguments(a, "a", groups),
        **_scale_arguments(b, "b", groups),
        "offs": a.offsets,
        "output_dtype": torch.bfloat16,
    }
    factor = a.outer_scale if a.number_format.has_outer_scale and a.outer == "row" else None
    return arguments, None if factor is None else factor[:, None]
