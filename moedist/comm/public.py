"""`dispatch` and `combine` for a caller's own experts: differentiable, and unquantized."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.comm.all_to_all import AllToAll
from moedist.comm.transport import Local, Transport
from moedist.config import ExchangeConfig
from moedist.gemm.permute import per_slot, permute
from moedist.router.order import Order, count_pairs, order_pairs
from moedist.router.routing import Routing, check_routing
from moedist.runtime.checks import FLOAT_DTYPES, check_choice, check_multiple
from moedist.runtime.first_order import first_order


@dataclass(frozen=True)
class Dispatched:
    """The (token, expert) pairs of this rank's experts: by expert, then by the token's rank, then by token.

    tokens: [P, H], each pair's token.
    weights: float32 [P], each pair's routing weight.
    offsets: int32 [G], where each expert's pairs end, as `torch._grouped_mm` takes them.
    experts: this rank's G experts.
    """

    tokens: Tensor
    weights: Tensor
    offsets: Tensor
    experts: range
    _transport: Transport
    _order: Order
    _shape: torch.Size


def _to_tokens(pairs: Tensor, transport: Transport, order: Order, *extras: Tensor) -> list[Tensor]:
    returns = transport.combine(pairs.dtype)
    returns.send(returns.unpermute(pairs.contiguous(), order.position), *extras)
    return returns.wait()


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, routing: Routing, transport: Transport) -> tuple[Any, ...]:
        (arrival,) = transport.dispatch(x.contiguous(), routing)
        order = order_pairs(arrival.routing, transport.experts, arrival.pairs)
        # The order's weights become an output, which the node must not hold.
        ctx.transport, ctx.order = transport, replace(order, weights=None)
        return permute(arrival.rows, order.source), order.weights, ctx.order

    @staticmethod
    @first_order
    def backward(ctx: Any, _: list[Tensor], d_pairs: Tensor, d_weights: Tensor, __: None) -> tuple[Tensor | None, ...]:
        slots = per_slot(d_weights.contiguous(), ctx.order.position)
        return *_to_tokens(d_pairs, ctx.transport, ctx.order, slots), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pairs: Tensor, link: Tensor, transport: Transport, order: Order) -> Tensor:
        """`link` ties this node to the dispatch, so the backward reaches both even if `pairs` need no gradient."""
        ctx.transport, ctx.order = transport, order
        return _to_tokens(pairs, transport, order)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, _: list[Tensor], dy: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.transport.dispatch_gradients(dy.contiguous())
        return permute(rows, ctx.order.source), None, None, None


def dispatch(x: Tensor, routing: Routing, group: dist.ProcessGroup | None) -> Dispatched:
    """Take the tokens x [..., H] to their experts, of which each rank of `group` holds an equal run.

    All ranks must call it, and then `combine`. A token travels to a rank once. With None, nothing is sent.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group={group!r} must be None or a ProcessGroup with this rank, such as mesh.get_group()")
    if not isinstance(routing, Routing):
        raise ValueError(f"routing is a {type(routing).__name__}; it must be a moedist.router.Routing")
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has the shape {tuple(x.shape)}; it must be [..., H] with H above 0")
    check_choice("x.dtype", x.dtype, FLOAT_DTYPES)
    tokens, weights, ranks = x.reshape(-1, x.shape[-1]), routing.weights, 1 if group is None else group.size()
    check_routing(routing, len(tokens), routing.num_experts, x.device)
    check_multiple("num_experts", routing.num_experts, ranks, f"to be split over {ranks} ranks")

    backward = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
    if group is None or ranks == 1:  # count exactly, so that the caller sees no unused rows
        transport: Transport = Local(range(routing.num_experts), backward, int(count_pairs(routing).sum()))
    else:
        terms = {"x's width": x.shape[-1], "x.dtype": x.dtype}
        transport = AllToAll.planned(routing, group, ExchangeConfig(), terms, backward)
    if transport.backward and not backward:
        weights = weights.detach().requires_grad_()
    pairs, weights, order = _Dispatch.apply(tokens, weights, routing, transport)
    return Dispatched(pairs, weights, order.ends, transport.experts, transport, order, x.shape)


def combine(outputs: Tensor, dispatched: Dispatched, *, weigh: bool = True) -> Tensor:
    """Return Σ weight · output per token, in x's shape and dtype. `outputs` has a row per `dispatched.tokens` row.

    With `weigh=False`, the caller has applied the weights.
    """
    if not isinstance(dispatched, Dispatched):
        raise ValueError(f"dispatched is a {type(dispatched).__name__}; it must be what dispatch returned")
    tokens, link = dispatched.tokens, dispatched.weights
    if (outputs.shape, outputs.device) != (tokens.shape, tokens.device):
        raise ValueError(
            f"outputs is {tuple(outputs.shape)} on {outputs.device}; "
            f"it must be {tuple(tokens.shape)} on {tokens.device}, like dispatched.tokens"
        )
    check_choice("outputs.dtype", outputs.dtype, FLOAT_DTYPES)
    pairs = (outputs * dispatched.weights[:, None] if weigh else outputs).to(tokens.dtype)
    if dispatched._transport.communicates and not link.requires_grad:  # a peer's experts may need a gradient
        link = link.new_empty(0).requires_grad_()
    return _Combine.apply(pairs, link, dispatched._transport, dispatched._order).view(dispatched._shape)
