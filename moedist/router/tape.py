"""`Tape`: one gate's part in recording routing and in replaying it."""

import torch
from torch import Tensor

from moedist.router.phase import recomputing


class Tape:
    """recorded: inside `record_routing`, each forward's bitmap [..., L, ⌈E/8⌉].
    imposed: inside `replay_routing`, the bitmap for every forward.
    """

    def __init__(self) -> None:
        self.recorded: list[Tensor] | None = None
        self.imposed: Tensor | None = None
        self._replayed = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a module is inside neither block."""
        return Tape, ()

    def bitmap_to_replay(self) -> Tensor | None:
        if not torch.compiler.is_compiling():
            if not recomputing():
                self._replayed = self.imposed is not None
            elif self._replayed != (self.imposed is not None):
                raise RuntimeError(
                    "activation checkpointing is repeating a forward from the other side of moedist.replay_routing; "
                    "keep a forward and its backward in the same block"
                )
        return self.imposed

    @torch._disable_dynamo
    def record(self, bitmap: Tensor) -> None:
        if self.recorded is None or recomputing():
            return
        bitmap = torch.atleast_2d(bitmap)
        if self.recorded and self.recorded[0].shape[:-2] != bitmap.shape[:-2]:
            raise ValueError(
                f"record_routing joins forwards along the sequence, and got the batch {tuple(bitmap.shape[:-2])} "
                f"after {tuple(self.recorded[0].shape[:-2])}; give each batch a block of its own"
            )
        self.recorded.append(bitmap.clone())  # a CUDA graph would write over the original
