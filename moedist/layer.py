"""The mixture-of-experts block."""

import weakref
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from moedist.config import BalanceConfig, ExchangeConfig, MoEConfig, RouterConfig
from moedist.experts.divisor import balance_factor
from moedist.experts.inputs import Routed
from moedist.experts.module import Experts, runs_outside_graph
from moedist.experts.shared import Projection, SharedExperts
from moedist.experts.state import expert_layers
from moedist.experts.upcycle import read_dense
from moedist.recipe import Recipe
from moedist.router.gate import Gate
from moedist.router.gate.function import apply_gate
from moedist.router.gate.whole_batch import balancers_in, routing_part
from moedist.router.replay.own_gate import replayed_by
from moedist.runtime import compat
from moedist.runtime.profiling import profile_range
from moedist.runtime.recomputation import ModuleState
from moedist.runtime.token_split import TokenSplit

# Modules that hold a router and its experts, for checks that start from an optimizer's parameters.
LIVE_LAYERS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
# The shared experts' gate is a router over one expert, whose weight is the sigmoid of its logit.
SHARED_GATE_RULE = RouterConfig(score_function="sigmoid", normalize=False)


class MoE(nn.Module):
    """A gate and its experts, with parameters named and shaped as in transformers. The defaults are Mixtral's block."""

    token_layout: tuple[DeviceMesh, tuple[Placement, ...]] | None = None  # set by `TokenParallel`, for a plain x
    rescales_balance = False  # whether it has balancing losses and a `gradient_divisor`

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        self.config = config
        self.gate = Gate(config, device, dtype)
        self.experts = Experts(config, device, dtype)
        self.shared_experts = SharedExperts(config, device, dtype) if config.shared_intermediate_size else None
        gated = config.shared_expert_gate
        self.shared_expert_gate = Projection(config.hidden_size, 1, False, device, dtype) if gated else None
        LIVE_LAYERS.add(self)

    @classmethod
    def from_block(
        cls, block: nn.Module, recipe: Recipe | str = "bf16", *, balance: BalanceConfig | None = None,
        exchange: ExchangeConfig | None = None,
    ) -> Self:  # fmt: skip
        """A layer with the routing rule of a transformers MoE block and copies of its parameters, and so its output."""
        from moedist.hf.blocks import read_block  # transformers is optional

        options = {"balance": balance or BalanceConfig(), "exchange": exchange or ExchangeConfig()}
        config, state = read_block(block, recipe=recipe, **options)
        layer = cls(config, "meta")
        if differing := sorted(state.keys() ^ layer.state_dict().keys()):
            raise ValueError(f"the block and a moedist.MoE differ in {', '.join(differing)}; use moedist.hf.convert")
        return layer._take(state).train(block.training)

    @classmethod
    def from_dense(
        cls, mlp: nn.Module, num_experts: int, top_k: int, recipe: Recipe | str = "bf16", *,
        router: RouterConfig | None = None, balance: BalanceConfig | None = None,
        exchange: ExchangeConfig | None = None,
    ) -> Self:  # fmt: skip
        """A layer with a new gate, whose experts are copies of a dense gated MLP. It starts with that MLP's output."""
        options = {"balance": balance or BalanceConfig(), "exchange": exchange or ExchangeConfig()}
        config, state = read_dense(mlp, num_experts, top_k, recipe=recipe, router=router or RouterConfig(), **options)
        down = state["experts.down_proj"]
        gate = Gate(config, down.device, down.dtype).state_dict(prefix="gate.", keep_vars=True)
        return cls(config, "meta")._take(state | gate).train(mlp.training)

    def _take(self, state: dict[str, Tensor]) -> Self:
        """Fill a layer on the meta device with copies of `state`, in their dtypes and as frozen as they are."""
        copies = {name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in state.items()}
        self.load_state_dict(copies, assign=True)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(state[name].requires_grad)
        self.gate.balancer.follow(self.gate.weight.device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        LIVE_LAYERS.add(self)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, replay: Tensor | None = None) -> Tensor:
        """x [..., L, H] to y of the same shape and dtype. The balancing losses' gradient joins y's backward.

        `mask` [..., L] is False on padding. Such tokens count for nothing, are not sent, and come out as zeros.
        `replay` is a bitmap [..., L, ⌈E/8⌉] that takes the place of the gate's choice.

        If x is a DTensor, the ranks of its mesh share one loss, and y has its placements. `mask` and `replay` may then
        be DTensors too, or plain tensors for this rank's tokens or for all.
        """
        if isinstance(x, DTensor) or self.token_layout is not None:
            return _forward_dtensor(self, x, mask, replay)
        if torch.compiler.is_compiling() and (
            runs_outside_graph(self.experts) or (self.rescales_balance and compat.is_managed_by_fsdp(self.experts))
        ):
            return _forward_outside_graph(self, x, mask, replay)
        return _forward(self, x, mask, replay)

    def rescale_balance(self, sharing: int = 1) -> None:
        """Keep the balancing losses a mean over the batches under any divisor. `sharing` ranks share each batch."""
        (experts,) = expert_layers(self.experts)
        for balancer in balancers_in(self.gate):
            balancer.factor = balance_factor(experts, sharing)

    @profile_range("shared experts")
    def _shared(self, mask: Tensor | None, split: TokenSplit | None, x: Tensor) -> Tensor:
        assert self.shared_experts is not None
        flat, gate = None if mask is None else mask.reshape(-1), self.shared_expert_gate
        if gate is None:
            return self.shared_experts(x, None, flat, split)
        ModuleState({}, {}).check(gate)
        weight = gate.weight if split is None else split.summed("shared_expert_gate.weight", gate.weight)
        weights, _, _ = apply_gate(x, weight, None, flat, None, None, 1, SHARED_GATE_RULE._text)
        return self.shared_experts(x, weights, flat, split)


def _forward(layer: MoE, x: Tensor, mask: Tensor | None, replay: Tensor | None) -> Tensor:
    if layer.rescales_balance and not torch.compiler.is_compiling():
        layer.rescale_balance()
    return layer.experts(x, _routed(layer, x, mask, replay, None))


def _routed(layer: MoE, x: Tensor, mask: Tensor | None, replay: Tensor | None, split: TokenSplit | None) -> Routed:
    shared = None if layer.shared_experts is None else partial(layer._shared, mask, split)
    ours = isinstance(gate := layer.gate, Gate)
    if ours or replay is None:
        return Routed(gate(x, mask, replay=replay), shared, ours, split)
    return Routed(replayed_by(gate, x, mask, replay, layer.config.num_experts), shared, False, split)


@compat.outside_graph
def _forward_dtensor(layer: MoE, x: Tensor, mask: Tensor | None, replay: Tensor | None) -> Tensor:
    """`_forward` for this rank's part of the tokens."""
    if isinstance(x, DTensor):
        split = TokenSplit(x)
    else:
        assert layer.token_layout is not None
        split = TokenSplit(DTensor.from_local(x, *layer.token_layout), assumed_even=True)
    if layer.rescales_balance:
        layer.rescale_balance(len(split.ranks))
    mask, replay = split.part("mask", mask, 0), split.part("the bitmap to replay", replay)
    with routing_part(layer.gate, split):
        routed = _routed(layer, split.x, mask, replay, split)
    y = split.result(layer.experts(split.x, routed))
    return y if isinstance(x, DTensor) else y.to_local()


# One graph break for the whole layer. Small graphs around the experts would take the host longer than eager code.
_forward_outside_graph = compat.outside_graph(_forward)
