"""`quantize`, the public entry: checks its arguments, finds any shared amax and encodes."""

import torch
from torch import Tensor

from moedist.quant.columns import Columns, columns_amax, quantize_columns
from moedist.quant.formats import FORMATS, NVFP4, NVFP4_4OVER6, ROUNDINGS, Format
from moedist.quant.formats.arithmetic import SCALE_CARRIES
from moedist.quant.formats.layout import LAYOUTS
from moedist.quant.formats.rounding import draw_seed
from moedist.quant.groups import Groups, make_groups
from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs
from moedist.quant.qtensor import QTensor
from moedist.quant.rows import amax_per_group, overall, quantize_rows
from moedist.runtime.checks import FLOAT_DTYPES, check_choice, check_multiple, check_tensor


def quantize(
    x: Tensor,
    format: str,
    *,
    outer: str | None = None,
    block_rows: int = 1,
    offsets: Tensor | None = None,
    layout: str = "plain",
    rounding: str = "nearest",
    scale_rounding: str | None = None,
    outer_scale: Tensor | None = None,
    transpose: bool = False,
    hadamard: bool = False,
    four_over_six: bool = False,
) -> QTensor:
    """Quantize a matrix [N, K] or a stack [..., N, K] along K, with no host sync.

    format: "nvfp4" or "mxfp4".
    outer: NVFP4's outer scale, or global scale, is per "tensor" (the default), "row" or "group". A stack's groups are
        its matrices.
    block_rows: 1, or 16 for NVFP4's 16×16 blocks.
    offsets: int32 group ends along a matrix's rows. Rows past the last are ignored and come out as zeros. Ends that
        fall or overrun raise on the CPU, and are clamped on a GPU.
    layout: of the scales, "plain", "blocked" (NVIDIA's) or "aiter" (AMD's).
    rounding: "nearest", or "stochastic" with bits from torch's generator, mixed with the rank.
    scale_rounding: of MXFP4's scales, "rceil" (the default), "even" or "floor".
    outer_scale: float32 D, shaped as `outer` says, in place of the one from the amax. Values beyond 2688·D saturate.
    transpose: quantize along N instead, and give the transpose. Each group is padded with zeros to a multiple of 32.
    hadamard: with `transpose`, rotate each run of 16 rows first.
    four_over_six: map each NVFP4 block's largest magnitude to 4 where that has less squared error than mapping it to 6.
    """
    check_choice("format", format, [name for name, each in FORMATS.items() if each.is_fp4 and each == each.stored])
    target = FORMATS[format]
    _check_options(target, outer, block_rows, layout, rounding, scale_rounding, outer_scale, transpose, hadamard)
    _check_four_over_six(four_over_six, target, rounding, transpose)
    target = NVFP4_4OVER6 if four_over_six else target
    per = (outer or "tensor") if target.has_outer_scale else None
    _check_shape(x, target, per, block_rows, offsets is not None, transpose)
    groups = None if offsets is None else _groups(offsets, x)
    x, outputs = x.detach().contiguous(), Outputs(layout, None, target, scale_rounding or "rceil")
    columns = Columns(x, groups, None, hadamard)

    scales: Outer | None
    if per is None:
        scales = Outer()
    elif outer_scale is not None:
        scales = _given(outer_scale, per, x, groups, target)
    elif per == "row":
        scales = None  # the kernel finds each row's amax as it goes
    else:
        amax = columns_amax(columns) if hadamard else amax_per_group(x, groups)
        scales = Outer.of(amax if per == "group" else overall(amax), target)

    seed = draw_seed(x.device, rounding == "stochastic")
    if transpose and scales is not None:
        return quantize_columns(columns, outputs, scales, seed, block_rows)
    return quantize_rows(x, outputs, groups, scales, seed, block_rows).packed


def _check_options(
    format: Format, outer: str | None, block_rows: int, layout: str, rounding: str, scale_rounding: str | None,
    outer_scale: Tensor | None, transpose: bool, hadamard: bool,
) -> None:  # fmt: skip
    check_choice("outer", outer, (None, "tensor", "row", "group"))
    check_choice("block_rows", block_rows, (1, 16))
    check_choice("layout", layout, LAYOUTS)
    check_choice("rounding", rounding, ROUNDINGS)
    check_choice("scale_rounding", scale_rounding, (None, *SCALE_CARRIES))
    check_choice("transpose", transpose, (False, True))
    check_choice("hadamard", hadamard, (False, True))
    name = format.name.upper()
    if not format.power_of_two_scales and scale_rounding is not None:
        raise ValueError(
            f"scale_rounding={scale_rounding!r} is for 'mxfp4'; {name}'s scales round to nearest, so use None"
        )
    if not format.has_outer_scale and (outer is not None or outer_scale is not None):
        given = "outer_scale" if outer is None else f"outer={outer!r}"
        raise ValueError(f"{format.name!r} has no outer scale; leave out {given}")
    if block_rows not in (1, format.block):
        raise ValueError(f"block_rows={block_rows} is for 'nvfp4'; {name}'s blocks are 1×{format.block}, so use 1")
    if hadamard and not transpose:
        raise ValueError("hadamard=True rotates runs of rows, which needs transpose=True")
    if transpose and outer == "row":
        raise ValueError("outer='row' cannot go with transpose=True; use 'tensor' or 'group'")


def _check_four_over_six(wanted: bool, format: Format, rounding: str, transpose: bool) -> None:
    check_choice("four_over_six", wanted, (False, True))
    conflicts = {f"format={format.name!r}": format != NVFP4, "rounding='stochastic'": rounding != "nearest"}
    for option, given in (conflicts | {"transpose=True": transpose}).items():
        if wanted and given:
            raise ValueError(f"four_over_six=True cannot go with {option}; it is for 'nvfp4' rows, rounded to nearest")


def _check_shape(x: Tensor, format: Format, per: str | None, block_rows: int, grouped: bool, transpose: bool) -> None:
    if not isinstance(x, Tensor):
        raise ValueError(f"x is a {type(x).__name__}; it must be a tensor [N, K] or [..., N, K]")
    check_choice("x.dtype", x.dtype, FLOAT_DTYPES)
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(f"x has the shape {tuple(x.shape)}; it must be [N, K] or [..., N, K], with K above 0")
    along, across = (-2, -1) if transpose else (-1, -2)
    if not (transpose and grouped):
        check_multiple(f"x.shape[{along}]", x.shape[along], format.block, f"for {format.name.upper()} blocks")
    check_multiple(f"x.shape[{across}]", x.shape[across], block_rows, f"for block_rows={block_rows}")
    if block_rows > 1 and (per == "row" or grouped):
        raise ValueError("block_rows=16 shares scales between rows; use it without outer='row' and without offsets")
    if per == "group" and not grouped and x.ndim == 2:
        raise ValueError("outer='group' needs groups; pass offsets, or x as a stack [G, N, K]")


def _given(outer_scale: Tensor, per: str, x: Tensor, groups: Groups | None, format: Format) -> Outer:
    shapes = {"tensor": (), "row": x.shape[:-1], "group": x.shape[:-2] if groups is None else (len(groups),)}
    if per == "tensor" and isinstance(outer_scale, Tensor) and outer_scale.numel() == 1:
        outer_scale = outer_scale.reshape(())
    check_tensor(f"outer_scale, for outer={per!r},", outer_scale, torch.float32, shapes[per], x.device)
    if outer_scale.is_cpu:
        used = outer_scale[: int(groups.ends[-1])] if per == "row" and groups is not None else outer_scale
        if not (valid := (used > 0) & used.isfinite()).all():
            raise ValueError(f"outer_scale holds {used[~valid][0].item()}; every value must be positive and finite")
    return Outer.given(per, outer_scale.detach(), format)


def _groups(offsets: Tensor, x: Tensor) -> Groups:
    if x.ndim != 2:
        raise ValueError(f"offsets group the rows of a matrix, but x has the shape {tuple(x.shape)}; pass x as [N, K]")
    if not isinstance(offsets, Tensor):
        raise ValueError(f"offsets is a {type(offsets).__name__}; it must be an int32 tensor of group ends")
    if offsets.dtype != torch.int32 or offsets.ndim != 1 or len(offsets) == 0 or offsets.device != x.device:
        raise ValueError(
            f"offsets is {offsets.dtype} {tuple(offsets.shape)} on {offsets.device}; "
            f"it must be torch.int32 [G] on {x.device}, with G at least 1"
        )
    groups = make_groups(offsets.contiguous(), len(x))
    if offsets.is_cpu and not torch.equal(groups.ends, offsets):
        raise ValueError(f"offsets={offsets.tolist()} must be group ends that never fall, from 0 to {len(x)}")
    return groups
