"""What is sent, in which order, and the options of `ExchangeConfig`."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moedist
from moedist import ExchangeConfig, MoEConfig, Recipe
from moedist.quant import quantize
from moedist.router import Routing
from tests.parallel.problems import NEAREST, SIZES, grid, local_results, problem, sharded_problem, worst
from tests.ranks import on_ranks
from tests.reference import results
from tests.sides import BEST_DEVICE, GPU, all_same, errors, needs_gpu, same_bytes

COUNTS = [150, 2, 33, 0]
ROOMY = {"max_rows": 150, "max_pairs": 3 * 200}


def spied_on(function, *args):
    """The rows and the splits of each all-to-all."""
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        function(*args)
    return [(call.args[1], call.args[3]) for call in spy.call_args_list]


def watched_step(mesh):
    step = sharded_problem(mesh, NEAREST, [40] * 4)
    before = moedist.comm.bytes_sent()
    return spied_on(results, *step), moedist.comm.bytes_sent() - before


def test_one_four_bit_row_per_token_and_rank_with_the_codes_of_one_process():
    layer, x, dy = problem("nvfp4", [40] * 4)
    destinations = (x.float() @ layer.gate.weight.float().T).topk(3).indices.cpu() // 3
    for rank, (calls, counted) in enumerate(on_ranks(4, watched_step)):
        tokens = [[t for t in range(40 * rank, 40 * rank + 40) if peer in destinations[t]] for peer in range(4)]
        _, forward, returned, _, backward, returned_gradients = calls  # each pass starts with headers
        # 32 bytes of codes, 4 of scales, 4 of outer scale; forward also 2 of bitmap and 12 of weights. Padded to 16.
        for (rows, splits), values, width in ((forward, x, 64), (backward, dy, 48)):
            want = quantize(values.cpu()[[t for peer in tokens for t in peer]], "nvfp4", outer="row")
            assert (splits, rows.shape[1]) == ([len(peer) for peer in tokens], width)
            assert same_bytes(
                rows[:, :40], torch.cat([want.codes, want.scales, want.outer_scale[:, None].view(torch.uint8)], 1)
            )
        assert (returned[0].shape[1], returned_gradients[0].shape[1]) == (128, 144)
        assert counted == sum((sum(splits) - splits[rank]) * rows[0].nbytes for rows, splits in calls)


def deepseek_s_bytes(mesh):
    sent = []
    for bits in (16, 8):
        config = MoEConfig(7168, 32, 256, 8, activation="relu2", exchange=ExchangeConfig(return_bits=bits))
        layer = moedist.MoE(config, "meta")  # the smallest experts there are, since no weight is sent
        moedist.shard_experts(layer, mesh)
        for parameter in layer.to_empty(device=BEST_DEVICE).requires_grad_(False).parameters():
            parameter.zero_()
        torch.manual_seed(dist.get_rank())
        x = torch.randn(48, 7168, device=BEST_DEVICE, dtype=torch.bfloat16, requires_grad=True)
        weights, index = torch.rand(48, 256).to(BEST_DEVICE).topk(8)
        calls = spied_on(lambda: layer.experts(x, index, weights).backward(x))  # noqa: B023
        sent.append(sum(rows.nbytes for rows, _ in calls))
    return sent


@pytest.mark.slow
def test_at_deepseek_s_sizes_far_fewer_bytes_are_sent_than_a_copy_for_each_expert():
    plain = 4 * (8 * 48) * 8 * 7168 * 2
    wide, narrow = torch.tensor(on_ranks(8, deepseek_s_bytes)).sum(0).tolist()
    assert plain / wide >= 2.3 and plain / narrow >= 3.5


def with_options(world, replicas, cases):
    mesh = world if replicas == 1 else grid(replicas)
    return [
        [local_results(*sharded_problem(mesh, recipe, COUNTS, collapsed, exchange=each, **block)) for each in options]
        for recipe, block, options in cases
        for collapsed in (False, True)
    ]


WAYS = [{}, {"chunks": 3}, ROOMY, ROOMY | {"chunks": 2}]


@pytest.mark.parametrize(
    ("recipe", "ways"),
    [
        ({}, WAYS + [{"return_bits": 8} | way for way in WAYS]),
        ({"name": "nvfp4_fp8grad"}, WAYS),
        ({"name": "mxfp4"}, WAYS),
        ({"requantize": True, "preactivation_bits": 8}, WAYS),
        ({"name": "nvfp4_nvidia"}, [{}, ROOMY]),
        pytest.param({"name": "bf16"}, WAYS, marks=needs_gpu),  # a CPU's BLAS may order its sums by the row count
    ],
    ids=["nvfp4", "nvfp4_fp8grad", "mxfp4", "requantize", "nvfp4_nvidia", "bf16"],
)
def test_chunks_and_budgets_change_no_bit(recipe, ways):
    for runs in on_ranks(4, with_options, 1, [(Recipe(gradient_rounding="nearest", **recipe), {}, ways)]):
        for run in runs:
            for number, got in enumerate(run):
                want = run[number // 4 * 4]
                assert all_same(got, want), (ways[number], errors(got, want))


@pytest.mark.slow
def test_chunks_and_budgets_with_biases_shared_experts_and_replicas():
    block = {"mlp_bias": True, "shared_intermediate_size": 32}
    cases = [(recipe, block, [{}, ROOMY | {"chunks": 8}]) for recipe in ("bf16", NEAREST)]
    for runs in on_ranks(4, with_options, 2, cases):
        assert all(worst(got, want) < 2**-10 for want, got in runs)  # the biases' gradients are summed by chunk


def test_eight_bit_returns_round_the_output_and_the_input_gradient_and_nothing_else():
    cases = [(recipe, {}, [{}, {"return_bits": 8}]) for recipe in ("bf16", NEAREST)]
    for want, got in on_ranks(4, with_options, 1, cases)[0]:
        assert all(0.01 < each < 2**-5 for each in errors(got[:2], want[:2]))
        assert all_same(got[2:], want[2:])


def overflows(mesh):
    counts = [40, 50]
    for name, budgets, needed in (("max_rows", (49, 270), 50), ("max_pairs", (50, 269), 270)):
        exchange = dict(zip(("max_rows", "max_pairs"), budgets, strict=True))
        layer, x, _ = sharded_problem(mesh, "bf16", counts, True, exchange=exchange)
        with pytest.raises(ValueError, match=rf"overflows exchange.{name}={needed - 1}; {needed} would hold it"):
            layer(x)
    full = {"max_rows": 50, "max_pairs": 270}
    return [local_results(*sharded_problem(mesh, "bf16", counts, True, exchange=each)) for each in ({}, full)]


@pytest.mark.skipif(GPU, reason="there it ends the process, as test_faults.py checks")
def test_an_overflow_is_an_error_on_all_ranks_and_a_budget_can_be_met_exactly():
    assert all(all_same(*runs) for runs in on_ranks(2, overflows))


def captured(mesh):
    runs = []
    for chunks in (1, 2):
        exchange = ROOMY | {"chunks": chunks}
        layer, x, dy = sharded_problem(mesh, NEAREST, [150, 50], exchange=exchange, shared_intermediate_size=32)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            local_results(layer, x, dy)
            torch.cuda.set_sync_debug_mode("error")
            local_results(layer, x, dy)
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, stream=stream):
            got = local_results(layer, x, dy)
        for _ in range(2):
            x.normal_()  # another routing
            graph.replay()
            runs.append(([part.clone() for part in got], local_results(layer, x, dy)))
        torch.cuda.synchronize()
        del graph  # NCCL does not shut down while a graph holds its kernels
    return runs


@needs_gpu
def test_with_budgets_the_host_never_waits_and_a_step_can_be_captured():
    assert all(all_same(*run) for runs in on_ranks(2, captured) for run in runs)


def kept_by_each_rank(mesh):
    layer, x, _ = sharded_problem(mesh, "nvfp4", [200] * 4, True, (256, 192, 12, 4))
    routing, kept = layer.gate(x), {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        layer.experts(x, Routing(routing.bitmap, routing.weights.detach(), 12))
    return sum(kept.values()), moedist.router.bitmap_to_bytemap(routing.bitmap, 12)


def test_what_a_rank_keeps_is_sized_by_the_pairs_that_it_received():
    kept, chosen = zip(*on_ranks(4, kept_by_each_rank), strict=True)
    for size, hits in zip(kept, torch.cat(chosen).split(3, 1), strict=True):
        weights, rows = 3 * 3 * 256 * 192 * 4.5 / 8, hits.any(1).sum() * 176
        least = weights + rows + hits.sum() * 2 * 192 * 2
        assert least <= size < 1.04 * least
    assert kept[0] > 4 * kept[1]


def traced_steps(mesh, folder):
    orders = []
    for chunks in (1, 2):
        step = sharded_problem(mesh, "bf16", [30, 30], exchange={"chunks": chunks}, shared_intermediate_size=32)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            results(*step)
        profiler.export_chrome_trace(str(path := folder / f"{dist.get_rank()}-{chunks}.json"))
        events, order, end = json.loads(path.read_text())["traceEvents"], [], 0
        for event in sorted((e for e in events if e.get("name", "").startswith("moedist: ")), key=lambda e: e["ts"]):
            if event["ts"] >= end:  # not inside another
                order.append(event["name"].removeprefix("moedist: "))
                end = event["ts"] + event["dur"]
        orders.append(order)
    return orders


def test_a_trace_shows_work_between_each_transfer_s_start_and_its_wait(tmp_path):
    for orders in on_ranks(2, traced_steps, tmp_path):
        for n, order in enumerate(orders, 1):
            start, end = ["quantize tokens", "weight operands"], ["wait"] * n + ["finish"]
            forward = ["plan", *start, "counts", "dispatch", "shared experts"]
            forward += ["wait", "experts forward", "combine"] * n + end
            backward = ["plan", start[0], "dispatch", start[1], *["wait", "experts backward", "combine"] * n]
            backward += ["weight gradients", *end]
            assert order == ["gate", *forward, *backward, "experts backward", "gate's gradient"]


@pytest.mark.parametrize(
    ("options", "block", "message"),
    [
        ({"return_bits": 4}, {}, "return_bits=4"),
        ({"chunks": 9}, {}, "chunks=9 must be an integer from 1 to 8"),
        ({"max_rows": 5}, {}, "both budgets or neither"),
        ({"max_rows": 5, "max_pairs": 0}, {}, "max_pairs=0"),
        ({"chunks": 2}, {"recipe": "nvfp4_nvidia"}, "use chunks=1"),
        ({"return_bits": 8}, {"recipe": "bf16", "hidden_size": 24}, "multiple of 16 for return_bits=8"),
    ],
)
def test_bad_options_are_refused(options, block, message):
    sizes = dict(zip(("hidden_size", "intermediate_size", "num_experts", "top_k"), SIZES, strict=True))
    with pytest.raises(ValueError, match=message):
        MoEConfig(**sizes | block, exchange=ExchangeConfig(**options))
