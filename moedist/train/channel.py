"""`Channel`: how the first rank tells the others what to run, before there is a process group."""

import os
import pickle
from typing import Any

import torch.distributed as dist


class Channel:
    """Through torchrun's store, which the process group then uses too."""

    def __init__(self) -> None:
        store, rank, count = next(dist.rendezvous("env://")) if "RANK" in os.environ else (dist.HashStore(), 0, 1)
        self.rank, self.count, self._posts = int(rank), int(count), 0
        # The store outlives the ranks, and keeps the keys of an attempt that failed.
        self.store = dist.PrefixStore(f"moedist/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def post(self, value: object) -> None:
        self._posts += 1
        self.store.set(f"post/{self._posts}", pickle.dumps(value))  # type: ignore[arg-type]

    def receive(self) -> Any:
        """The first rank's next post."""
        self._posts += 1
        return pickle.loads(self.store.get(f"post/{self._posts}"))

    def close(self) -> None:
        """The first rank goes last, since it may be the store's host."""
        self.store.set(f"closed/{self.rank}", "")
        if self.rank == 0:
            self.store.wait([f"closed/{rank}" for rank in range(self.count)])
