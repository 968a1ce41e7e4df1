"""An activation that has no kernel, and so runs as a torch function.

Its values then pass through the kernels of the identity activation, which put them in the form that a backend needs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moedist.experts.activation.plain import widen
from moedist.quant.outputs import Operand

Function = Callable[[Tensor], Tensor]
Activation = str | Function  # a name in `config.ACTIVATIONS`, or a function that maps each row of z by itself
IDENTITY = "identity"


def forward(function: Function, z: Tensor) -> Tensor:
    return function(z.clone()).to(z.dtype).contiguous()  # a copy, since the function may work in place


def backward(function: Function, z: Operand, dh: Tensor) -> tuple[Tensor, Tensor]:
    """Recompute h from z as it was saved for backward, and return h and dz."""
    with torch.enable_grad():
        leaf = widen(z).to(dh.dtype).detach().requires_grad_()
        h = function(leaf.clone()).to(dh.dtype)
        (dz,) = torch.autograd.grad(h, leaf, dh)
    return h.detach().contiguous(), dz.contiguous()
