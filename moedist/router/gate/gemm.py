"""The gate's three matrix products, each with float32's accuracy whatever the dtypes of its operands."""

from typing import Literal

import torch
from torch import Tensor

from moedist.runtime.kernels import with_kernel
from moedist.runtime.precision import float32_mm

# x · Wᵀ, d_logits · W and d_logitsᵀ · x. The tokens are the rows of the first two, and the sum of the last.
Product = Literal["logits", "dgrad", "wgrad"]


def empty_product(a: Tensor, b: Tensor, dtype: torch.dtype, product: Product) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=dtype)


@with_kernel(empty_product)
def gate_gemm(a: Tensor, b: Tensor, dtype: torch.dtype, product: Product) -> Tensor:
    """a [M, K] · b [K, N] in float32, rounded once to `dtype`, even under autocast or with TF32 allowed.

    Each operand is float32, bf16 or fp16, with any strides. `product` tells the kernel which size counts the tokens,
    and so may change without a new compilation. In the kernel a token's row does not depend on the rest of its batch.
    """
    return float32_mm(a.float(), b.float()).to(dtype)
