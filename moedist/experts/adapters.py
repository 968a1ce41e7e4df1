"""Adapters (LoRA): a low-rank term beside each of the experts' two matrices."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass
class AdapterSettings:
    """What `add_adapters` was given, and whether the terms are added at present."""

    rank: int
    alpha: float
    enabled: bool = True


class LowRank(NamedTuple):
    """The term scale · x·Aᵀ·Bᵀ beside G matrices [N, K], with `a` [G, rank, K] and `b` [G, N, rank].

    B's rows are in the order of an `Mlp`'s, however the module stores its own matrix.
    """

    a: Tensor
    b: Tensor
    scale: float


class Adapters(NamedTuple):
    """The terms of an `Mlp`'s two matrices."""

    up: LowRank | None = None
    down: LowRank | None = None
