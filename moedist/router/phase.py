"""Which kind of forward is running. Activation checkpointing runs each twice, and only one of the two may count."""

import torch


def recomputing() -> bool:
    """Whether this forward is run by a backward, as the second of a checkpoint's two is."""
    return torch._C._current_graph_task_id() != -1


def inside_autograd_function() -> bool:
    """Whether gradients are off only because this is the first forward of a reentrant checkpoint.

    An autograd function's forward turns off both modes of differentiation, and `no_grad` only the backward one.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
