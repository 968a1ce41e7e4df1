"""Telling the second forward of an activation checkpoint from the first."""

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def recomputing() -> bool:
    """Whether a backward is running this code."""
    return torch._C._current_graph_task_id() != -1


def unrecorded() -> contextlib.AbstractContextManager[Any]:
    """For ops that only one of the two forwards runs. Selective checkpointing must see the same in both."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
