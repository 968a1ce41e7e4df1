"""What the trainer says of the experts' loads."""

from collections.abc import Collection

from torch import Tensor

from moedist.balance import BalanceStats
from moedist.config import BalanceConfig


def describe_balance(layers: Collection[BalanceStats], config: BalanceConfig) -> str:
    """The worst layer's load, each loss summed over the layers, and the share that was dropped."""
    parts = [f"worst load {max(layer.worst_load.item() for layer in layers):.2f}"]
    parts += [f"{name} {sum(layer.losses[name].item() for layer in layers):.4f}" for name in config.losses]
    if config.capacity_factor is not None:
        chosen = sum(layer.tokens_per_expert.sum().item() for layer in layers)
        parts.append(f"dropped {sum(layer.dropped.item() for layer in layers) / chosen:.1%}")
    return "  ".join(parts)


def describe_load(load: Tensor) -> str:
    """From the tokens that chose each expert, [layers, E]."""
    busiest = ", ".join(f"{ratio:.2f}" for ratio in (load.amax(1) / load.float().mean(1)).tolist())
    return f"busiest over mean, by layer: {busiest}; {int((load == 0).sum())} of {load.numel()} unused"
