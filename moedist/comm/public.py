"""`dispatch` and `combine` for a caller's own experts: differentiable, and unquantized."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.comm.all_to_all import AllToAll, Plan
from moedist.comm.layout import Packed
from moedist.comm.rows import pack_results, pack_tokens, sum_returns
from moedist.comm.sums import Sums, unpermute
from moedist.config import ExchangeConfig
from moedist.gemm.operands.permute import permute
from moedist.router.order import Order, count_pairs, order_pairs
from moedist.router.routing import Routing, check_routing
from moedist.runtime.checks import FLOAT_DTYPES, check_choice, check_multiple
from moedist.runtime.first_order import first_order, needs_backward


@dataclass(frozen=True)
class _Path:
    """How the tokens reach this rank's `experts`, which get `pairs` pairs. On one rank there is no exchange."""

    experts: range
    pairs: int
    exchange: tuple[AllToAll, Tensor, Tensor] | None = None  # with its plan's position and headers

    def send(self, x: Tensor, routing: Routing | None) -> Packed | None:
        """Without a routing, x is the backward's dy."""
        if self.exchange is None:
            return None
        exchange, position, headers = self.exchange
        if routing is None:
            position = exchange.start_backward(position, headers, x)
        return exchange.dispatch(pack_tokens(exchange.sharding, position, x, x.dtype, routing))[0].wait()

    def to_tokens(self, pairs: Tensor, d_weights: Tensor | None, order: Order) -> Sums:
        if self.exchange is None:
            return unpermute(pairs.contiguous(), d_weights, order.position, pairs.dtype)
        exchange, position, _ = self.exchange
        rows = pack_results(exchange.sharding, pairs.contiguous(), d_weights, order.position)
        return sum_returns(
            exchange.sharding, position, [exchange.combine(exchange.chunks[0], rows).wait()], pairs.dtype
        )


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
    _path: _Path
    _order: Order
    _shape: torch.Size


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, routing: Routing, path: _Path) -> tuple[Any, ...]:
        x = x.contiguous()
        if (got := path.send(x, routing)) is not None:
            x, routing = got.rows, Routing(got.bitmap, got.weights, routing.num_experts)
        order = order_pairs(routing, path.experts, path.pairs)
        # The order's weights become an output, which the node must not hold.
        ctx.path, ctx.order = path, replace(order, weights=order.weights.detach())
        return permute(x, order.source), order.weights, ctx.order

    @staticmethod
    @first_order
    def backward(ctx: Any, _: list[Tensor], d_pairs: Tensor, d_weights: Tensor, __: None) -> tuple[Tensor | None, ...]:
        return *ctx.path.to_tokens(d_pairs, d_weights.contiguous(), ctx.order), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pairs: Tensor, link: Tensor, path: _Path, order: Order) -> Tensor:
        """`link` ties this node to the dispatch, so the backward reaches both even if `pairs` need no gradient."""
        ctx.path, ctx.order = path, order
        return path.to_tokens(pairs, None, order).values

    @staticmethod
    @first_order
    def backward(ctx: Any, _: list[Tensor], dy: Tensor) -> tuple[Tensor | None, ...]:
        got = ctx.path.send(dy, None)
        return permute(dy.contiguous() if got is None else got.rows, ctx.order.source), None, None, None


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

    backward = needs_backward(x, weights)
    if group is None or ranks == 1:  # count exactly, so that the caller sees no unused rows
        path = _Path(range(routing.num_experts), int(count_pairs(routing).sum()))
    else:
        plan = Plan(routing, group, ExchangeConfig(), {"x's width": x.shape[-1], "x.dtype": x.dtype}, backward)
        exchange = plan.wait()
        path = _Path(plan.sharding.experts, exchange.chunks[0].pairs, (exchange, plan.position, plan.headers))
        if exchange.backward and not backward:
            weights = weights.detach().requires_grad_()
    pairs, weights, order = _Dispatch.apply(tokens, weights, routing, path)
    return Dispatched(pairs, weights, order.ends, path.experts, path, order, x.shape)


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
    if dispatched._path.exchange is not None and not link.requires_grad:  # a peer's experts may need a gradient
        link = link.new_empty(0).requires_grad_()
    return _Combine.apply(pairs, link, dispatched._path, dispatched._order).view(dispatched._shape)
