"""`Channel`: how the first rank tells the others what to run, before there is a process group."""

import os
import pickle
import time
import uuid
from typing import Any

import torch.distributed as dist

START_SECONDS = 1800  # as long as the store waits for a key


def _name_attempt(store: dist.Store, rank: int, count: int) -> str:
    """Agree on a name that the ranks of this launch share, and that no earlier launch had.

    torchrun's store outlives the ranks and keeps their keys, and its count of restarts differs between nodes. So each
    rank asks under a new name, and the first answers whatever it finds until all have confirmed.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        attempt = store.get(f"answer/{own}").decode()
        store.set(f"{attempt}/joined/{rank}", "")
        return attempt
    deadline, waiting = time.monotonic() + START_SECONDS, list(range(1, count))
    while waiting := [other for other in waiting if not store.check([f"{own}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the ranks {waiting} have not started")
        for other in waiting:
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.01)
    return own


class Channel:
    """Messages from the first rank to the others, through torchrun's store, which the process group then uses too."""

    def __init__(self) -> None:
        store, rank, count = next(dist.rendezvous("env://")) if "RANK" in os.environ else (dist.HashStore(), 0, 1)
        self.rank, self.count, self._posts = int(rank), int(count), 0
        self.store = dist.PrefixStore(_name_attempt(store, self.rank, self.count), store)

    def post(self, value: object) -> None:
        self._posts += 1
        self.store.set(f"post/{self._posts}", pickle.dumps(value))  # type: ignore[arg-type]

    def receive(self) -> Any:
        """Wait for the first rank's next post, and return it."""
        self._posts += 1
        return pickle.loads(self.store.get(f"post/{self._posts}"))

    def close(self) -> None:
        """Sign off. The first rank waits for all the others, since it may be the store's host."""
        self.store.set(f"closed/{self.rank}", "")
        if self.rank == 0:
            self.store.wait([f"closed/{rank}" for rank in range(self.count)])
