"""`Joiner`: the rows of several chunks, in the order that they would have had in one."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moedist.comm.permute import gather_pairs
from moedist.comm.plan import ExchangePlan
from moedist.comm.rows import Rows, fields_of, rows_from
from moedist.experts.flows.base import Pairs
from moedist.router.routing import Routing


class Joiner:
    """From each chunk's received routing and pairs. `pairs` is those of all chunks together."""

    def __init__(self, plan: ExchangePlan, routings: Sequence[Routing], pairs: Sequence[Pairs]):
        self._plan = plan
        *starts, room = itertools.accumulate((chunk.pairs for chunk in plan.chunks), initial=0)
        bitmap = self._by_sender([routing.bitmap for routing in routings])
        weights = self._by_sender([routing.weights for routing in routings])
        self.pairs = Pairs.of(Routing(bitmap, weights, routings[0].num_experts), plan.experts, room)
        # A (row, slot) names the same pair on both sides. Slots without one go to a spare last place.
        before = self._by_sender([part.position + start for part, start in zip(pairs, starts, strict=True)])
        after = torch.where(self.pairs.position < 0, room, self.pairs.position).long()
        self._source = before.new_full((room + 1,), -1).scatter_(0, after.flatten(), before.flatten())[:room]

    def _by_sender(self, fields: Sequence[Tensor]) -> Tensor:
        runs = [field.split(list(chunk.receive)) for field, chunk in zip(fields, self._plan.chunks, strict=True)]
        return torch.cat([run for of_sender in zip(*runs, strict=True) for run in of_sender])

    def rows(self, parts: Sequence[Rows]) -> Rows:
        """Of received rows."""
        return rows_from([self._by_sender(fields) for fields in zip(*map(fields_of, parts), strict=True)], parts[0])

    def pair_rows(self, parts: Sequence[Rows]) -> Rows:
        """Of one row per pair."""
        joined = rows_from([self._by_pair(fields) for fields in zip(*map(fields_of, parts), strict=True)], parts[0])
        return joined if isinstance(joined, Tensor) else replace(joined, groups=self.pairs.groups)

    def _by_pair(self, fields: Sequence[Tensor]) -> Tensor:
        field = torch.cat(list(fields))
        if field.ndim == 1:
            return gather_pairs(field[:, None], self._source)[:, 0]
        return gather_pairs(field, self._source) if field.shape[1] else field  # 8-bit rows have no block scales
