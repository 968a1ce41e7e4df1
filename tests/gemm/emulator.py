"""`torch.nn.functional.scaled_grouped_mm` from its arguments alone, sharing no code with the project."""

import torch
from torch.nn.functional import ScalingType, SwizzleType

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
RECIPES = {
    torch.float8_e4m3fn: (16, [ScalingType.BlockWise1x16, ScalingType.TensorWise]),
    torch.float8_e8m0fnu: (32, [ScalingType.BlockWise1x32]),
}


def up(n, unit):
    return -(-n // unit) * unit


class Side:
    """One operand, whose rows are `matrix`'s. Each call takes the next group's scales."""

    def __init__(self, matrix, scales, recipes, swizzles):
        self.block, wanted = RECIPES[scales[0].dtype]
        assert matrix.dtype == torch.float4_e2m1fn_x2 and matrix.is_contiguous() and scales[0].is_contiguous()
        assert recipes == wanted and swizzles == [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE][: len(wanted)]
        assert scales[0].ndim == 2 and all(outer.dtype == torch.float32 for outer in scales[1:])
        codes = matrix.view(torch.uint8).cpu().long()
        self.values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]
        self.scales, self.outer, self.used = scales[0].cpu().double().flatten(), scales[1:], 0

    def scaled(self, values, group):
        rows, columns = len(values), values.shape[1] // self.block
        r, c, padded = torch.arange(rows)[:, None], torch.arange(columns), up(columns, 4)
        offsets = ((r // 128) * (padded // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        scales = self.scales[self.used + offsets].repeat_interleave(self.block, 1)
        self.used += up(rows, 128) * padded
        return values * scales * (self.outer[0][group].item() if self.outer else 1)


def scaled_grouped_mm(
    *, mat_a, mat_b, scale_a, scale_recipe_a, swizzle_a, scale_b, scale_recipe_b, swizzle_b, offs, output_dtype
):
    """In float64. What torch leaves unwritten is NaN."""
    assert offs.dtype == torch.int32 and output_dtype == torch.bfloat16 and len(offs) <= 1024
    assert all(outer.shape == offs.shape for outer in scale_a[1:] + scale_b[1:])
    a, b = Side(mat_a, scale_a, scale_recipe_a, swizzle_a), Side(mat_b.mT, scale_b, scale_recipe_b, swizzle_b)
    (m, k), n, ends = a.values.shape, b.values.shape[-2], offs.tolist()
    assert k % 32 == 0 and n % 16 == 0
    runs = [(g, slice(start, end)) for g, (start, end) in enumerate(zip([0, *ends], ends, strict=False))]
    out = torch.full((m, n) if mat_b.ndim == 3 else (len(ends), m, n), torch.nan, dtype=torch.float64)
    for g, run in runs:
        if mat_b.ndim == 3:
            assert scale_b[0].shape == (len(ends), up(n, 128) * up(k // b.block, 4))
            out[run] = a.scaled(a.values[run], g) @ b.scaled(b.values[g], g).T
        elif run.start < run.stop:
            assert run.stop % 32 == 0
            out[g] = a.scaled(a.values[:, run], g) @ b.scaled(b.values[:, run], g).T
    return out.to(mat_a.device)
