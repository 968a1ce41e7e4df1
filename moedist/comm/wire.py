"""`Transfer`: the package's only call of all-to-all."""

import torch.distributed as dist
from torch import Tensor

from moedist.runtime import compat
from moedist.runtime.profiling import profile_range

_bytes_sent = 0


def bytes_sent() -> int:
    """The bytes that this process has handed to expert all-to-alls so far. Its rows to itself do not count."""
    return _bytes_sent


class Transfer:
    """An all-to-all that is under way. It sends `send[r]` consecutive rows to each rank r.

    Under a dispatch mode it is torch's functional collective, which the compiler can trace and selective checkpointing
    can save.
    """

    _work: dist.Work | None = None

    def __init__(self, rows: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup):
        global _bytes_sent
        if compat.under_dispatch_mode():
            self._received, started = compat.functional_all_to_all(rows, receive, send, group)
        else:
            self._received, started = rows.new_empty(sum(receive), rows.shape[1]), True
            self._work = dist.all_to_all_single(self._received, rows, receive, send, group, async_op=True)
        if started:
            _bytes_sent += (sum(send) - send[group.rank()]) * rows.shape[1] * rows.itemsize

    @profile_range("wait")
    def wait(self) -> Tensor:
        """Hand over the rows received, in rank order. On a GPU it is the stream that waits, and not the host."""
        received, work = self._received, self._work
        del self._received
        self._work = None  # it holds the rows that were sent
        if work is None:
            return compat.wait_for_collective(received)
        work.wait()
        return received

    def __del__(self) -> None:
        """Wait if an exception, such as the one that ends a checkpoint's recomputation early, has skipped `wait`.

        torch 2.16's NCCL backend keeps only the rows sent alive, so it would go on writing into freed memory.
        """
        if self._work is not None and not self._received.is_cpu:
            self._work.wait()
