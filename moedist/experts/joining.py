"""`Joiner`: puts the rows of several chunks in the order that they would have had in one.

A weight gradient's GEMM for each chunk would round differently, and would write the gradient once for each.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moedist.comm.layout import Packed
from moedist.comm.plan import Sharding
from moedist.experts.backends.values import Pairs, WgradInputs
from moedist.gemm.operands.permute import permute
from moedist.quant.qtensor import QTensor, fields_of
from moedist.router.routing import Routing


class Joiner:
    """Joins the chunks' inputs for either weight gradient.

    It finds their order from the headers that this rank received, and the up GEMM's inputs, whose tokens are `Packed`.
    """

    def __init__(self, sharding: Sharding, headers: Tensor, chunks: Sequence[WgradInputs[Any, Any]]):
        *starts, room = itertools.accumulate((chunk.pairs.groups.rows for chunk in chunks), initial=0)
        bitmap = torch.cat([chunk.tokens.bitmap for chunk in chunks])
        weights = torch.cat([chunk.tokens.weights for chunk in chunks])
        counts = headers[:, : 2 * len(chunks) : 2]
        rows = _by_sender(counts if sharding.room is None else torch.full_like(counts, sharding.room), bitmap.shape[0])
        routing = Routing(permute(bitmap, rows), permute(weights, rows), sharding.num_experts)
        pairs = Pairs.of(routing, sharding.experts, room)
        self._pairs = replace(pairs, source=permute(rows[:, None], pairs.source)[:, 0])
        # A (row, slot) names the same pair on both sides. Slots without one go to a spare last place.
        before = torch.cat([chunk.pairs.position + start for chunk, start in zip(chunks, starts, strict=True)])
        after = torch.where(pairs.position < 0, room, pairs.position).long()
        source = before.new_full((room + 1,), -1).scatter_(0, after.flatten(), permute(before, rows).flatten())
        self._source = source.narrow(0, 0, room)

    def __call__(self, chunks: list[WgradInputs[Any, Any]]) -> WgradInputs[Any, Any]:
        """Take one matrix's inputs out of their list, and join them."""
        tokens = Packed(torch.cat([chunk.tokens.data for chunk in chunks]), chunks[0].tokens.layout).rows
        parts, down = [chunk.hidden for chunk in chunks], chunks[0].down
        chunks.clear()
        fields = [self._by_pair(each) for each in zip(*map(fields_of, parts), strict=True)]
        hidden: Any = fields[0]
        if isinstance(parts[0], QTensor):
            joined = dict(zip(("codes", "scales", "outer_scale"), fields, strict=True))
            hidden = replace(parts[0], **joined, layout="plain", groups=self._pairs.groups)  # type: ignore[arg-type]
        return WgradInputs(tokens, hidden, self._pairs, down)

    def _by_pair(self, fields: Sequence[Tensor]) -> Tensor:
        """Join tensors that have a row for each pair."""
        field = torch.cat(list(fields))
        if field.ndim == 1:
            return permute(field[:, None], self._source)[:, 0]
        return permute(field, self._source) if field.shape[1] else field  # 8-bit rows have no block scales


def _by_sender(counts: Tensor, rows: int) -> Tensor:
    """List the rows of all chunks with rank 0's first, and so on, from how many [W, chunks] each rank sent in each."""
    ends = counts.flatten().cumsum(0, dtype=torch.int32)
    ends_by_chunk = counts.T.flatten().cumsum(0, dtype=torch.int32).view(counts.T.shape).T.flatten()
    row = torch.arange(rows, dtype=torch.int32, device=counts.device)
    return row + (ends_by_chunk - ends).index_select(0, torch.searchsorted(ends, row, right=True))
