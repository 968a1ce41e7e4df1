"""Finding the bias that a router other than ours adds to its scores for the choice."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moedist.model.routers import Block

NAMES = ("e_score_correction_bias", "expert_bias")  # as transformers' routers call it


def biases_of(blocks: Mapping[str, Block]) -> dict[str, Tensor]:
    """Find the bias of each block that has one. Raise if none has, or if one is not float32 [E]."""
    biases = {}
    for name, block in blocks.items():
        experts = block.given.load.num_experts
        for key, bias in (*block.module.named_buffers(), *block.module.named_parameters()):
            if key.rpartition(".")[2] not in NAMES:
                continue
            if name in biases or bias.numel() != experts or bias.dtype != torch.float32:
                raise ValueError(
                    f"rate cannot move {key} of {name or 'the model'}, which is {bias.dtype} {tuple(bias.shape)}; a "
                    f"layer must have one bias with a value for each of its {experts} experts, in torch.float32, "
                    "since small steps vanish in 16 bits"
                )
            biases[name] = bias
    if not biases:
        raise ValueError(
            f"rate is for routers other than moedist's that have a tensor named {' or '.join(NAMES)}, and model has "
            "none; leave it out. moedist's own router takes BalanceConfig's bias_update_rate"
        )
    return biases
