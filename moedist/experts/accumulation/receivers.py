"""Tensors that only carry a gradient to a parameter, in the parameter's `grad_dtype`.

Autograd rounds the gradient of a view to the view's dtype, so a bf16 weight's views would round a float32 sum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moedist.experts.accumulation.held_grad import grad_dtype_of
from moedist.experts.replicas import Reduction, local_part


class _Receiver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return parameter.new_empty_strided(parameter.shape, [0] * parameter.ndim, dtype=grad_dtype_of(parameter))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


def receiver(parameter: Tensor, reduction: Reduction) -> Tensor:
    """A tensor without values in the shape of this rank's part of the parameter."""
    if isinstance(parameter, DTensor):
        return local_part(parameter, reduction, grad_dtype_of(parameter))
    return _Receiver.apply(parameter)
