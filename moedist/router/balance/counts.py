"""Adding one forward's routing and losses to a layer's running sums, on the device."""

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.router.maps import bitmap_to_bytemap
from moedist.runtime import compat
from moedist.runtime.kernels import with_kernel
from moedist.runtime.recomputation import is_extra_backward, is_extra_forward
from moedist.runtime.replay import recorded

# The rows of the counts [3, E]: tokens since the last bias update, tokens since the last report, and dropped tokens.
FOR_BIAS, CHOSEN, DROPPED = range(3)


def group_named(name: str | None) -> dist.ProcessGroup | None:
    """The ranks over which counts are summed. By default they are all, and without `torch.distributed` it is None."""
    if name is not None:
        return compat.process_group_named(name)
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


@recorded
@with_kernel()
def add_counts(chosen: Tensor, kept: Tensor | None, losses: Tensor | None, counts: Tensor, loss_sums: Tensor) -> None:
    """Add to the int64 `counts` from the bitmaps before and after dropping, and add the losses to their float64 sums.

    The last entry of `loss_sums` counts the forwards in the others.
    """
    counts[:DROPPED] += bitmap_to_bytemap(chosen, counts.shape[1]).sum(0)
    if kept is not None:
        counts[DROPPED] += bitmap_to_bytemap(chosen ^ kept, counts.shape[1]).sum(0)
    if losses is not None:
        loss_sums += torch.nn.functional.pad(losses, (0, 1), value=1)


def tally(
    counts: Tensor, loss_sums: Tensor, chosen: Tensor, kept: Tensor | None, losses: Tensor | None, late: bool
) -> None:
    """Add a forward's routing and losses to the sums, unless it is a repeat or a pipeline's shape inference.

    `late` says that the call comes from the backward.
    """
    if is_extra_backward() if late else is_extra_forward(chosen if kept is None else kept):
        return
    with compat.without_dispatch_modes():
        add_counts(chosen, kept, losses, counts, loss_sums)


tally_op = torch.library.custom_op("moedist::tally", tally, mutates_args=("counts", "loss_sums"))
