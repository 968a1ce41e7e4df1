"""`quantize`, the public entry: checks its arguments, finds the shared amax and encodes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.checks import FLOAT_DTYPES, check_choice, check_multiple
from moedist.quant import nvfp4
from moedist.quant.encode import encode, row_amax
from moedist.quant.encoded import Outputs
from moedist.quant.groups import Groups, clear_tail, group_amax, make_groups
from moedist.quant.layout import LAYOUTS
from moedist.quant.noise import draw_seed
from moedist.quant.qtensor import QTensor
from moedist.recipe import ROUNDINGS


def _shared_amax(x: Tensor, outer: str, groups: Groups | None = None) -> Tensor | None:
    """The amax of the tensor [] or of each group or matrix. None for "row", which `encode` finds by itself."""
    if outer == "row":
        return None
    rows = row_amax(x)
    if groups is not None:
        amax = group_amax(rows, groups)
    else:
        amax = rows.amax(-1) if rows.shape[-1] else rows.new_zeros(rows.shape[:-1])
    return amax if outer == "group" else F.pad(amax.flatten(), (0, 1)).amax()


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
) -> QTensor:
    """Quantize a matrix [N, K] or a stack [..., N, K] along K, with no host sync.

    format: "nvfp4".
    outer: one outer scale per "tensor" (the default), "row" or "group". A stack's groups are its matrices.
    block_rows: 1 for 1×16 blocks, 16 for 16×16.
    offsets: int32 group ends along a matrix's rows. Rows past the last are ignored and come out as zeros. Ends that
        fall or overrun raise on the CPU, and are clamped on a GPU.
    layout: of the scales, "plain" or "blocked" (128×4 atoms, each group padded to 128 rows).
    rounding: "nearest", or "stochastic" with bits from torch's generator, mixed with the rank.
    scale_rounding: None, since NVFP4 scales always round to nearest.
    """
    outer = "tensor" if outer is None else outer
    check_choice("format", format, ("nvfp4",))
    check_choice("outer", outer, ("tensor", "row", "group"))
    check_choice("block_rows", block_rows, (1, 16))
    check_choice("layout", layout, LAYOUTS)
    check_choice("rounding", rounding, ROUNDINGS)
    check_choice("scale_rounding", scale_rounding, (None,))
    check_choice("x.dtype", x.dtype, FLOAT_DTYPES)
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(f"x has the shape {tuple(x.shape)}; it must be [N, K] or [..., N, K], with K at least 16")
    check_multiple("x.shape[-1]", x.shape[-1], nvfp4.BLOCK, "for NVFP4 blocks")
    check_multiple("x.shape[-2]", x.shape[-2], block_rows, f"for block_rows={block_rows}")
    if block_rows > 1 and (outer == "row" or offsets is not None):
        raise ValueError("block_rows=16 shares scales between rows; use it without outer='row' and without offsets")
    if outer == "group" and offsets is None and x.ndim == 2:
        raise ValueError("outer='group' needs groups; pass offsets, or x as a stack [G, N, K]")

    groups = None if offsets is None else _groups(offsets, x)
    x = x.detach().contiguous()
    seed = draw_seed(x.device) if rounding == "stochastic" else None
    q = encode(x, Outputs(layout), groups, _shared_amax(x, outer, groups), seed, block_rows).packed
    if groups is not None:
        clear_tail(q.codes, groups)
        if layout == "plain":
            clear_tail(q.scales, groups)
        if outer == "row":
            clear_tail(q.outer_scale, groups)
    return q
