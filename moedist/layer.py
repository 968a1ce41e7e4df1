"""The mixture-of-experts block."""

import torch
from torch import Tensor, nn

from moedist.config import MoEConfig
from moedist.experts.module import Experts
from moedist.router.gate import Gate


class MoE(nn.Module):
    """A gate and its experts, with parameters named and shaped as in transformers. The defaults are Mixtral's block."""

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        self.config = config
        self.gate = Gate(config, device, dtype)
        self.experts = Experts(config, device, dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x [..., H] to y of the same shape and dtype.

        `mask` [...] is True on real tokens. The others are not sent, and their output and gradient are zero.
        """
        if mask is None:
            return self.experts(x, self.gate(x))
        _check_mask(mask, x)
        x = torch.where(mask[..., None], x, 0)  # padding may hold NaN, which would reach the gate's gradient
        return self.experts(x, self.gate(x).masked(mask.reshape(-1)))


def _check_mask(mask: Tensor, x: Tensor) -> None:
    if (mask.dtype, mask.shape, mask.device) != (torch.bool, x.shape[:-1], x.device):
        raise ValueError(
            f"mask is {mask.dtype} {tuple(mask.shape)} on {mask.device}; "
            f"it must be torch.bool {tuple(x.shape[:-1])} on {x.device}"
        )
