"""The process group and this process's device, from what torchrun put in the environment."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.train.settings import ParallelSettings


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    def say(self, message: str) -> None:
        """Print once for all ranks."""
        if self.rank == 0:
            print(message, flush=True)

    def total(self, value: Tensor | int) -> Tensor:
        total = torch.as_tensor(value, device=self.device).detach().clone()
        dist.all_reduce(total)
        return total


def share_gpus(rank: int) -> None:
    """Let NCCL put several ranks on one GPU, by having each pose as a host on loopback. Right, but not fast."""
    os.environ["NCCL_HOSTID"] = f"moedist-rank-{rank}"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise ValueError("parallel.device='cuda', but torch sees no GPU; use 'auto' or 'cpu'")
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def join(settings: ParallelSettings) -> Ranks:
    """NCCL on GPUs, gloo otherwise, and a group of one without torchrun. A process joins once for all its runs."""
    ranks = Ranks(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), _device(settings.device))
    if dist.is_initialized():
        return ranks
    on_gpu = ranks.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(ranks.device)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
            ranks.say(
                "There are more ranks than GPUs, so ranks share a GPU and NCCL runs over loopback, which is slow."
            )
            share_gpus(ranks.rank)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=None if "RANK" in os.environ else dist.HashStore(),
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
