"""Running a function on several ranks: over NCCL on one GPU if there is one, and over gloo otherwise."""

import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from moedist.train.ranks import share_gpus
from tests.sides import BEST_DEVICE, GPU, move

# Forking from a server that has imported torch is a hundred times faster than starting Python again.
multiprocessing.set_forkserver_preload(["moedist", "torch._dynamo", "torch.distributed.checkpoint", "pytest"])


def join(rank, count, folder, seconds=240):
    """The 1-D mesh of all ranks."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if GPU:
        share_gpus(rank)
        os.environ["LOCAL_RANK"] = "0"
        torch.cuda.set_device(0)
    backend = "nccl" if GPU else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=seconds), count, rank)
    return init_device_mesh(BEST_DEVICE.type, (count,))


def _run(rank, count, folder, function, args):
    result = function(join(rank, count, folder), *args)
    torch.save(move(result, "cpu"), Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()


def on_ranks(count, function, *args):
    """What `function(mesh, *args)` returns on each of `count` ranks."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_run, (count, folder, function, args), count, start_method="forkserver")
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(count)]
