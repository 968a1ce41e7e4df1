"""The activation's two steps, by a flow's kernels if it has a name, and around them if it is a torch function.

A function's values pass through the kernels of "identity", which put them in the form that the flow needs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moedist.backend import without_autocast
from moedist.experts.activation import widen
from moedist.experts.flows.base import Flow, Hidden, Pairs
from moedist.quant.encoded import Operand

Activation = str | Callable[[Tensor], Tensor]


def activate(flow: Flow, z: Tensor, pairs: Pairs, activation: Activation) -> Any:
    if isinstance(activation, str):
        return flow.activate(z, pairs, activation)
    with without_autocast(z.device):
        h = activation(z.clone())  # it may work in place
    return flow.activate(h.to(z.dtype).contiguous(), pairs, "identity")


def activate_backward(flow: Flow, z: Operand, dh: Tensor, pairs: Pairs, activation: Activation) -> Hidden:
    if isinstance(activation, str):
        return flow.activate_backward(z, dh, pairs, activation)
    with torch.enable_grad(), without_autocast(dh.device):
        leaf = widen(z).to(dh.dtype).detach().requires_grad_()
        h = activation(leaf.clone()).to(dh.dtype)
        dz = torch.autograd.grad(h, leaf, dh)[0].contiguous()
    of_h = flow.activate_backward(Operand(h.detach().contiguous()), dh, pairs, "identity")
    return flow.activate_backward(Operand(dz), dz, pairs, "identity")._replace(h=of_h.h, d_weights=of_h.d_weights)
