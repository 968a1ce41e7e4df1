"""`Tape`: the routings that one router has recorded, or the one that it must replay."""

import torch
from torch import Tensor

from moedist.runtime import compat
from moedist.runtime.recomputation import is_extra_forward


class Tape:
    """The state that `record_routing` and `replay_routing` (model/replay.py) keep on a gate, or a `GivenRouting`.

    recorded: inside `record_routing`, each forward's bitmap [..., L, ⌈E/8⌉].
    imposed: inside `replay_routing`, the bitmap for every forward.
    """

    def __init__(self) -> None:
        self.recorded: list[Tensor] | None = None
        self.imposed: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Copy or pickle as an empty tape, since a copy of a module is neither being recorded nor replayed."""
        return Tape, ()

    @compat.outside_graph
    def record(self, bitmap: Tensor) -> None:
        if self.recorded is None or is_extra_forward():
            return
        bitmap = torch.atleast_2d(bitmap)
        if self.recorded and (bitmap.ndim == 2 or self.recorded[0].shape[:-2] != bitmap.shape[:-2]):
            raise ValueError(
                f"record_routing got tokens {tuple(bitmap.shape[:-1])} after {tuple(self.recorded[0].shape[:-1])}, "
                "and can join only forwards of [B, L] tokens with the same B; give each a block of its own"
            )
        self.recorded.append(bitmap.clone())  # a CUDA graph would write over the original
