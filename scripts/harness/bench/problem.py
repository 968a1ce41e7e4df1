"""The layer shapes that are measured, and their random inputs."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

FP4_BYTES = 4.5 / 8  # a code, and its share of a block scale


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int


MAIN_SHAPES = {
    "qwen3-30b": Shape(16384, 2048, 768, 128, 8),
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "dsv3-shard": Shape(16384, 7168, 2048, 8, 2),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
}
SHAPES = MAIN_SHAPES | {"gpt-oss": Shape(16384, 2880, 2880, 32, 4), "granite": Shape(16384, 1024, 512, 32, 8)}


def _random(*size: int, deviation: float = 1.0) -> Tensor:
    return torch.empty(size, device="cuda", dtype=torch.bfloat16).normal_(std=deviation)


@dataclass(frozen=True)
class Problem:
    """bf16 inputs of one step. Every contender uses these same tensors."""

    shape: Shape
    x: Tensor
    dy: Tensor
    gate: torch.nn.Parameter
    gate_up: torch.nn.Parameter
    down: torch.nn.Parameter

    @classmethod
    def random(cls, shape: Shape) -> Self:
        torch.manual_seed(0)
        tokens, hidden, width, experts, _ = shape
        sizes = (experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width)
        weights = (torch.nn.Parameter(_random(*size, deviation=size[-1] ** -0.5)) for size in sizes)
        return cls(shape, _random(tokens, hidden).requires_grad_(), _random(tokens, hidden), *weights)

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.x, self.gate, self.gate_up, self.down

    @torch.no_grad()
    def load(self, bias: Tensor | float = 0.0) -> Tensor:
        """Return each expert's token count divided by the mean count."""
        chosen = (self.x.float() @ self.gate.float().T + bias).topk(self.shape.top_k).indices
        return chosen.flatten().bincount(minlength=self.shape.experts) * (self.shape.experts / chosen.numel())

    @torch.no_grad()
    def skewed(self) -> Self:
        """Bias the gate by a constant feature, so that loads fall from 4× the mean and an eighth of experts idle."""
        x, gate = self.x.clone(), self.gate.clone()
        x[:, 0], gate[:, 0] = 1, 0
        problem = replace(self, x=x.requires_grad_(), gate=torch.nn.Parameter(gate))
        experts = self.shape.experts
        rank = torch.randperm(experts, device="cuda")
        target = torch.where(rank < experts - experts // 8, (1 - 4 / experts) ** rank, 0)
        target = torch.where(rank == 0, 4, target * (experts - 4) / (target.sum() - 1))
        bias = torch.where(target > 0, 0.0, -30.0)
        for _ in range(40):
            bias += 0.3 * ((target + 1e-3) / (problem.load(bias) + 1e-3)).log() + 0.1 * (
                target * self.shape.top_k >= experts
            )
        problem.gate[:, 0] = bias
        return problem
