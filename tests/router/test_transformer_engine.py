import inspect
import math

import pytest
import torch

from moedist.router import (
    RoutingMapFormat,
    bytemap_to_bitmap,
    bytemap_to_indices,
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)
from tests import golden
from tests.sides import BEST_DEVICE, all_same, error, same_bytes

DEEPSEEK = {"topk": 4, "use_pre_softmax": False, "num_groups": 5, "group_topk": 2, "scaling_factor": 2.5}
DEEPSEEK |= {"score_function": "sigmoid", "expert_bias": None}
UNGROUPED = DEEPSEEK | {"num_groups": None, "group_topk": None}


@golden.cases("router", lambda case: case["kind"] == "topk")
def test_top_k_matches_megatron_and_is_the_same_in_both_formats(case, device):
    want, runs = golden.load(case, device), []
    logits, args = want["logits"].requires_grad_(), case["args"] | {"expert_bias": want.get("expert_bias")}
    for options, role in (({}, "routing_map"), ({"routing_map_format": "bitmap_u8"}, "bitmap")):
        probs, routing_map = fused_topk_with_score_function(logits, **args, **options)
        assert same_bytes(routing_map, want[role])
        runs.append([probs, *torch.autograd.grad(probs, logits, want["grad_probs"])])
    golden.assert_close(runs[0], [want["probs"], want["grad_logits"]])
    assert all_same(*runs)


@golden.cases("router", lambda case: case["kind"] in ("aux_loss", "seq_aux_loss"))
def test_scores_and_loss_match_megatron(case, device):
    want, args = golden.load(case, device), case["args"]
    logits = want["logits"].requires_grad_()
    real = ~want.get("padding_mask", logits.new_zeros(logits.shape[:-1], dtype=torch.bool))[..., None]
    routing_map, scores = fused_compute_score_for_moe_aux_loss(logits, args["topk"], args["score_function"])
    bitmap, again = fused_compute_score_for_moe_aux_loss(logits, args["topk"], args["score_function"], 1)
    assert same_bytes(routing_map & real, want["routing_map"]) and same_bytes(bitmap * real, want["bitmap"])
    assert same_bytes(scores, again)
    scores, counts = scores * real, (routing_map & real).sum(0)
    assert same_bytes(counts, want["tokens_per_expert"])
    sizes = (args[name] for name in ("total_num_tokens", "num_experts", "topk", "coeff"))
    loss = fused_moe_aux_loss(scores.flatten(1), counts.flatten(), *sizes) / args.get("batch_size", 1)
    golden.assert_close(scores, want["scores"])
    assert error(loss, want["loss"]) < 1e-5
    for got, role in zip(torch.autograd.grad(loss, [scores, logits]), ("grad_scores", "grad_logits"), strict=True):
        assert error(got, want[role]) < 1e-5


@pytest.mark.parametrize("shape", [(20,), (2, 3, 20), (2, 0, 20)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_leading_dimensions_and_dtypes_are_kept(shape, dtype, device):
    logits = torch.randn(shape[::-1], device=device, dtype=dtype).permute(*range(len(shape))[::-1]).requires_grad_()
    want_probs, want_map = fused_topk_with_score_function(logits.detach().float().reshape(-1, 20), **DEEPSEEK)
    probs, bytemap = fused_topk_with_score_function(logits, **DEEPSEEK)
    assert same_bytes(bytemap, want_map.view(shape))
    assert probs.dtype == dtype and error(probs, want_probs.view(shape)) < 2**-8
    bitmap, scores = fused_compute_score_for_moe_aux_loss(logits, 4, "sqrtsoftplus", RoutingMapFormat.BITMAP_U8)
    assert (bitmap.shape, scores.shape, scores.dtype) == ((*shape[:-1], 3), shape, torch.float32)
    assert error(scores.sum(-1), torch.ones(shape[:-1])) < 1e-6
    (probs.sum() + scores[..., 0].sum()).backward()
    assert (logits.grad.shape, logits.grad.dtype) == (shape, dtype)


def test_every_spelling_of_the_format_and_the_index_buffer():
    logits = torch.randn(2, 3, 20, device=BEST_DEVICE)
    _, bytemap = fused_topk_with_score_function(logits, **DEEPSEEK)
    for spellings, want in (
        ((RoutingMapFormat.BYTEMAP, 0, "bytemap"), bytemap),
        ((RoutingMapFormat.BITMAP_U8, 1, "bitmap_u8"), bytemap_to_bitmap(bytemap)),
    ):
        for given in spellings:
            assert same_bytes(fused_topk_with_score_function(logits, **DEEPSEEK, routing_map_format=given)[1], want)
    buffer = logits.new_empty(2, 3, 4, dtype=torch.int16)
    assert fused_topk_with_score_function(logits, **DEEPSEEK, topk_indices=buffer)[1] is buffer
    assert torch.equal(buffer.long(), bytemap_to_indices(bytemap, 4))


def test_options_that_transformer_engine_ignores_are_ignored():
    logits = torch.randn(3, 20)
    got = fused_topk_with_score_function(logits, **UNGROUPED | {"use_pre_softmax": True, "num_groups": 3})
    assert all_same(got, fused_topk_with_score_function(logits, **UNGROUPED))


def test_the_token_count_may_be_a_tensor_or_zero():
    probs, counts = torch.rand(6, 4), torch.tensor([3, 0, 4, 5])
    want = fused_moe_aux_loss(probs, counts, 6, 4, 2, 0.1)
    assert error(fused_moe_aux_loss(probs.view(2, 3, 4), counts, torch.tensor(6), 4, 2, 0.1), want) < 1e-6
    assert fused_moe_aux_loss(probs[:0].bfloat16(), counts * 0, 0, 4, 2, 0.1).dtype == torch.bfloat16
    assert fused_moe_aux_loss(probs[:0], counts * 0, 0, 4, 2, 0.1) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"routing_map_format": given}, "routing_map_format=.*'bitmap_u8'") for given in ("bitmap", 2, True, 1.0)),
        ({"score_function": "softmax", "expert_bias": torch.zeros(20)}, "cannot go with"),
        ({"num_groups": 3}, "multiple of 3"),
        ({"num_groups": None}, "num_groups=None"),
        ({"topk": 21}, "21"),
        ({"topk_indices": torch.zeros(3, 4)}, "topk_indices is torch.float32"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fused_topk_with_score_function(torch.ones(3, 20), **DEEPSEEK | change)


def test_counts_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"tokens_per_expert.*\(1,\).*\(4,\)"):
        fused_moe_aux_loss(torch.rand(6, 4), torch.ones(1), 6, 4, 2, 0.1)


def test_the_last_arguments_have_the_positions_and_defaults_of_version_2_21():
    def optional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(at, each.name, each.default) for at, each in enumerate(parameters) if each.default is not each.empty]

    names = "topk_indices", "qb_histogram", "qb_bin_bounds", "qb_histogram_mode"
    assert optional(fused_topk_with_score_function)[1:] == [(at, name, None) for at, name in enumerate(names, 9)]
    assert optional(fused_moe_aux_loss) == [(6, "deterministic", False)]
    args = torch.rand(6, 4), torch.tensor([3, 0, 4, 5]), 6, 4, 2, 0.1
    assert same_bytes(fused_moe_aux_loss(*args, True), fused_moe_aux_loss(*args))


def quantile_arguments(device="cpu", mode="two_kernel"):
    return UNGROUPED | {
        "expert_bias": torch.linspace(-0.2, 0.2, 20, device=device),
        "qb_histogram": torch.zeros(20, 7, dtype=torch.int32, device=device),
        "qb_bin_bounds": torch.tensor([-0.13, 0.57], device=device),
        "qb_histogram_mode": mode,
    }


@pytest.mark.parametrize(("mode", "dtype"), [("two_kernel", torch.float32), ("fused_atomic", torch.bfloat16)])
def test_quantile_balancing_counts_each_required_bias_and_leaves_the_routing_alone(mode, dtype, device):
    logits = torch.randn(3, 11, 20, generator=torch.Generator().manual_seed(0)).to(device, dtype).requires_grad_()
    args, want = quantile_arguments(device, mode), [[0] * 7 for _ in range(20)]
    for scores in logits.double().sigmoid().flatten(0, 1).tolist():
        fifth = sorted(map(sum, zip(scores, args["expert_bias"].tolist(), strict=True)))[-5]
        for counts, score in zip(want, scores, strict=True):
            counts[min(max(math.floor(10 * (fifth - score) + 1.3), 0), 6)] += 1

    def run(args):
        probs, routing_map = fused_topk_with_score_function(logits, **args)
        return probs, routing_map, *torch.autograd.grad(probs.square().sum(), logits)

    for calls in (1, 2):
        assert all_same(run(args), run(UNGROUPED | {"expert_bias": args["expert_bias"]}))
        assert torch.equal(args["qb_histogram"].cpu(), calls * torch.tensor(want))


@pytest.mark.parametrize("bounds", [(-1.0, 1.0), (0.0, 0.0), (1.0, -1.0), (math.nan, math.inf)])
def test_quantile_balancing_stays_inside_the_histogram_whatever_the_values(bounds):
    args = quantile_arguments(BEST_DEVICE) | {"qb_bin_bounds": torch.tensor(bounds, device=BEST_DEVICE)}
    logits = torch.tensor([math.nan, math.inf, -math.inf, 0], device=BEST_DEVICE).repeat(3, 5)
    for rows in (logits, logits[:0]):
        fused_topk_with_score_function(rows, **args)
    assert args["qb_histogram"].sum(1).tolist() == [3] * 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({name: None}, f"{name} is None") for name in ("qb_histogram", "qb_bin_bounds", "qb_histogram_mode")),
        ({"qb_histogram_mode": "atomic"}, "qb_histogram_mode='atomic'.*'fused_atomic'"),
        ({"score_function": "sqrtsoftplus"}, "qb_histogram needs score_function='sigmoid'"),
        ({"expert_bias": None}, "qb_histogram needs an expert_bias"),
        ({"num_groups": 5, "group_topk": 2}, "qb_histogram needs group_topk=None"),
        ({"topk": 20}, "qb_histogram needs a topk below the 20 experts"),
        ({"qb_histogram": torch.zeros(20, 7)}, "qb_histogram is torch.float32"),
        ({"qb_histogram": torch.zeros(20, 0, dtype=torch.int32)}, r"qb_histogram is .*\(20, 0\)"),
        ({"qb_bin_bounds": (0.0, 1.0)}, "qb_bin_bounds is"),
        ({"topk_indices": torch.zeros(3, 4)}, "topk_indices is"),
    ],
)
def test_a_refused_call_of_quantile_balancing_counts_nothing(change, message):
    args = quantile_arguments()
    with pytest.raises(ValueError, match=message):
        fused_topk_with_score_function(torch.ones(3, 20), **args | change)
    assert not args["qb_histogram"].any()
