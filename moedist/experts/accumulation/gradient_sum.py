"""`GradientSum`: one layer's gradients inside `accumulate`, from its first backward until autograd gets them."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.experts.accumulation.held_grad import HeldGrad, grad_dtype_of
from moedist.experts.accumulation.matrix_sum import MatrixSum
from moedist.experts.backends.base import Backend
from moedist.experts.weights import Mlp
from moedist.experts.wgrad import GradientDtypes
from moedist.runtime import compat
from moedist.runtime.nested import flatten
from moedist.runtime.precision import without_autocast

CHANGED = "an expert weight's dtype or requires_grad has changed inside moedist.accumulate; set it outside the block"
REPLACED = "an expert's .grad was replaced while moedist.accumulate held it back; do that after the block"


class GradientSum:
    """Adds up one layer's gradients over the micro-batches. All of its uses in one backward count as one of those.

    parameters: the layer's, as an optimizer has them.
    gathered: whether FSDP puts others in their place for a forward.
    receivers: gives tensors without values, in the dtypes of the gradients, which they pass on to the parameters.
    due: whether each backward from now on must hand over what there is, whatever the count says.
    is_due: asked in each backward whether that has become so.
    has_run: set by each forward.
    before_last: called before the last backward's GEMMs, to free what is no longer needed.
    """

    def __init__(self, micro_batches: int, parameters: Sequence[Tensor], gathered: bool, receivers: Callable[[], Mlp]):
        self.parameters, self.gathered, self.receivers = parameters, gathered, receivers
        self.widened = any(grad_dtype_of(parameter) != parameter.dtype for parameter in parameters)
        self.sharded = any(isinstance(parameter, DTensor) for parameter in parameters)
        self.open, self.due, self.has_run, self.backwards = True, False, False, set[int]()
        self.is_due: Callable[[], bool] = lambda: False
        self.before_last: Callable[[], None] = lambda: None
        self._micro_batches = micro_batches
        self._held: list[tuple[Tensor, HeldGrad]] = []
        self._hooks = contextlib.ExitStack()
        self._stream: torch.cuda.Stream | None = None
        self._dtypes: Sequence[torch.dtype | None] = ()
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module is not inside the block."""
        return type(None), ()

    def joins(self, stored: Sequence[Tensor]) -> bool:
        """Whether this forward takes part. One that reads weights computed from the parameters does not."""
        self.has_run = True
        if self.gathered:
            return all(isinstance(each, nn.Parameter) for each in stored)
        return len(stored) == len(self.parameters) and all(map(operator.is_, stored, self.parameters))

    def postpones(self) -> bool:
        """Whether the running backward takes part. `torch.autograd.grad` must get its own gradient and no other."""
        return self.open and compat.backward_accumulates()

    def add(
        self, recomputed_in: int, backend: Backend[Any, Any], dtypes: GradientDtypes, mean: float, shares: list[Any]
    ) -> list[Tensor | None]:
        """Take what `parameter_gradients` has postponed out of its list, and give the `Mlp`'s gradients for autograd.

        `recomputed_in` is the backward that ran the forward, or −1. A reentrant checkpoint's own backward lies in it.
        """
        self.backwards.add(compat.backward_id() if recomputed_in == -1 else recomputed_in)
        wanted = dtypes.up, dtypes.down, dtypes.up_bias, dtypes.down_bias
        adapters = shares[len(wanted) :]  # small enough for autograd to add up
        del shares[len(wanted) :]
        try:
            self._follow_caller(next(share for share in shares if share is not None).device)
            if self._held and wanted != self._dtypes:
                raise RuntimeError(CHANGED)
            self._dtypes = wanted
            self._add(backend, mean, shares)
            if last := len(self.backwards) >= self._micro_batches:
                self.before_last()
            self.due = self.due or last or self.is_due()
            if self.due:
                return self._take() + adapters
            self._hold()
        except BaseException:  # a caller that goes on, as after running out of memory, must not get half a sum
            self._lose()
            raise
        return [None] * len(wanted) + adapters

    def _add(self, backend: Backend[Any, Any], mean: float, shares: list[Any]) -> None:
        for index, share in enumerate(shares[2:]):
            if share is not None:
                self._biases[index] = share if (earlier := self._biases[index]) is None else earlier + share
        for matrix, share in zip(self._matrices, shares, strict=False):
            if share is not None:
                matrix.add(backend, share, mean)
        shares.clear()

    def holds_any(self) -> bool:
        if self._held:
            self._follow_caller(self._held[0][0].device)
        return bool(self._held)

    def hand_over(self) -> None:
        """Give autograd what is held, in a backward of its own."""
        with torch.inference_mode(False), torch.enable_grad():
            receivers: Sequence[Any] = self.receivers()
        with torch.no_grad(), without_autocast(self.parameters[0].device):
            pairs = [(each, grad) for each, grad in zip(receivers, self._take(), strict=True) if grad is not None]
        torch.autograd.backward([each for each, _ in pairs], [grad.view(each.shape) for each, grad in pairs])

    def close(self) -> None:
        self.open = False
        self._lose()

    def _lose(self) -> None:
        """Drop what is held. Those gradients stay unreadable until `zero_grad`."""
        for _, held in self._held:
            held.lose()
        self._forget()

    def _forget(self) -> None:
        self._matrices, self._held = (MatrixSum(), MatrixSum()), []
        self._biases: list[Tensor | None] = [None, None]
        self._hooks.close()

    def _follow_caller(self, device: torch.device) -> None:
        """Catch up with a `zero_grad` or a change of stream since the last backward."""
        if any(parameter.grad is not held for parameter, held in self._held):
            if any(parameter.grad is not None for parameter, _ in self._held):
                raise RuntimeError(REPLACED)
            self._forget()
        if device.type != "cuda" or (self._stream and compat.raw_stream(device.index) == self._stream.cuda_stream):
            return
        stream = torch.cuda.current_stream(device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        for tensor in flatten([*(matrix.values() for matrix in self._matrices), self._biases])[1]:
            tensor.record_stream(stream)
        self._stream = stream

    def _hold(self) -> None:
        if not self._held:
            self._held = [(each, HeldGrad.put_on(each)) for each in self.parameters if each.requires_grad]
            for parameter, _ in self._held:
                self._hooks.enter_context(compat.hooks_waiting(parameter))
        for matrix, dtype in zip(self._matrices, self._dtypes, strict=False):
            if dtype is not None:
                matrix.keep(dtype)

    def _take(self) -> list[Tensor | None]:
        matrices = zip(self._matrices, self._dtypes[:2], strict=True)
        gradients = [None if dtype is None else matrix.take(dtype) for matrix, dtype in matrices]
        biases = zip(self._biases, self._dtypes[2:], strict=True)
        gradients += [None if total is None else total.to(dtype) for total, dtype in biases]
        for parameter, held in self._held:
            parameter.grad = held.earlier
        self._forget()
        return gradients
