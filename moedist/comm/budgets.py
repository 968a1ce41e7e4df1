"""The checks of an exchange whose buffers have stated sizes, so that the host needs no count from the device."""

import torch
from torch import Tensor

from moedist.comm.alarm import assert_on_device
from moedist.comm.header import LAYER, NEED, check_terms
from moedist.comm.whereabouts import check_forward
from moedist.runtime import compat
from moedist.runtime.sizes import cdiv
from moedist.runtime.stage import define_op, stage


def _checked_demand(got: Tensor, terms: str) -> Tensor:
    """Check the headers' terms, and return for each peer the most rows and pairs that a chunk brings this rank."""
    if got.is_cpu:
        check_forward(got.numpy())
        check_terms(got.numpy(), terms)
    else:
        same = (got[:, LAYER:] == got[:1, LAYER:]).all()
        differences = "layer, pass, recipe, sizes, k, dtype, exchange, need for a gradient or compiled checkpoint"
        assert_on_device(same, f"moedist: ranks differ in {differences}")
    return _demand(got)


@stage("budgets")
def _demand(got: Tensor) -> Tensor:
    rows, pairs = got[:, 0:NEED:2].amax(), got[:, 1:NEED:2].sum(0, dtype=torch.int32).amax()
    return torch.stack([rows.expand(got.shape[0]), pairs.expand(got.shape[0])], 1)


def _check_budgets(demands: Tensor, max_rows: int, max_pairs: int, chunks: int) -> None:
    most = demands.amax(0)
    for name, budget, needed in zip(("max_rows", "max_pairs"), (max_rows, max_pairs), most, strict=True):
        fits, problem = needed <= cdiv(budget, chunks), f"this batch overflows exchange.{name}={budget}"
        if not most.is_cpu:
            assert_on_device(fits, f"moedist: {problem}; raise that budget")
        elif not fits:
            raise ValueError(f"{problem}; {int(needed) * chunks} would hold it")


def _checked_position(position: Tensor, demands: Tensor, max_rows: int, max_pairs: int, chunks: int) -> Tensor:
    _check_budgets(demands, max_rows, max_pairs, chunks)
    return position.clone()


_demand_op = define_op("checked_demand", _checked_demand, lambda got, _: got.new_empty(got.shape[0], 2))
_position_op = define_op("checked_position", _checked_position, lambda position, *_: torch.empty_like(position))


def checked_demand(got: Tensor, terms: str) -> Tensor:
    """Fail unless the headers agree, and give what this rank needs of the budgets, as a row for each peer."""
    return (_demand_op if compat.tracing() else _checked_demand)(got, terms)


def within_budgets(position: Tensor, demands: Tensor, max_rows: int, max_pairs: int, chunks: int) -> Tensor:
    """Fail if any rank's demand is more than a chunk has room for, and otherwise return `position`.

    On a GPU this is a device-side assertion, which a CUDA graph keeps. Compiled code gets a copy of `position`, so that
    the compiler keeps the check, and keeps it ahead of the rows.
    """
    if compat.tracing():
        return _position_op(position, demands, max_rows, max_pairs, chunks)
    _check_budgets(demands, max_rows, max_pairs, chunks)
    return position
