"""Having `DistributedDataParallel` reduce the gradients in the last of several backwards only."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from moedist.experts.gradient_sum import GradientSum
from moedist.runtime import compat


@contextlib.contextmanager
def reducing_once(wrapper: DistributedDataParallel, micro_batches: int, sums: Sequence[GradientSum]) -> Iterator[None]:
    """DDP decides in a forward whether the next backward reduces, so all forwards but the last run under `no_sync`.

    A forward under the caller's own `no_sync` stays there, and then the reduction is the caller's business. `sums` are
    those of the wrapper's layers, which must hand over their gradients in a backward that reduces.
    """
    backwards, scope = set[int](), contextlib.ExitStack()
    in_charge = armed = unreduced = False

    @compat.outside_graph
    def before(*_: Any) -> None:
        nonlocal in_charge, armed
        if torch.is_grad_enabled():
            in_charge = wrapper.require_backward_grad_sync
            armed = in_charge and len(backwards) >= micro_batches - 1
            for each in sums:
                each.due = armed
            if not armed:
                scope.enter_context(wrapper.no_sync())

    @compat.outside_graph
    def after(_: Any, __: Any, output: Any) -> None:
        scope.close()
        for tensor in compat.tensors_in_output(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(count)

    def count(_: Tensor) -> None:
        nonlocal armed, unreduced
        if compat.backward_accumulates() and compat.backward_id() not in backwards:
            backwards.add(compat.backward_id())
            armed, unreduced = False, not armed

    with (
        wrapper.register_forward_pre_hook(before, prepend=True),
        wrapper.register_forward_hook(after, always_call=True),
    ):
        yield
    if in_charge and unreduced:
        raise RuntimeError(
            f"DistributedDataParallel has not reduced the gradients: moedist.accumulate was told of {micro_batches} "
            f"micro-batches, and saw {len(backwards)} backwards; give their true number, and start the last forward "
            "after all other backwards"
        )
