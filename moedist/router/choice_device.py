"""Device code that picks the best columns of each row of a tile (see tile_device.py), by integer keys."""

import triton
import triton.language as tl

from moedist.router.tile_device import columns, row_max, row_sum

# Keys below that of −inf: a column that is out of the running can never win a tie.
OUT = tl.constexpr(-(2**31) + 1)
TAKEN = tl.constexpr(-(2**31) + 2)
INF = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)


@triton.jit
def keys_of(scores: tl.tensor) -> tl.tensor:
    """Map scores to int32 keys of the same order, with NaN the largest and the two zeros equal."""
    bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > INF, NAN, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _best(keys: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The lowest column that holds each row's largest key."""
    return -row_max(tl.where(keys == row_max(keys), -column, OUT))


@triton.jit
def choose(keys: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Mark the COUNT largest keys of each row that is `live`. Ties go to the lowest column.

    The quick way steps down through the distinct keys. As unsigned differences from one of them, the smaller keys wrap
    round to the top, so a step is one add-and-max a key. Only where keys repeat are they taken out one by one.
    """
    lowest = row_max(keys)
    for _ in range(COUNT - 1):
        lowest += row_max((keys - lowest).to(tl.uint32, bitcast=True)).to(tl.int32, bitcast=True)
    if tl.max((live & (row_sum((keys >= lowest).to(tl.int32)) != COUNT)).to(tl.int32)):
        column = columns(8 * tl.arange(0, keys.shape[2])[None, None, :])
        for _ in range(COUNT):
            keys = tl.where(column == _best(keys, column), TAKEN, keys)
        keys = tl.where(keys == TAKEN, lowest, OUT - 1)
    return keys >= lowest


@triton.jit
def best_groups(
    scores: tl.tensor, real: tl.tensor, group_of_expert: tl.tensor,
    GROUPS: tl.constexpr, WINNERS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Mark the experts of the WINNERS groups whose WIDTH best scores have the largest sums.

    In `scores` and `real`, both the groups and their number are padded to powers of two.
    """
    ROWS: tl.constexpr = scores.shape[1]
    RUNS: tl.constexpr = triton.next_power_of_2(GROUPS)
    BY_GROUP: tl.constexpr = (8, ROWS * RUNS, scores.shape[2] // RUNS)
    keys = tl.reshape(tl.where(real, keys_of(scores), OUT), BY_GROUP)
    best = choose(keys, tl.arange(0, ROWS * RUNS)[None, :, None] % RUNS < GROUPS, WIDTH)
    totals = tl.reshape(row_sum(tl.where(best, tl.reshape(scores, BY_GROUP), 0.0)), (1, ROWS, RUNS))
    group = tl.arange(0, RUNS)[None, None, :]
    keys = tl.where(group < GROUPS, keys_of(totals), OUT)
    allowed = tl.zeros((8, ROWS, group_of_expert.shape[2]), tl.int1)
    for _ in range(WINNERS):
        winner = _best(keys, group)
        allowed |= group_of_expert == winner
        keys = tl.where(group == winner, TAKEN, keys)
    return allowed
