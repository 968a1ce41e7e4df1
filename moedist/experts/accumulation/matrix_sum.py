"""`MatrixSum`: the gradient of one of the experts' matrices over several backwards, in few GEMMs."""

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moedist.experts.backends.base import Backend
from moedist.experts.backends.values import Pairs, WgradInputs
from moedist.gemm.operands.place import empty_rows, joined_ends, place_pairs, place_rows
from moedist.quant.groups import make_groups
from moedist.runtime.nested import flatten
from moedist.runtime.replay import recorded

Inputs = WgradInputs[Any, Any]
# Joining copies the inputs, so those of more than this share of a float32 sum's size are added to one at once.
LARGEST_SHARE = 1 / 4


class MatrixSum:
    """Holds the backwards' wgrad inputs while they are smaller than the gradient, and after that their float32 sum."""

    def __init__(self) -> None:
        self._held: list[Inputs] = []
        self._bytes = 0
        self._sum: list[Tensor] = []  # a list, so that a stage can free it
        self._backend: Backend[Any, Any]
        self._mean = 1.0

    def values(self) -> list[Inputs | Tensor]:
        return [*self._held, *self._sum]

    def add(self, backend: Backend[Any, Any], inputs: Inputs, mean: float) -> None:
        """Take one backward's inputs. The caller must then call `keep` or `take`."""
        if self._held and (backend, mean) != (self._backend, self._mean):
            self._sum = [self._multiply(torch.float32)]
        self._backend, self._mean = backend, mean
        self._held.append(inputs)

    def keep(self, dtype: torch.dtype) -> None:
        """Hold the latest inputs, or add all to the sum if they are too large for a gradient in `dtype`."""
        inputs = replace(self._held[-1], permuted=None)
        values = len(inputs.pairs.groups) * inputs.tokens.shape[1] * inputs.hidden.shape[1]
        storages = (tensor.untyped_storage() for tensor in flatten(inputs)[1])
        size = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        self._bytes += size
        if self._sum or self._bytes > values * dtype.itemsize or size > values * 4 * LARGEST_SHARE:
            del inputs
            self._sum = [self._multiply(torch.float32)]
        elif isinstance(inputs.tokens, Tensor):  # these may be the caller's x or dy, which it is free to overwrite
            self._held[-1] = replace(inputs, tokens=inputs.tokens.clone())
        else:
            self._held[-1] = inputs

    def take(self, dtype: torch.dtype) -> Tensor:
        """The gradient of all that was added, rounded once."""
        return self._multiply(dtype) if self._held else self._sum.pop().to(dtype)

    def _multiply(self, dtype: torch.dtype) -> Tensor:
        held, self._held, self._bytes = self._held, [], 0
        return _gradient(self._backend, held if len(held) == 1 else [join(held)], self._sum, dtype, self._mean)


@recorded
def _gradient(
    backend: Backend[Any, Any], inputs: list[Inputs], earlier: list[Tensor], dtype: torch.dtype, mean: float
) -> Tensor:
    return backend.wgrad(backend.wgrad_operands(inputs.pop()), dtype, mean, earlier.pop() if earlier else None)


def join(parts: list[Inputs]) -> Inputs:
    """The inputs that one batch of all the parts' tokens would have given. It empties `parts`, to free them.

    No recording takes the whole list, since each length would need its own.
    """
    *firsts, tokens = itertools.accumulate((part.tokens.shape[0] for part in parts), initial=0)
    ends, rows = torch.stack([part.pairs.groups.ends for part in parts]), sum(part.pairs.groups.rows for part in parts)
    joined, shifts = _room(parts[0], ends, tokens, rows)
    for first, shift in zip(firsts, shifts.unbind(), strict=True):
        _place(parts.pop(0), joined, shift, first)
    return joined


@recorded
def _room(like: Inputs, ends: Tensor, tokens: int, rows: int) -> tuple[Inputs, Tensor]:
    total, shifts = joined_ends(ends)
    groups, source = make_groups(total, rows), like.pairs.source
    pairs = Pairs(groups, source.new_zeros(rows), source.new_empty(0), like.pairs.weights.new_zeros(rows))
    sides = empty_rows(like.tokens, tokens, None), empty_rows(like.hidden, rows, groups)
    return WgradInputs(*sides, pairs, like.down), shifts


@recorded
def _place(part: Inputs, joined: Inputs, shifts: Tensor, first: int) -> None:
    place_rows(part.tokens, joined.tokens, first)
    pairs = [(each.source, each.weights) for each in (part.pairs, joined.pairs)]
    place_pairs(part.hidden, joined.hidden, part.pairs.groups, shifts, pairs[0], pairs[1], first)
