"""`CausalLM`: what the trainer knows of a model, whichever kind it is."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moedist.experts.state import expert_layers
from moedist.model.balance import update_balance
from moedist.model.switch import set_recipe
from moedist.recipe import Recipe
from moedist.w4a16.weight import FrozenWeight


class CausalLM(nn.Module):
    """A model that maps token ids [B, L] to logits [B, L, V]. On a GPU it runs under bf16 autocast.

    module: the model itself, whose names a checkpoint has.
    layers: its MoE layers, or in a transformers model their routed experts.
    bf16_layers: those of them that are never quantized.
    bias_update_rate: for routers that are not moedist's, which know no rate themselves.
    """

    base_fingerprint: str | None = None  # of what a checkpoint leaves to the base model

    def __init__(
        self, module: nn.Module, layers: Collection[nn.Module], bf16_layers: Collection[nn.Module],
        bias_update_rate: float = 0.0,
    ):  # fmt: skip
        super().__init__()
        self.module: Any = module
        self.layers, self.bf16_layers = tuple(layers), frozenset(bf16_layers)
        self.bias_update_rate = bias_update_rate

    def forward(self, ids: Tensor) -> Tensor:
        with autocast(ids):
            return self.module(ids)

    def loss(self, batch: Tensor) -> Tensor:
        """Return the mean next-token loss of batch [B, L + 1], in nats. Balancing shows only in its gradient."""
        return cross_entropy(self(batch[:, :-1]), batch)

    def use(self, recipe: Recipe | str) -> None:
        """Set the recipe of all layers but `bf16_layers`."""
        for layer in self.layers:
            set_recipe(layer, "bf16" if layer in self.bf16_layers else recipe)

    def update_balance(self) -> None:
        update_balance(self.module, rate=self.bias_update_rate or None)

    def take_aux_loss(self) -> Tensor | None:
        """Return this rank's mean auxiliary loss since the last call, if the model computes one outside its layers."""
        return None

    def untrained(self) -> set[str]:
        """The keys of the module's state dict that a checkpoint leaves out, beside those of frozen experts."""
        return set()

    def describe(self) -> str:
        count = sum(each.shape.numel() for each in self.modules() if isinstance(each, FrozenWeight))
        count += sum(each.numel() for each in set(self.parameters()) - self.packed_parameters())
        trained = sum(each.numel() for each in self.parameters() if each.requires_grad)
        return f"{count:,} parameters" + (f", of which {trained:,} are trained" if trained < count else "")

    def packed_parameters(self) -> set[nn.Parameter]:
        """The tensors in which frozen experts keep their 4-bit values."""
        return {part for each in self.modules() if isinstance(each, FrozenWeight) for part in each.parameters()}

    @property
    def blocks(self) -> list[nn.Module]:
        """The decoder layers, which FSDP, compiling and activation checkpointing take one at a time."""
        return blocks_in(self.module)

    def wrap_blocks(self, compiled: bool, checkpointed: bool) -> None:
        """Compile and checkpoint each block in place, which keeps the state dict's names.

        The checkpoint is outside, since a graph break inside one would leave the whole block uncompiled.
        """
        if (compiled or checkpointed) and not self.blocks:
            key = "compile" if compiled else "activation_checkpointing"
            raise ValueError(f"{key}=true works block by block; keep the model's blocks in an nn.ModuleList")
        for block in self.blocks:
            if compiled:
                block.forward = torch.compile(block.forward)
            if checkpointed:
                block.forward = partial(_checkpointed, block.forward)


class Loss(nn.Module):
    """A model's loss as a module's forward, which is what DDP needs."""

    def __init__(self, model: CausalLM):
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Tensor:
        return self.model.loss(batch)


def autocast(ids: Tensor) -> torch.autocast:
    return torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda)


def cross_entropy(logits: Tensor, batch: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def blocks_in(module: nn.Module) -> list[nn.Module]:
    """Find the members of the outermost lists with experts. A `Sequential` may also hold the embedding and the head."""
    if not expert_layers(module):
        return []
    if isinstance(module, nn.ModuleList):
        inner = ([each] if not isinstance(each, nn.ModuleList) else blocks_in(each) for each in module.children())
        return [block for some in inner for block in some]
    if isinstance(module, nn.Sequential):
        return [each for each in module.children() if expert_layers(each)]
    return [block for child in module.children() for block in blocks_in(child)]
