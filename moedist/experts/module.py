"""`Experts`: the parameters of all expert MLPs, whole or sharded."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.config import ACTIVATIONS, MoEConfig
from moedist.experts.compiled import apply_compiled, breaks_graph
from moedist.experts.frozen import apply_frozen
from moedist.experts.function import apply_eager
from moedist.experts.inputs import Routed, SharedFunction, as_routing
from moedist.experts.state import ATTRIBUTE, ExpertState, check_not_frozen, mlp_of, reset_adapters, state_of
from moedist.router.gate.whole_batch import check_balancing_group
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.checks import check_tokens
from moedist.runtime.shards import check_own, draw_like_linear_, share_of
from moedist.runtime.token_split import TokenSplit


class Experts(nn.Module):
    """`gate_up_proj` [E, 2I, H], gate half first, or `up_proj` [E, I, H] without a gate, and `down_proj` [E, H, I].

    With `mlp_bias`, each has a bias of its name and `_bias`. After `shard_experts` the parameters are DTensors, and
    their mesh is all that this module knows of the ranks.
    """

    down_proj: nn.Parameter

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        adopt(self, ExpertState(config))
        hidden, width = config.hidden_size, config.intermediate_size
        rows = ACTIVATIONS[config.activation] * width
        shapes = (rows, hidden), (hidden, width), (rows,), (hidden,)
        for name, shape in zip(state_of(self).names, shapes, strict=False):
            setattr(self, name, nn.Parameter(torch.empty(config.num_experts, *shape, device=device, dtype=dtype)))
        self.reset_parameters()

    @property
    def config(self) -> MoEConfig:
        return state_of(self).config

    def reset_parameters(self) -> None:
        """Each matrix as `nn.Linear` would draw it, and the same however the experts are sharded."""
        check_not_frozen(self, "its weights can only be loaded")
        up, down, *biases = mlp_of(self)
        for weight in (up, down):
            draw_like_linear_(weight)
        for bias in biases:
            if bias is not None:
                nn.init.zeros_(bias)
        reset_adapters(self, state_of(self))

    def forward(self, x: Tensor, index: Tensor | Routing | Routed, weights: Tensor | None = None) -> Tensor:
        """Σ weights · expert(x), for x [..., H] and either `index` and `weights` [..., k] or a `Routing`.

        Indices may come in any order. One outside [0, E) is skipped and gets zero gradient; duplicates add up.
        `self` may be any module that has been through `adopt`. x may be a DTensor, as for `MoE`.
        """
        if isinstance(x, DTensor):
            return _forward_dtensor(self, x, index, weights)
        state, mlp = state_of(self), mlp_of(self)
        check_tokens(x, state.config.hidden_size, mlp.down)
        given = (index.routing, index.shared, index.split) if isinstance(index, Routed) else (index, None, None)
        choice, shared, split = given
        routing = as_routing(x, choice, weights, state.config.num_experts)
        if choice is index or not index.counted:  # type: ignore[union-attr]
            if split is not None:
                _check_given(self, split)
            x, routing = state.given.take(x, routing, choice, self.training)
        if split is not None:
            return _forward_part(self, x, routing, shared, split)
        return applying(state)(self, state, mlp, x.reshape(-1, x.shape[-1]), routing, shared).view(x.shape)

    def extra_repr(self) -> str:
        config, state = self.config, state_of(self)
        sizes = f"{config.num_experts} × ({config.hidden_size} → {config.intermediate_size})"
        parts = [sizes, config.activation, *(["frozen"] if state.frozen else [])]
        parts += [str(config.recipe)] if state.keeps_recipe or not state.frozen else []
        return ", ".join(parts + ([f"adapters of rank {state.adapter.rank}"] if state.adapter else []))


@compat.outside_graph
def _forward_dtensor(layer: Experts, x: DTensor, index: Any, weights: Tensor | None) -> DTensor:
    split = TokenSplit(x)
    if isinstance(index, Routing):
        parts = split.part("the Routing's bitmap", index.bitmap), split.part("the Routing's weights", index.weights)
        index = Routing(*parts, index.num_experts)
    experts = state_of(layer).config.num_experts
    routing = as_routing(split.x, split.part("index", index), split.part("weights", weights), experts)
    return split.result(Experts.forward(layer, split.x, Routed(routing, None, False, split)))


def _check_given(layer: nn.Module, split: TokenSplit) -> None:
    given = state_of(layer).given
    check_balancing_group(given.load.group, split, layer.training)
    if given.listener is not None:
        raise ValueError(
            "x is a DTensor, for which record_routing and replay_routing need moedist's own gate; "
            "give the layer plain tensors, or pass replay= to a MoE"
        )


def _forward_part(
    layer: nn.Module, x: Tensor, routing: Routing, shared: SharedFunction | None, split: TokenSplit
) -> Tensor:
    """Run the experts on this rank's part of a DTensor.

    Sharded experts get all ranks' tokens, and so sum their gradients by themselves. Others need the split to do that.
    """
    state = state_of(layer)
    if state.peft is not None and not state.ranks:
        raise ValueError("x is a DTensor, which experts in a PEFT model take only if sharded; call shard_experts")
    with contextlib.nullcontext() if state.ranks else split.summing_gradients(layer):
        return applying(state)(layer, state, mlp_of(layer), x, routing, shared, split.ranks)


def adopt(module: nn.Module, state: ExpertState) -> None:
    """Make an expert layer of a module with the parameters that `state` names. It must call `Experts.forward`."""
    if ATTRIBUTE not in vars(module):
        module.register_load_state_dict_pre_hook(_take_shares)
    setattr(module, ATTRIBUTE, state)


def applying(state: ExpertState) -> Callable[..., Tensor]:
    """The function that runs experts of this state: the frozen, the compiled or the eager one."""
    return apply_frozen if state.frozen else apply_compiled if torch.compiler.is_compiling() else apply_eager


def runs_outside_graph(experts: nn.Module) -> bool:
    """Whether the compiler must break its graph at this module, which may be any that has taken an `Experts`' place."""
    trains = isinstance(experts, Experts) and not state_of(experts).frozen
    return trains and breaks_graph(experts, state_of(experts), mlp_of(experts).down)


def _take_shares(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Sharded experts take their share of a whole tensor, and refuse another rank's."""
    for name, parameter in layer.named_parameters(recurse=False):
        given = state_dict.get(prefix + name)
        if isinstance(parameter, DTensor) and isinstance(given, Tensor) and given.shape == parameter.shape:
            state_dict[prefix + name] = share_of(prefix + name, given, parameter)
        elif isinstance(given, DTensor):
            check_own(f"the state dict's {prefix}{name}", given)
