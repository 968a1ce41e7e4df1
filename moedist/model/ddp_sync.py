"""Having `DistributedDataParallel` reduce the gradients in the last of several backwards only."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from moedist.experts.accumulation.gradient_sum import GradientSum
from moedist.runtime import compat


class _Schedule:
    """Runs all forwards but the last under `no_sync`, since DDP decides in a forward whether its backward reduces.

    A caller that uses `no_sync` itself makes that choice instead. `sums` are those of the wrapper's layers.
    """

    def __init__(self, wrapper: DistributedDataParallel, micro_batches: int, sums: Sequence[GradientSum]):
        self._wrapper, self._micro_batches, self._sums = wrapper, micro_batches, sums
        self._in_charge = not wrapper.static_graph  # which has no `no_sync`
        self._reducing = self._unreduced = self._had_gradient = False
        self._backwards = self._layers_backwards = 0
        self._no_sync = contextlib.ExitStack()

    def note_gradient(self, _: object) -> None:
        self._had_gradient = True

    def _count(self) -> None:
        """Count all backwards between two forwards as one, since a reentrant checkpoint starts its own."""
        layers_backwards = sum(len(each.backwards) for each in self._sums)
        if self._had_gradient or layers_backwards > self._layers_backwards:
            self._backwards += 1
            self._unreduced = not self._reducing
        self._had_gradient, self._layers_backwards = False, layers_backwards

    @compat.outside_graph
    def before_forward(self, *_: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._count()
        allowed = self._wrapper.require_backward_grad_sync
        self._in_charge &= allowed
        self._reducing = allowed and (not self._in_charge or self._backwards >= self._micro_batches - 1)
        for each in self._sums:
            each.due, each.has_run = each.due or self._reducing, False
        if not self._reducing:
            self._no_sync.enter_context(self._wrapper.no_sync())

    @compat.outside_graph
    def after_inner_forward(self, *_: Any) -> None:
        """Give a layer that the last forward has skipped its `.grad`, before DDP looks for unused parameters."""
        for each in self._sums if self._reducing and torch.is_grad_enabled() else ():
            if not each.has_run and not each.sharded and each.holds_any():
                each.hand_over()

    @compat.outside_graph
    def after_forward(self, *_: Any) -> None:
        self._no_sync.close()

    def check(self) -> None:
        self._count()
        if self._in_charge and self._unreduced:
            raise RuntimeError(
                f"DistributedDataParallel has not reduced the gradients: moedist.accumulate was told of "
                f"{self._micro_batches} micro-batches, and saw {self._backwards} in turn; give their true number, and "
                "run each one's backward before the next forward"
            )


@contextlib.contextmanager
def reducing_once(wrapper: DistributedDataParallel, micro_batches: int, sums: Sequence[GradientSum]) -> Iterator[None]:
    schedule = _Schedule(wrapper, micro_batches, sums)
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(wrapper.register_forward_pre_hook(schedule.before_forward, prepend=True))
        hooks.enter_context(wrapper.register_forward_hook(schedule.after_forward, always_call=True))
        if wrapper.find_unused_parameters:
            hooks.enter_context(wrapper.module.register_forward_hook(schedule.after_inner_forward))
        for parameter in wrapper.parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(schedule.note_gradient))
        yield
    schedule.check()
