"""Running a function or a program on several ranks: over NCCL on one GPU if there is one, and over gloo otherwise."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from moedist.train.ranks import share_gpus
from tests.processes import ROOT, environment, finished, start, torchrun
from tests.sides import BEST_DEVICE, GPU, move

# Forking from a server that has imported torch is a hundred times faster than starting Python again.
multiprocessing.set_forkserver_preload(["tests.preload"])


def join(rank, count, folder, seconds=240):
    """The 1-D mesh of all ranks."""
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "moedist runs .* because recording it failed")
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


def _as_main(rank, count, folder, args, variables):
    os.environ.clear()
    os.environ.update(variables | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if count else {}))
    os.chdir(ROOT)
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_APPEND), stream)
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = args
        sys.path.insert(0, str(Path(args[0]).resolve().parent))
        runpy.run_path(args[0], run_name="__main__")


def run_program(count, *args, fresh=False, **variables):
    """The `CompletedProcess` of a script, or of "-m" and a module, under torchrun, or without it if `count` is 0.

    Unless `fresh`, the ranks are forked, and this process stands in for torchrun: it hosts their store, and ends the
    others when one fails.
    """
    if fresh:
        return finished(start(*(torchrun(count) if count else []), *args, **variables))
    if count:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.TemporaryDirectory() as folder:
        output, errors = Path(folder, "1"), Path(folder, "2")
        output.touch()
        errors.touch()
        job, status, traceback = (count, folder, list(map(str, args)), environment() | variables), 0, ""
        try:
            torch.multiprocessing.start_processes(_as_main, job, count or 1, start_method="forkserver")
        except torch.multiprocessing.ProcessExitedException as failure:
            status = failure.exit_code
        except torch.multiprocessing.ProcessRaisedException as failure:
            status, traceback = 1, str(failure)
        return subprocess.CompletedProcess(args, status, output.read_text(), errors.read_text() + traceback)


def printed_by(count, *args, **options):
    done = run_program(count, *args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
