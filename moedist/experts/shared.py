"""`SharedExperts`: the MLP that every token goes to."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.config import ACTIVATIONS, MoEConfig
from moedist.experts.module import applying
from moedist.experts.state import ExpertState, expert_layers, reset_adapters, state_of
from moedist.experts.weights import Mlp
from moedist.router.routing import Routing
from moedist.runtime.precision import without_autocast
from moedist.runtime.shards import draw_like_linear_
from moedist.runtime.token_split import TokenSplit


class Projection(nn.Module):
    """The parameters of an `nn.Linear`. It is not one, so that no tool wraps a forward that is never called."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool, device: torch.device | str | None, dtype: torch.dtype | None
    ):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(outputs)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        draw_like_linear_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} → {self.weight.shape[0]}, bias={self.bias is not None}"


class LinearProjection(Projection, nn.Linear):  # type: ignore[misc]
    """What `TokenParallel` makes of a `Projection`, since torch's styles shard only an `nn.Linear`."""

    in_features = property(lambda self: self.weight.shape[1])
    out_features = property(lambda self: self.weight.shape[0])


class SharedExperts(nn.Module):
    """The MLP of `gate_proj`, `up_proj` and `down_proj`, run as one expert in the layer's recipe, whole on each rank.

    Once frozen, it holds what a frozen `Experts` of one expert does.
    """

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        self.state = ExpertState(config)
        hidden, width, options = config.hidden_size, config.shared_intermediate_size, (config.mlp_bias, device, dtype)
        self.gate_proj = Projection(hidden, width, *options) if ACTIVATIONS[config.activation] == 2 else None
        self.up_proj = Projection(hidden, width, *options)
        self.down_proj = Projection(width, hidden, *options)

    def reset_parameters(self) -> None:
        """Reset the adapters, which are this module's only own parameters. The projections reset theirs."""
        reset_adapters(self, self.state)

    def forward(
        self, x: Tensor, weights: Tensor | None = None, mask: Tensor | None = None, split: TokenSplit | None = None
    ) -> Tensor:
        """The output for x [..., H], times float32 `weights` [T, 1] if given, and zero where `mask` [T] is False.

        With a `split`, x is this rank's part of it. Weights that tensor parallelism has sharded are then gathered.
        """
        if split is not None:
            self._check_projections()
            with split.summing_gradients(self):
                return SharedExperts.forward(self, x, weights, mask)
        flat = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        bitmap = flat.new_ones(flat.shape[0], 1, dtype=torch.uint8) if mask is None else mask[:, None].byte()
        routing = Routing(bitmap, bitmap.float() if weights is None else weights, 1)
        y = applying(self.state)(self, self.state, self.mlp(), flat, routing, None)
        return y if flat is x else y.view(x.shape)

    def _check_projections(self) -> None:
        for name, part in () if self.state.frozen else self.named_children():
            if not isinstance(part, Projection):
                raise ValueError(
                    f"the shared experts' {name} has been replaced by a {type(part).__name__}, which they never call; "
                    "leave it out of that tool's targets, and use moedist.add_adapters for LoRA"
                )

    def mlp(self, convert: Callable[[Tensor], Tensor] = lambda parameter: parameter) -> Mlp:
        """The parameters as those of one expert. Unless they are frozen, `convert` is applied to each first."""
        if self.state.frozen:
            return Mlp(*[getattr(self, name) for name in self.state.names])
        ups = [self.up_proj] if self.gate_proj is None else [self.gate_proj, self.up_proj]
        matrices = [_one_expert([convert(part.weight) for part in parts]) for parts in (ups, [self.down_proj])]
        biases = [[convert(part.bias) for part in parts if part.bias is not None] for parts in (ups, [self.down_proj])]
        return Mlp(*matrices, *(_one_expert(parts) for parts in biases if parts))


def check_not_tensor_parallel(name: str, layer: nn.Module, action: str) -> None:
    if isinstance(layer, SharedExperts) and any(isinstance(each, DTensor) for each in layer.parameters()):
        raise ValueError(
            f"{name} is sharded by tensor parallelism; leave it out of the plan, or load a full state dict into a "
            f"model without one and {action} that"
        )


def all_expert_layers(model: nn.Module) -> dict[nn.Module, ExpertState]:
    """The model's routed and shared experts, with their states."""
    shared: dict[nn.Module, ExpertState] = {
        each: each.state for each in model.modules() if isinstance(each, SharedExperts)
    }
    return {layer: state_of(layer) for layer in expert_layers(model)} | shared


def _one_expert(parts: Sequence[Tensor]) -> Tensor:
    with without_autocast(parts[0].device):
        return (parts[0] if len(parts) == 1 else torch.cat(list(parts)))[None]
