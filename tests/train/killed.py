"""The trainer, sent SIGKILL in its second save: `python -m tests.train.killed writing|deleting OVERRIDES`."""

import os
import shutil
import signal
import sys

import torch.distributed.checkpoint as dcp

from moedist.train.__main__ import main


def die_at(owner, name, when):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        if when(*args):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


if __name__ == "__main__":
    if sys.argv.pop(1) == "writing":
        die_at(dcp.FileSystemWriter, "finish", lambda writer, *_: "step-000004" in str(writer.path))
    else:
        die_at(shutil, "rmtree", lambda path, *_: "step-000002" in str(path))
    main()
