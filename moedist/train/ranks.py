"""The process group and this process's device, from what torchrun put in the environment."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.train.settings import ParallelSettings
from moedist.train.stops import Stop
from moedist.train.watching.terminal import say

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    def say(self, message: str) -> None:
        """Print once for all ranks."""
        if self.rank == 0:
            say(message)

    def total(self, value: Tensor | int) -> Tensor:
        total = torch.as_tensor(value, device=self.device).detach().clone()
        if self.count > 1:
            dist.all_reduce(total)
        return total

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, or raise the `Stop` that a rank has sent in its place."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        for found in values:
            if isinstance(found, Stop):
                raise found
        return values

    def each(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. Bad input or a failing file on any of them raises `Stop` on all."""
        result, problem = None, None
        try:
            result = action()
        except (ValueError, OSError) as error:
            problem = Stop(str(error))
        self.gather(problem)  # it also reaches the ranks that are in a `gather` of the action's own
        return result  # type: ignore[return-value]

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank alone, and give every rank its result or its `Stop`."""
        return self.gather(self.each(lambda: None if self.rank else action()))[0]  # type: ignore[return-value]


def share_gpus(rank: int) -> None:
    """Let NCCL put several ranks on one GPU, by having each pose as a host on loopback. It is correct, but slow."""
    os.environ["NCCL_HOSTID"] = f"moedist-rank-{rank}"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise Stop("parallel.device='cuda', but torch sees no GPU; use 'auto' or 'cpu'")
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def join(settings: ParallelSettings, store: dist.Store | None = None) -> Ranks:
    """Join the process group, once for all runs: NCCL on GPUs, gloo otherwise, and a group of one without torchrun."""
    ranks = Ranks(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), _device(settings.device))
    on_gpu = ranks.device.type == "cuda"
    backend = "nccl" if on_gpu else "gloo"
    if dist.is_initialized():
        if dist.get_backend() != backend:
            raise Stop(f"parallel.device={settings.device!r} differs within a sweep; start one sweep for each device")
        return ranks
    if on_gpu:
        torch.cuda.set_device(ranks.device)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
            ranks.say("There are more ranks than GPUs, so ranks share a GPU and NCCL runs over loopback, slowly.")
            share_gpus(ranks.rank)
    dist.init_process_group(
        backend,
        store=store if "RANK" in os.environ else dist.HashStore(),
        rank=ranks.rank,
        world_size=ranks.count,
        timeout=timedelta(seconds=settings.timeout_seconds),
        device_id=ranks.device if on_gpu else None,
    )
    return ranks


def leave() -> None:
    """End a job that went well. Without the barrier a gloo thread may free a tensor as Python exits, and abort."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
