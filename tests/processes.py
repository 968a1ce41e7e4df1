"""Running Python afresh, without Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def environment():
    path = os.pathsep.join([str(ROOT), str(ROOT / "scripts"), os.environ.get("PYTHONPATH", "")])
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {"PYTHONPATH": path}


def start(*args, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *args], cwd=ROOT, env=environment() | variables, **pipes)


def finished(process):
    output, errors = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def output_of(process):
    done = finished(process)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python(*args):
    return output_of(start(*args))


def torchrun(ranks):
    """The arguments of Python that start so many ranks on loopback."""
    rendezvous = "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    return "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous
