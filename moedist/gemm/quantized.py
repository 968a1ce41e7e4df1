"""`grouped_mm` on two `QTensor`s."""

import torch
from torch import Tensor

from moedist.gemm.matmul import Matmul
from moedist.quant.groups import clear_tail
from moedist.quant.qtensor import QTensor


def check_operands(a: QTensor, b: QTensor) -> None:
    """Raise unless a is rows in groups and b a stack, or both are transposes with the same groups."""
    for name, value in (("a", a), ("b", b)):
        if not isinstance(value, QTensor):
            raise ValueError(f"{name} is a {type(value).__name__}; pass the result of moedist.quant.quantize")
    for name in ("device", "format", "rotated"):
        if getattr(a, name) != getattr(b, name):
            raise ValueError(f"a.{name} is {getattr(a, name)} and b.{name} {getattr(b, name)}; they must be the same")
    if a.offsets is None:
        raise ValueError("a has no groups; quantize it with offsets=")
    if a.column_groups is None:
        if len(b.shape) != 3 or b.shape[0] != len(a.offsets) or b.shape[2] != a.shape[1]:
            wanted = f"[{len(a.offsets)}, N, {a.shape[1]}]"
            raise ValueError(f"b has the shape {tuple(b.shape)}; for this a it must be {wanted}")
        return
    mine, theirs = a.column_groups.rows, None if b.column_groups is None else b.column_groups.rows
    if (
        theirs is None
        or (len(mine), mine.rows) != (len(theirs), theirs.rows)
        or (a.codes.is_cpu and not mine.ends.equal(theirs.ends))
    ):
        raise ValueError(
            "a was transposed in groups; quantize b with transpose=True, the same rows and the same offsets"
        )


def grouped_mm(a: QTensor, b: QTensor, *, matmul: str = "auto") -> Tensor:
    """A grouped GEMM with a bfloat16 result. Not differentiable.

    If a [M, K] was quantized with `offsets`, each group of its rows is multiplied by its matrix of b [G, N, K],
    transposed, to give [M, N]. Rows past the last group give zeros.

    If a and b are the transposes of [M, N] and [M, K] with the same `offsets`, each group's rows are summed over, to
    give [G, N, K]. An empty group gives zeros.
    """
    check_operands(a, b)
    cores = Matmul.on(a.device, matmul, a.number_format)
    if a.groups is None:
        return cores.k_grouped_gemm(a, b, torch.bfloat16)
    out = cores.m_grouped_gemm(a, b, torch.bfloat16)
    clear_tail(out, a.groups)
    return out
