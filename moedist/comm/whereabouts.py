"""The words of a header that say which layer and which pass a rank is in, and the checks that all are in the same.

A rank gives each of its forwards a *serial*, which only it has to recognize. In the backward it returns every peer's
header to that peer, so a rank whose peers are in the same backward gets copies of its own. No counter is shared, and so
none can drift when ranks compile, recompute or replay CUDA graphs differently.

Serials are positive. Without budgets, a checkpoint's recomputation gives minus the first rank's serial in the forward
that it repeats, or 0 if it does not know that, as in compiled code.
"""

import itertools
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moedist.comm.alarm import assert_on_device
from moedist.comm.header import KEEPS, LAYER, NEED, SERIAL, blank_header, serial_unit
from moedist.comm.kept import KeptResults, kept_on
from moedist.runtime import compat
from moedist.runtime.pipelines import notice_stage, notice_stage_of_exchange
from moedist.runtime.stage import define_op

LAYER_NAMES: dict[int, str] = {}  # by their numbers, which start at 1
ADVICE = (
    "all ranks must run the same layers and micro-batches in the same order, so draw whatever skips a layer or a "
    "backward from a seed that they share"
)
_forwards = itertools.count()


def _new_serial() -> int:
    return next(_forwards) % 2**30 + 1


class Whereabouts:
    """Says in one forward's header which layer and which pass the rank is in.

    `layer` is the layer's number. A compiled graph takes it as a tensor, so that one graph serves every layer.
    """

    kept: KeptResults | None = None  # only in an eager checkpoint that a peer has compiled

    def __init__(self, layer: int | Tensor, group_name: str, budgets: bool):
        self._layer, self._budgets, self._starting, self._first = layer, budgets, list[object](), None
        # With budgets the host reads no header. No size then depends on the batch, so any recomputations go together.
        if not budgets and not compat.tracing() and compat.may_be_checkpointed():
            self._key = group_name, int(layer)
            self._starting, repeating = compat.enclosing_checkpoints()
            self._first = None if repeating is None else _serials_of(repeating).get(self._key, 0)
            if repeating is not None and (results := kept_on(repeating).get(self._key)):
                self.kept = KeptResults(results, True)

    def header(self, terms: str, need: int, bitmap: Tensor) -> Tensor:
        """`blank_header` with the layer and the serial, for the forward that has this routing bitmap."""
        device = bitmap.device
        if compat.tracing():
            layer = self._layer if isinstance(self._layer, Tensor) else None
            return _stamp_op(blank_header(terms, need, device), layer, self._budgets)
        if self._first is None:
            notice_stage_of_exchange(bitmap)
        serial = _new_serial() if self._first is None else -self._first
        return torch.add(blank_header(terms, need, device, int(self._layer)), serial_unit(device), alpha=serial)

    def remember(self, got: Tensor) -> None:
        """Leave a name for this forward, which all ranks share, on the checkpoints that will repeat it."""
        for checkpoint in self._starting:
            _serials_of(checkpoint).setdefault(self._key, abs(int(got.numpy()[0, SERIAL])))
        if self._starting and self.kept is None and KEEPS in got.numpy()[:, NEED]:
            results = kept_on(self._starting[0]).setdefault(self._key, deque())
            self.kept = KeptResults(results, False, nested=len(self._starting) > 1)


def _serials_of(checkpoint: object) -> dict[tuple[str, int], int]:
    return vars(checkpoint).setdefault("moedist_serials", {})


def _stamped(blank: Tensor, layer: Tensor | None, budgets: bool) -> Tensor:
    header = blank.clone()
    if budgets or compat.backward_id() == -1:
        notice_stage()
        header[0, SERIAL].fill_(_new_serial())
    if layer is not None:
        header[0, LAYER].copy_(layer)
    return header


def _returned(got: Tensor, after: Sequence[Tensor]) -> Tensor:
    return got.bitwise_not()


_stamp_op = define_op("stamp_header", _stamped, lambda blank, *_: torch.empty_like(blank))
_return_op = define_op("return_headers", _returned, lambda got, _: torch.empty_like(got))


def returned(got: Tensor, after: Sequence[Tensor]) -> Tensor:
    """A backward's headers: those that its forward got, inverted so that no forward takes them for a peer's.

    The tensors in `after` are not read. They keep the compiler from moving this transfer into the forward, or ahead of
    those that a checkpoint repeats.
    """
    return (_return_op if compat.tracing() else _returned)(got, after)


def check_forward(got: np.ndarray) -> None:
    """Raise unless all the headers come from one forward of one layer."""
    needs, serials, layers = got[:, NEED : LAYER + 1].T.tolist()
    passes = {min(serial, 1) for serial in serials} - {0}
    if min(needs) < 0 or len(set(layers)) > 1 or len(passes) > 1:
        raise ValueError(_problem(got))


def _check_backward(got: Tensor, budgets: bool) -> None:
    same = (got[:, NEED:] == got[:1, NEED:]).all()
    if not got.is_cpu:
        message = "moedist: ranks are in the backwards of different layers or micro-batches, or some in a forward"
        (assert_on_device if budgets else compat.assert_async)(same, message)
    elif not same:
        raise ValueError(_problem(got.numpy()))


def _checked_position(position: Tensor, got: Tensor, budgets: bool) -> Tensor:
    _check_backward(got, budgets)
    return position.clone()


_backward_op = define_op("checked_backward", _checked_position, lambda position, *_: torch.empty_like(position))


def in_one_backward(position: Tensor, got: Tensor, budgets: bool) -> Tensor:
    """Fail unless all the headers are this rank's own from one forward, and otherwise return `position`.

    On a GPU this is a device-side assertion. Compiled code gets a copy, which keeps the check ahead of the rows.
    """
    if compat.tracing():
        return _backward_op(position, got, budgets)
    with compat.without_dispatch_modes():
        _check_backward(got, budgets)
    return position


def _problem(got: np.ndarray) -> str:
    places = []
    for row in got:
        backward = row[NEED] < 0
        serial, layer = (~row if backward else row)[SERIAL : LAYER + 1].tolist()
        kind = "backward" if backward else "forward" if serial > 0 else "recomputation"
        name = f"sharded layer {layer}" if layer else "comm.dispatch"
        places.append(f"the {kind} of {name}" + (f" ({LAYER_NAMES[layer]})" if LAYER_NAMES.get(layer) else ""))
    if len(set(places)) == 1:
        return f"the ranks are all in {places[0]}, but of different micro-batches; {ADVICE}"
    return f"the ranks are in different places, [{', '.join(places)}] by rank; {ADVICE}"
