"""An activation that has no kernel, and so runs as a torch function.

Its values then pass through the kernels of the identity activation, which put them in the form that a backend needs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moedist.experts.activation.plain import widen
from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand

Function = Callable[[Tensor], Tensor]
Activation = str | Function  # a name in `config.ACTIVATIONS`, or a function that maps each row of z by itself
IDENTITY = "identity"


class Watched:
    """A function that `forward` runs like any other, while it keeps the largest magnitude of its results in `amax`."""

    def __init__(self, function: Function, amax: Tensor):
        self.function, self.amax = function, amax

    def __call__(self, z: Tensor) -> Tensor:
        return self.function(z)


def forward(function: Function, z: Tensor, groups: Groups) -> Tensor:
    h = function(z.clone()).to(z.dtype).contiguous()  # a copy, since the function may work in place
    if isinstance(function, Watched):
        function.amax = raised_to(function.amax, groups.without_tail(h))
    return h


def raised_to(amax: Tensor, values: Tensor) -> Tensor:
    """The larger of `amax` and the largest magnitude among `values`, or NaN if either has one."""
    return amax.to(values.device).maximum(values.detach().abs().amax().float()) if values.numel() else amax


def backward(function: Function, z: Operand, dh: Tensor) -> tuple[Tensor, Tensor]:
    """Recompute h from z as it was saved for backward, and return h and dz."""
    with torch.enable_grad():
        leaf = widen(z).to(dh.dtype).detach().requires_grad_()
        h = function(leaf.clone()).to(dh.dtype)
        (dz,) = torch.autograd.grad(h, leaf, dh)
    return h.detach().contiguous(), dz.contiguous()
