"""`Tape`: one gate's part in recording routing and in replaying it."""

import weakref
from collections import deque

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
        # The latest changes of `imposed`, each with the number of the next autograd node.
        self._changes: deque[tuple[int, weakref.ref[Tensor] | None]] = deque([(0, None)], maxlen=256)
        self._outer_backward: int | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a module is inside neither block."""
        return Tape, ()

    def impose(self, bitmap: Tensor | None) -> None:
        self.imposed = bitmap
        if recomputing():  # the block is inside the checkpoint, and so is repeated with it
            self._outer_backward = -1
        else:
            self._changes.append((torch.autograd._get_sequence_nr(), None if bitmap is None else weakref.ref(bitmap)))
            self._outer_backward = None

    def bitmap_to_replay(self) -> Tensor | None:
        if not torch.compiler.is_compiling() and len(self._changes) > 1 and recomputing():
            self._check_same_block()
        return self.imposed

    def _check_same_block(self) -> None:
        """The node whose backward repeats this forward was made beside the first, so its number dates that."""
        backward, node = torch._C._current_graph_task_id(), torch._C._current_autograd_node()
        if node is None or self._outer_backward not in (None, backward):  # a nested backward numbers its nodes anew
            return
        then = next((bitmap for number, bitmap in reversed(self._changes) if number <= node._sequence_nr()), None)
        if (then is None) != (self.imposed is None) or (then is not None and then() is not self.imposed):
            raise RuntimeError(
                "activation checkpointing is repeating a forward that moedist.replay_routing gave other bitmaps; "
                "keep a forward and its backward in the same block, or pass replay= to the layer"
            )
        self._outer_backward = backward
        torch.autograd.Variable._execution_engine.queue_callback(lambda: setattr(self, "_outer_backward", None))

    @torch._disable_dynamo
    def record(self, bitmap: Tensor) -> None:
        if self.recorded is None or recomputing():
            return
        bitmap = torch.atleast_2d(bitmap)
        if self.recorded and (bitmap.ndim == 2 or self.recorded[0].shape[:-2] != bitmap.shape[:-2]):
            raise ValueError(
                f"record_routing got tokens {tuple(bitmap.shape[:-1])} after {tuple(self.recorded[0].shape[:-1])}, "
                "and can join only forwards of [B, L] tokens with the same B; give each a block of its own"
            )
        self.recorded.append(bitmap.clone())  # a CUDA graph would write over the original
