"""What a rank does to its rows on either side of a transfer. Each function here only allocates and launches."""

import torch
from torch import Tensor

from moedist.comm.layout import Layout, Packed
from moedist.comm.packing import pack_rows
from moedist.comm.plan import Sharding
from moedist.comm.sums import Sums, sum_pairs, sum_ranks, unpermute
from moedist.quant.formats import E4M3, Format
from moedist.router.routing import Routing
from moedist.runtime.stage import stage


def pack_tokens(
    sharding: Sharding, position: Tensor, x: Tensor, form: Format | torch.dtype, routing: Routing | None = None,
    seed: Tensor | None = None,
) -> list[Packed]:  # fmt: skip
    """Each chunk's rows in the order in which they are sent. A buffer has room for any routing, or the budget."""
    x, chunks = x.contiguous(), []
    bitmap, weights = (None, None) if routing is None else (routing.bitmap.contiguous(), routing.weights.contiguous())
    layout = Layout(form, x.shape[1], *(0 if each is None else each.shape[1] for each in (bitmap, weights)))
    for run in sharding.runs(x.shape[0]):
        if sharding.room is None:
            data = x.new_empty(run[1] * position.shape[1], layout.starts.length, dtype=torch.uint8)
        else:  # unused rows travel too, and their bitmaps must be empty
            data = x.new_zeros(sharding.ranks * sharding.room, layout.starts.length, dtype=torch.uint8)
        chunks.append(Packed(data, layout))
        pack_rows(chunks[-1], x, bitmap, weights, position, run, seed)
    return chunks


def pack_results(sharding: Sharding, results: Tensor, d_weights: Tensor | None, position: Tensor) -> Packed:
    """The rows that go back: the sum of each received row's pairs, and in a backward its weights' gradients."""
    (rows, top_k), narrow = position.shape, sharding.options.return_bits == 8
    layout = Layout(E4M3 if narrow else results.dtype, results.shape[1], 0, 0 if d_weights is None else top_k)
    out = Packed(results.new_empty(rows, layout.starts.length, dtype=torch.uint8), layout)
    if narrow:
        sums = unpermute(results, d_weights, position, results.dtype)
        pack_rows(out, sums.values, None, sums.weights, None, (0, rows), None)
    elif d_weights is None:
        sum_pairs(results, None, position, Sums(out.data.view(results.dtype), None))
    else:  # the two views include the row's gaps, so that those are written as zeros
        start = layout.starts.weights
        values = out.data.view(results.dtype)[:, : start // results.itemsize]
        sum_pairs(results, d_weights, position, Sums(values, out.data.view(torch.float32)[:, start // 4 :]))
    return out


@stage("finish")
def sum_returns(sharding: Sharding, position: Tensor, chunks: list[Packed], dtype: torch.dtype) -> Sums:
    """Sum each token's returned rows, in the order of the ranks that they come from."""
    out = Sums.empty(position, chunks[0].layout.width, dtype, chunks[0].layout.top_k)
    for chunk, run in zip(chunks, sharding.runs(position.shape[0]), strict=True):
        sum_ranks(chunk, position, run, out)
    return out
