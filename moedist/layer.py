"""The mixture-of-experts block."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moedist.config import MoEConfig
from moedist.experts.inputs import Routed
from moedist.experts.module import Experts
from moedist.experts.shared import Projection, SharedExperts
from moedist.labels import traced_as
from moedist.router.gate import Gate
from moedist.router.logits import gate_logits

LIVE_LAYERS: "weakref.WeakSet[MoE]" = weakref.WeakSet()  # for checks that start from an optimizer's parameters


class MoE(nn.Module):
    """A gate and its experts, with parameters named and shaped as in transformers. The defaults are Mixtral's block."""

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        self.config = config
        self.gate = Gate(config, device, dtype)
        self.experts = Experts(config, device, dtype)
        self.shared_experts = SharedExperts(config, device, dtype) if config.shared_intermediate_size else None
        gated = config.shared_expert_gate
        self.shared_expert_gate = Projection(config.hidden_size, 1, False, device, dtype) if gated else None
        LIVE_LAYERS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        LIVE_LAYERS.add(self)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, replay: Tensor | None = None) -> Tensor:
        """x [..., L, H] to y of the same shape and dtype. The balancing losses' gradient joins y's backward.

        `mask` [..., L] is True on real tokens. The others count for nothing, are not sent, and come out as zeros.
        `replay` is a bitmap [..., L, ⌈E/8⌉] that takes the place of the gate's choice.
        """
        shared = None if self.shared_experts is None else partial(self._shared, mask)
        return self.experts(x, Routed(self.gate(x, mask, replay=replay), shared))

    @traced_as("shared experts")
    def _shared(self, mask: Tensor | None, x: Tensor) -> Tensor:
        assert self.shared_experts is not None
        real, gate = None if mask is None else mask.reshape(-1), self.shared_expert_gate
        weights = None if gate is None else gate_logits(x, gate.weight, real).sigmoid()
        return self.shared_experts(x, weights, real)
