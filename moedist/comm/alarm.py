"""Ending a process in which an assertion has failed inside a CUDA graph.

If the graph also holds NCCL's transfers, the driver may never return from the next wait, so no exception comes.
"""

import functools
import os
import sys
import threading
import time
from typing import Any

import torch
from torch import Tensor

from moedist.runtime import compat

PROBLEM = "a CUDA graph overflowed its exchange budgets, or its ranks were in different layers or passes"
GRACE_SECONDS = 15  # time for a process that did get the exception to exit by itself


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless `condition` holds. A capture must follow an eager call, since it cannot allocate pinned memory."""
    healthy = _flag()
    if torch.cuda.is_current_stream_capturing():
        healthy.copy_(condition, non_blocking=True)
    compat.assert_async(condition, message)


@functools.cache
@torch.inference_mode(False)
def _flag() -> Tensor:
    healthy = torch.ones((), dtype=torch.bool, device="cpu", pin_memory=True)
    threading.Thread(target=_watch, args=(healthy.numpy(),), name="moedist alarm", daemon=True).start()
    return healthy


def _watch(healthy: Any) -> None:
    while healthy:
        time.sleep(1)
    time.sleep(GRACE_SECONDS)
    try:
        print(f"moedist: {PROBLEM}; ending the process", file=sys.stderr, flush=True)
    finally:
        os._exit(1)
