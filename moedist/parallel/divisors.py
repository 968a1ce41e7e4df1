"""Checking the scale of sharded experts' gradients before a step, since a compiled forward cannot do that itself.

The checks are those of experts/divisor.py.
"""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.experts import divisor
from moedist.experts.state import expert_layers, state_of
from moedist.layer import LIVE_LAYERS, MoE


def check_divisors(held: set[Tensor]) -> None:
    """Raise if these parameters include sharded experts whose gradients are not scaled as the others are.

    A checkpoint makes an optimizer's state by a step before any forward, when nothing is known of the tokens yet.
    """
    live = [block for block in LIVE_LAYERS if isinstance(block, MoE)] if divisor.COMPILED_GROUPS else []
    blocks = {layer: block for block in live for layer in expert_layers(block.experts)}
    for layer in dict.fromkeys([*divisor.SURROUNDINGS, *blocks]):  # in an order that all ranks have, then copies
        if state_of(layer).ranks and any(each in held and each.grad is not None for each in layer.parameters()):
            around = divisor.surroundings_of(layer)
            if layer in blocks and around.model() is not None and not (around.compared or around.token_ranks):
                _check_gate(around, blocks[layer].gate)
            if divisor.COMPILED_GROUPS or around.accepted is not None:
                divisor.check_divisor(layer, around)


def _check_gate(around: divisor.Surroundings, gate: nn.Module) -> None:
    """Check that tensor-parallel ranks had the same tokens. Those are gone by now, so compare the gate's gradient."""
    grad = next((each.grad for each in gate.parameters() if each.grad is not None), None)
    if grad is not None and around.tensor_parallel:
        divisor.check_replicated(around, grad.full_tensor() if isinstance(grad, DTensor) else grad)
