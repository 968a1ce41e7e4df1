"""`StageLayout`: which ranks hold the same part of a model, as a checkpoint of a pipeline must know."""

import contextlib
import hashlib
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from moedist.comm.agreement import of_each_rank
from moedist.model.balance import counters_of
from moedist.runtime.pipelines import parts_with

Value = TypeVar("Value")
# The names of the groups that `_group_among` has made, for as long as the default process group lives.
_groups: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], str]]" = weakref.WeakKeyDictionary()


class StageLayout:
    """Sorts the ranks into *kinds*: those whose parameters have the same `names`, and that run the same stages.

    All ranks must make one, and call its methods together.

    kind: the first rank of this rank's kind.
    has_experts: whether any rank's modules have some.
    """

    def __init__(self, modules: Sequence[nn.Module], names: Iterable[str], has_experts: bool):
        whole, self._names = nn.ModuleList(modules), sorted(names)
        self._on_all_ranks = [each for module in modules for each in counters_of(module) if each.group_name is None]
        digest = hashlib.sha256(" ".join(self._names).encode()).digest()
        numbers = tuple(sorted({part.number for part in parts_with(whole.parameters())}))
        self._digests, seen, experts, lacking = zip(
            *of_each_rank((digest, numbers, has_experts, bool(self._on_all_ranks))), strict=True
        )
        self._kinds = list(zip(self._digests, seen, strict=True))
        self.kind = self._kinds.index((digest, numbers))
        self.has_experts, self._lacks_groups, self._is_pipeline = any(experts), any(lacking), any(seen)

    def of_each_kind(self, own: Value) -> list[Value]:
        """Gather the value of each kind's first rank, with this rank's kind first. With one kind it is `own`."""
        if len(set(self._kinds)) == 1:
            return [own]
        values: list[Any] = of_each_rank(own if self.kind == dist.get_rank() else None)
        return [values.pop(self.kind), *(value for value in values if value is not None)]

    def repeated_name(self) -> str | None:
        """Find a name that parameters have on several stages of a pipeline that has run."""
        counts = Counter(name for names in self.of_each_kind(self._names) for name in names if self._is_pipeline)
        return min((name for name, count in counts.items() if count > 1), default=None)

    @contextlib.contextmanager
    def balancing_by_stage(self) -> Iterator[None]:
        """In this block, a layer without a balancing group has the ranks that hold it, instead of all."""
        if not self._lacks_groups or len(set(self._digests)) == 1:
            yield
            return
        name = _group_among(tuple(map(self._digests.index, self._digests)))
        try:
            for counter in self._on_all_ranks:
                counter.group_name = name
            yield
        finally:
            for counter in self._on_all_ranks:
                counter.group_name = None


def _group_among(stages: tuple[int, ...]) -> str:
    """Name the group of the ranks that have this rank's entry in `stages`. It is made at the first call."""
    names = _groups.setdefault(dist.group.WORLD, {})
    if stages not in names:
        ranks = [[rank for rank, own in enumerate(stages) if own == stage] for stage in dict.fromkeys(stages)]
        own: Any = dist.new_subgroups_by_enumeration(ranks)[0]
        names[stages] = own.group_name
    return names[stages]
