"""Dispatch, which takes each token's row to its experts' ranks, and combine, which sums what comes back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from moedist.comm.permute import gather_pairs, sum_pairs
from moedist.comm.plan import ExchangePlan
from moedist.comm.wire import all_to_all, pack_rows, unpack_rows
from moedist.quant.qtensor import QTensor

Rows = TypeVar("Rows", Tensor, QTensor)


def dispatch(plan: ExchangePlan, tokens: Rows, *extras: Tensor) -> tuple[Rows, list[Tensor]]:
    """Send one row per (token, rank), which holds the token and its row of each of `extras`.

    Quantized tokens have plain scales and an outer scale per row. What is returned are views of the received bytes.
    """
    if plan.group is None or plan.order is None:
        return tokens, list(extras)
    if isinstance(tokens, Tensor):
        fields = [tokens, *extras]
    else:
        assert tokens.outer_scale is not None
        fields = [tokens.codes, tokens.scales, tokens.outer_scale, *extras]
    rows = gather_pairs(pack_rows(fields), plan.order.source[: sum(plan.send)])
    got = unpack_rows(all_to_all(rows, plan.send, plan.receive, plan.group), fields)
    if isinstance(tokens, Tensor):
        return got[0], got[1:]
    return replace(tokens, codes=got[0], scales=got[1], outer_scale=got[2]), got[3:]


def combine(plan: ExchangePlan, partials: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Return each received row's results [R, ·] to its token, and sum them there in rank order, into `dtypes`."""
    if plan.group is None or plan.order is None:
        return [partial.to(dtype) for partial, dtype in zip(partials, dtypes, strict=True)]
    returned = unpack_rows(all_to_all(pack_rows(partials), plan.receive, plan.send, plan.group), partials)
    return [sum_pairs(rows, plan.order.position, dtype) for rows, dtype in zip(returned, dtypes, strict=True)]
