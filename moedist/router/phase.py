"""Telling the second forward of an activation checkpoint from the first."""

import torch


def recomputing() -> bool:
    """Whether a backward is running this code."""
    return torch._C._current_graph_task_id() != -1
