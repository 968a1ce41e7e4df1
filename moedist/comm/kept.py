"""An eager rank's side of a checkpoint that a peer has compiled.

A compiled checkpoint repeats the dispatch but not the combine. torch.compile may leave one rank to run eagerly, as it
does at its limit of recompilations, and that rank must then make the same transfers.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor

from moedist.runtime import compat

T = TypeVar("T")


class KeptResults(NamedTuple):
    """The results of a layer's calls in one checkpoint, and whether the checkpoint is now repeating those calls.

    What only the first forward does is hidden from selective checkpointing, which must see the same ops in both.
    """

    results: deque[Tensor]
    repeating: bool
    nested: bool = False

    def in_first_forward(self, action: Callable[..., T], *args: object) -> T | None:
        with compat.without_dispatch_modes():
            return None if self.repeating else action(*args)

    def result(self, compute: Callable[[], Tensor]) -> Tensor:
        """Compute and keep the result in the first forward, and give a copy of it then and in each repetition."""
        with compat.without_dispatch_modes():
            self.results.append(self.results.popleft() if self.repeating else compute())
            if self.nested:  # only now, so that the peers' forward can end
                raise ValueError(
                    "this rank runs sharded experts eagerly in nested activation checkpoints, and a peer runs them "
                    "compiled, so their backwards would not match; use one checkpoint, or have all ranks compile, "
                    "which may take a higher torch._dynamo.config.recompile_limit"
                )
            return self.results[-1].clone()


def kept_on(checkpoint: object) -> dict[tuple[str, int], deque[Tensor]]:
    """The results that a checkpoint holds, by process group and layer."""
    return vars(checkpoint).setdefault("moedist_results", {})
