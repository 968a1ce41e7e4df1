"""Replaying a bitmap on a gate that a user has put in a `MoE`."""

import torch
from torch import Tensor, nn

from moedist.config import MAX_TOP_K
from moedist.router.gate import has_gate
from moedist.router.replay.imposing import Imposing, Outline, has_bits
from moedist.router.route import checked_replay
from moedist.router.routing import Routing, check_routing
from moedist.runtime import compat


def replayed_by(gate: nn.Module, x: Tensor, mask: Tensor | None, replay: Tensor, num_experts: int) -> Routing:
    """The gate's routing for the bitmap `replay`, which it may take as its argument or have imposed on its top-k."""
    if has_gate(gate):
        return gate(x, mask, replay=replay)
    bitmap, name = checked_replay(replay, x, num_experts, MAX_TOP_K), f"the gate {type(gate).__name__}"
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        routing = gate(x, mask, replay=replay).masked(has_bits(bitmap))
        advice = f"{name} did not take its argument replay, as it must in a compiled or captured graph"
        compat.assert_async(((routing.bitmap & ~bitmap) == 0).all(), advice)
        return routing
    with Imposing(replay, Outline.of(replay), num_experts) as imposing:
        routing = gate(x, mask, replay=replay)
    check_routing(routing, bitmap.shape[0], num_experts, x.device)
    return imposing.checked(routing, f"{name}, which may also take it from its argument replay", mask=mask)
