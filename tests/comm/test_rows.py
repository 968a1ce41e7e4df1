"""The plan, and rows on the wire: how they are written, read and summed."""

import pytest
import torch

from moedist import ExchangeConfig
from moedist.comm.header import NEED, NEEDS, blank_header
from moedist.comm.layout import Layout, Packed
from moedist.comm.packing import pack_rows
from moedist.comm.plan import Sharding, plan_rows
from moedist.comm.rows import pack_results, pack_tokens, sum_returns
from moedist.comm.sums import unpermute
from moedist.quant.formats import E4M3, MXFP4, NVFP4, Format
from moedist.quant.formats.rounding import draw_seed
from moedist.quant.outputs import Outputs
from moedist.quant.qtensor import fields_of
from moedist.quant.rows import quantize_rows
from moedist.router import Routing, bitmap_to_bytemap
from tests.sides import all_same, error, same_bytes


def planned(device, tokens, ranks, span, top_k, **options):
    """Some tokens have fewer than k experts, or none."""
    index = torch.randint(-span, ranks * span, (tokens, top_k), device=device)
    routing = Routing.from_indices(index, torch.rand(index.shape, device=device), ranks * span)
    sharding, blank = Sharding(range(span), ranks, ExchangeConfig(**options)), blank_header('{"k": 1}', NEEDS, device)
    position, headers = plan_rows(routing, sharding, blank)
    assert (headers[:, NEED:] == blank[:, NEED:]).all() and not headers[:, 2 * sharding.options.chunks : NEED].any()
    return routing, sharding, position, headers


@pytest.mark.parametrize(
    ("tokens", "ranks", "span", "top_k", "options"),
    [
        (0, 2, 3, 2, {}),
        (2, 2, 1, 1, {"chunks": 3}),
        (128, 3, 13, 5, {}),
        (140, 33, 8, 4, {}),
        (60, 4, 3, 3, {"max_rows": 21, "max_pairs": 1, "chunks": 2}),
        (301, 8, 16, 8, {"chunks": 2}),
    ],
)
def test_rows_are_listed_by_rank_and_then_by_token(tokens, ranks, span, top_k, options, device):
    routing, sharding, position, headers = planned(device, tokens, ranks, span, top_k, **options)
    pairs, room = (
        bitmap_to_bytemap(routing.bitmap, ranks * span).view(tokens, ranks, span).sum(2).tolist(),
        sharding.room,
    )
    want = [[] for _ in range(tokens)]
    for chunk, (first, count) in enumerate(sharding.runs(tokens)):
        start = 0
        for rank in range(ranks):
            sent = [token for token in range(first, first + count) if pairs[token][rank]]
            assert headers[rank, 2 * chunk : 2 * chunk + 2].tolist() == [len(sent), sum(pairs[t][rank] for t in sent)]
            for place, token in enumerate(sent):
                want[token].append(start + place if room is None or place < room else -1)
            start += room or len(sent)
    assert position.tolist() == [rows + [-1] * (min(top_k, ranks) - len(rows)) for rows in want]


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(
    ("form", "width"),
    [(torch.bfloat16, 5), (torch.float32, 1030), (E4M3, 48), (MXFP4, 96), (NVFP4, 1072), (NVFP4, 48)],
    ids=["bf16", "float32", "e4m3", "mxfp4", "wide", "nvfp4"],
)
def test_each_row_holds_its_token_s_fields_and_zeros_between(form, width, gradient, device):
    routing, sharding, position, _ = planned(device, 11, 3, 7, 2, chunks=2)
    x, quantized = torch.randn(11, width, device=device), isinstance(form, Format)
    seed = draw_seed(device, gradient and quantized and form.is_fp4)
    fields = fields_of(quantize_rows(x, Outputs("plain", None, form), seed=seed).packed if quantized else x.to(form))
    chunks = pack_tokens(sharding, position, x, form, None if gradient else routing, seed)
    for chunk, (first, count) in zip(chunks, sharding.runs(11), strict=True):
        token, slot = (position[first : first + count] >= 0).nonzero(as_tuple=True)
        got, token = Packed(chunk.data[position[first + token, slot]], chunk.layout), first + token
        assert all_same(fields_of(got.rows), [field[token] for field in fields])
        assert gradient or all_same([got.bitmap, got.weights], [routing.bitmap[token], routing.weights[token]])
        for field in (*fields_of(got.rows), got.bitmap, got.weights):
            field.zero_()
        assert got.data.shape[1] % 16 == 0 and not got.data.any()


@pytest.mark.parametrize("width", [1, 1056, 37])
def test_pairs_are_summed_into_strided_rows_with_their_weights_gradients(width, device):
    pairs, d_weights = torch.randn(20, width + 16, device=device).bfloat16()[:, :width], torch.randn(20, device=device)
    position = torch.randint(-1, 19, (30, 3), dtype=torch.int32, device=device)
    pairs[-1] = d_weights[-1] = torch.nan  # where −1 would land
    sums = unpermute(pairs, d_weights, position, torch.float32)
    assert error(sums.values, torch.where(position[..., None] >= 0, pairs[position].double(), 0).sum(1)) < 1e-7
    assert same_bytes(sums.weights, torch.where(position >= 0, d_weights[position], 0))
    for extra, weights in ((None, sums.weights[:, :0]), (d_weights, sums.weights)):
        got = pack_results(Sharding(range(1), 2, ExchangeConfig()), pairs, extra, position)
        assert all_same([got.rows, got.weights], [sums.values.bfloat16(), weights])
        got.rows.zero_()
        got.weights.zero_()
        assert not got.data.any()


@pytest.mark.parametrize("width", [1056, 16])
def test_sum_of_eight_bit_rows_from_the_wire(width, device):
    values = torch.randn(20, width, device=device) * torch.logspace(-20, 20, 20, device=device)[:, None]
    values[-1, 3], weights, layout = torch.nan, torch.randn(20, 5, device=device), Layout(E4M3, width, 0, 5)
    rows = Packed(torch.empty(20, layout.starts.length, dtype=torch.uint8, device=device), layout)
    pack_rows(rows, values, None, weights, None, (0, 20), None)
    position = torch.randint(-1, 19, (30, 3), dtype=torch.int32, device=device)
    position[0, 1] = 19
    exact = quantize_rows(values, Outputs("plain", None, E4M3)).packed.dequantize(torch.float64)
    want = [torch.where(position[..., None] >= 0, each[position], 0).sum(1) for each in (exact, weights.double())]
    got = sum_returns(Sharding(range(1), 3, ExchangeConfig(chunks=2)), position, [rows, rows], torch.float32)
    assert got.values[0].isnan().all() and error(got.weights, want[1]) < 1e-7
    assert all(error(*row) < 1e-6 for row in zip(got.values[1:], want[0][1:], strict=True))
