"""Adapters on one rank, and frozen layers that keep a recipe."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moedist
from moedist import Recipe
from moedist.experts.backends import on_tiles
from moedist.experts.backends.base import Backend
from moedist.recipe import NAMES
from tests.adapted import EXPERTS, HIDDEN, WIDTH, batch, exact_results, gradients, plain, results, with_adapters
from tests.sides import BEST_DEVICE, error, kernels, same_bytes, without_replay

EVERYTHING = {"activation": "gpt_oss", "mlp_bias": True, "shared_intermediate_size": 64}
MANY = 600  # tokens that are too many for the W4A16 GEMM
QUANTIZED = [
    *(Recipe.named(name, gradient_rounding="nearest") for name in NAMES if name != "bf16"),
    Recipe.named("nvfp4", gradient_rounding="nearest", requantize=True),
    Recipe.named("nvfp4_fp8grad", requantize=True),
    Recipe.named("nvfp4_w4a8", matmul="bf16", preactivation_bits=8),
]


def worst(got, want):
    assert got.keys() == want.keys()
    return max(error(got[name], want[name]) for name in want)


def all_equal(got, want):
    return all(same_bytes(got[name], want[name]) for name in want)


@pytest.fixture
def never_few(monkeypatch):
    """Small batches take the path of large ones, which the interpreter would take long over."""
    monkeypatch.setattr(on_tiles, "MAX_DECODED_LOAD", 0)


@pytest.mark.parametrize("options", [{"activation": "relu2"}, EVERYTHING])
@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_match_float64(options, frozen, device):
    layer = plain(device=device, **options)
    layer, inputs = with_adapters(moedist.freeze(layer) if frozen else layer), batch(37, device)
    got = results(layer, *inputs)
    assert sum("lora" in name for name in got) == (8 if layer.shared_experts else 4)
    assert worst(got, exact_results(layer, *inputs)) < 1e-5


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 2e-3), (torch.bfloat16, 0.015)])
def test_16_bit_tokens_take_the_w4a16_gemm_if_they_are_few(dtype, limit, device, monkeypatch):
    layer = with_adapters(moedist.freeze(plain(device=device, **EVERYTHING), "nvfp4_w4a8"))
    calls, routed_gemm = [], on_tiles.routed_gemm
    monkeypatch.setattr(on_tiles, "routed_gemm", lambda *args: calls.append(1) or routed_gemm(*args))
    inputs = batch(9, device, dtype)
    assert worst(results(layer, *inputs), exact_results(layer, *inputs)) < limit
    assert len(calls) == 4


@pytest.mark.parametrize(("recipe", "limit"), [(None, 0.015), ("nvfp4_w4a8", 0.1)])
def test_large_batches_match_float64_within_their_formats(recipe, limit):
    layer = with_adapters(moedist.freeze(plain(device=BEST_DEVICE, **EVERYTHING), recipe))
    inputs = batch(MANY, BEST_DEVICE, torch.bfloat16)
    assert worst(results(layer, *inputs), exact_results(layer, *inputs)) < limit


@pytest.mark.parametrize("recipe", QUANTIZED, ids=str)
def test_gradients_are_projections_of_the_weights_gradients(recipe, device):
    """With a term too small to move a code, dA = scale · Bᵀ·dW and dB = scale · dW·Aᵀ in every backend."""
    inputs, layer = batch(48, device), plain(recipe, device)
    whole = results(layer, *inputs)
    got = results(with_adapters(layer, update=1e-9), *inputs)
    assert max(error(got[name], whole[name]) for name in ("y", "dx", "gate.weight")) < 1e-6
    # These round a weight gradient's operands to 4 bits again, and the adapters' do not.
    limit = 0.25 if recipe.name == "nvfp4_nvidia" or (recipe.requantize and recipe.name == "nvfp4") else 0.06
    for matrix in ("experts.gate_up_proj", "experts.down_proj"):
        a, b = (layer.get_parameter(f"{matrix}_lora_{part}") for part in "AB")
        assert error(got[f"{matrix}_lora_A"], 2 * b.mT @ whole[matrix]) < limit
        assert error(got[f"{matrix}_lora_B"], 2 * whole[matrix] @ a.mT) < limit


def gain_of_update(layer, inputs):
    with torch.no_grad():
        got = layer(inputs[0]).cpu().double()
        with moedist.disable_adapters(layer):
            got -= layer(inputs[0]).cpu().double()
    want = exact_results(layer, *inputs)["y"]
    with moedist.disable_adapters(layer):
        layer.requires_grad_(False)
        want -= exact_results(layer, *inputs)["y"]
    return (got * want).sum() / want.square().sum()


@pytest.mark.parametrize(
    ("recipe", "update", "tokens"),
    [
        *[(recipe, 0.01, 16384) for recipe in (None, "nvfp4_nvidia", "mxfp4", "fp8")],
        (moedist.Recipe(matmul="bf16"), 0.01, 16384),
        ("nvfp4_w4a8", 0.01, 512),
        ("nvfp4_w4a8", 0.01, 16384),
        ("nvfp4_w4a8", 0.0003, 16384),
    ],
)
def test_a_small_update_reaches_the_output(recipe, update, tokens):
    """On the 4-bit grid the weights would round 1% away, and a GEMM's bf16 results most of the smallest update."""
    layer = with_adapters(moedist.freeze(plain(device=BEST_DEVICE), recipe), update)
    assert abs(gain_of_update(layer, batch(tokens, BEST_DEVICE, torch.bfloat16)) - 1) < 0.05


@pytest.mark.slow
def test_a_small_update_reaches_the_output_through_nvfp4_as_e4m3():
    """The rows are long, because e4m3 rounds each one's largest block down, which would shrink all of a short one."""
    layer = plain(device=BEST_DEVICE, sizes=(1024, 256))
    for weight in layer.experts.parameters():
        torch.nn.init.normal_(weight, std=(3 * weight.shape[2]) ** -0.5)
    layer = with_adapters(moedist.freeze(layer, moedist.Recipe(matmul="fp8")), 0.01)
    assert abs(gain_of_update(layer, torch.randn(2, 1024, 1024).to(BEST_DEVICE, torch.bfloat16)) - 1) < 0.05


@pytest.mark.parametrize("recipe", [each for each in QUANTIZED if each.formats.weights.name == "nvfp4"], ids=str)
def test_a_frozen_layer_computes_what_its_recipe_did(recipe, device, never_few):
    layer, inputs = with_adapters(plain(recipe, device, mlp_bias=True)), batch(24, device)
    want = results(layer, *inputs)
    got = results(moedist.freeze(layer, recipe), *inputs)
    # NVIDIA's recipe quantizes the dgrad's weights from their values, which are now the rounded ones.
    assert worst(got, want) < 0.01 if recipe.name == "nvfp4_nvidia" else all_equal(got, want)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_backward_neither_repeats_the_forward_nor_keeps_decoded_weights(adapted, monkeypatch, plain_calls):
    layer = moedist.freeze(plain(device=BEST_DEVICE), "nvfp4_w4a8")
    layer, (x, dy), saved = with_adapters(layer) if adapted else layer, batch(MANY, BEST_DEVICE), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = layer(x.requires_grad_())
    assert {each.data_ptr() for each in saved if each.ndim == 3} <= {each.data_ptr() for each in layer.parameters()}
    monkeypatch.setattr(Backend, "up_forward", None)
    y.backward(dy)
    assert x.grad.any()


def test_adapters_train_if_nothing_else_needs_a_gradient():
    layer, (x, dy) = with_adapters(plain(device=BEST_DEVICE)), batch(20, BEST_DEVICE)
    layer.gate.requires_grad_(False)
    layer.experts.down_proj_lora_A.requires_grad_(False)
    want = results(layer, x, dy)
    layer.zero_grad()
    layer(x).backward(dy)
    assert len(gradients(layer)) == 3 and all_equal(want, gradients(layer))


@pytest.mark.parametrize("count", [0, 5, MANY])
@pytest.mark.parametrize("recipe", [None, "nvfp4_w4a8"])
def test_disabled_adapters_give_the_bits_of_new_ones(count, recipe):
    base, x = moedist.freeze(plain(device=BEST_DEVICE), recipe), batch(count, BEST_DEVICE, torch.bfloat16)[0]
    new, trained = moedist.add_adapters(copy.deepcopy(base), 4), with_adapters(copy.deepcopy(base))
    with torch.no_grad(), moedist.disable_adapters(trained):
        reference = trained(x)
    assert same_bytes(reference, new(x)) and error(reference, base(x)) < 0.01
    assert count == 0 or error(trained(x), reference) > 0.1


def test_padding_reaches_no_gradient(device):
    layer, (x, dy) = with_adapters(plain("nvfp4_w4a8", device, **EVERYTHING)), batch(21, device)
    mask = torch.arange(21, device=device) % 3 > 0
    want = results(layer, x[mask], dy[mask])
    layer.zero_grad()
    layer(x.masked_fill(~mask[:, None], torch.nan), mask).backward(dy)
    assert max(error(got, want[name]) for name, got in gradients(layer).items()) < 1e-5


@pytest.mark.parametrize("recipe", [None, "nvfp4_w4a8"])
def test_replayed_calls_give_the_same_bits(recipe, monkeypatch):
    monkeypatch.setattr(on_tiles, "MAX_DECODED_LOAD", 8)
    layer = with_adapters(moedist.freeze(plain(device=BEST_DEVICE, mlp_bias=True), recipe))
    batches = [batch(count, BEST_DEVICE, torch.bfloat16) for count in (5, 6, 20, 23)]
    with kernels(replay=True):
        got = [results(layer, *each) for each in batches]
    with kernels(), without_replay():
        assert all(all_equal(first, results(layer, *each)) for first, each in zip(got, batches, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_forward_or_says_why_not(reentrant):
    layer = with_adapters(moedist.freeze(plain(device=BEST_DEVICE), "nvfp4_w4a8"))
    x, dy = batch(MANY, BEST_DEVICE)
    want = results(layer, x, dy)
    layer.zero_grad()
    checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).backward(dy)
    assert all_equal(want, gradients(layer))
    y = checkpoint(layer, x, use_reentrant=reentrant)
    with moedist.disable_adapters(layer), pytest.raises(RuntimeError, match="its use of adapters has changed"):
        y.backward(dy)


@pytest.mark.parametrize("weights", ["frozen", "fixed", "trained"])
def test_accumulate_gives_the_sum(weights):
    layer = with_adapters(plain(device=BEST_DEVICE, **EVERYTHING))
    layer = moedist.freeze(layer) if weights == "frozen" else layer.requires_grad_() if weights == "trained" else layer
    x, dy = batch(30, BEST_DEVICE)
    want = results(layer, x, dy)
    layer.zero_grad()
    with moedist.accumulate(layer, 3):
        for part, d_part in zip(x.chunk(3), dy.chunk(3), strict=True):
            layer(part).backward(d_part)
    assert max(error(got, want[name]) for name, got in gradients(layer).items()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_layers_keep_their_adapters(frozen):
    layer, inputs = with_adapters(plain("nvfp4_w4a8", BEST_DEVICE, **EVERYTHING)), batch(MANY, BEST_DEVICE)
    layer = moedist.freeze(layer, "nvfp4_w4a8") if frozen else layer
    want = results(layer, *inputs)
    with moedist.disable_adapters(layer), torch.no_grad():
        without = layer(inputs[0])
    layer.compile(backend="aot_eager")
    assert worst(results(layer, *inputs), want) < 1e-5
    with moedist.disable_adapters(layer), torch.no_grad():
        assert error(layer(inputs[0]), without) < 1e-5


def test_only_new_adapters_are_trained_and_they_change_nothing():
    layer, x = plain(dtype=torch.bfloat16), batch(8, dtype=torch.bfloat16)[0]
    want = layer(x)
    assert moedist.add_adapters(layer, 3) is layer and same_bytes(layer(x), want)
    trained = {name: (each.shape, each.dtype) for name, each in layer.named_parameters() if each.requires_grad}
    assert trained == {
        "experts.gate_up_proj_lora_A": ((EXPERTS, 3, HIDDEN), torch.float32),
        "experts.gate_up_proj_lora_B": ((EXPERTS, 2 * WIDTH, 3), torch.float32),
        "experts.down_proj_lora_A": ((EXPERTS, 3, WIDTH), torch.float32),
        "experts.down_proj_lora_B": ((EXPERTS, HIDDEN, 3), torch.float32),
    }
    assert layer.experts._moedist.adapters(layer.experts).up.scale == 1
    assert "adapters of rank 3" in repr(layer)


def test_adapters_from_the_meta_device_are_reset_with_their_modules():
    layer = moedist.add_adapters(plain(device="meta", **EVERYTHING), 4).to_empty(device="cpu")
    for module in layer.modules():
        for parameter in module.parameters(recurse=False):
            parameter.detach().fill_(torch.nan)
        getattr(module, "reset_parameters", lambda: None)()
    largest = {name: each.abs().max() for name, each in layer.named_parameters() if "lora" in name}
    assert len(largest) == 8 and all(0 < at < 0.2 if name.endswith("A") else at == 0 for name, at in largest.items())


def test_copies_pickles_and_state_dicts_hold_the_adapters():
    layer, x = with_adapters(moedist.freeze(plain(**EVERYTHING), "nvfp4_w4a8")), batch(MANY)[0]
    torch.save(layer, file := io.BytesIO())
    fresh = moedist.add_adapters(moedist.freeze(plain(**EVERYTHING), "nvfp4_w4a8"), 4, 8)
    fresh.load_state_dict(layer.state_dict())
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False), fresh):
        assert same_bytes(other(x), layer(x))


def test_a_step_between_forward_and_backward_is_an_error():
    layer, (x, dy) = with_adapters(plain()), batch(8)
    y = layer(x)
    with torch.no_grad():
        layer.experts.down_proj_lora_B.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[((rank,), "rank=.* must be an integer of at least 1") for rank in (0, -1, 2.0, True, "4", None)],
        *[((4, alpha), "alpha=.* must be") for alpha in (0, -1, float("nan"), "8")],
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    layer = plain()
    with pytest.raises(ValueError, match=message):
        moedist.add_adapters(layer, *arguments)
    assert [each.requires_grad for each in layer.parameters()] == [True] * 3


def test_misuse_is_refused_and_changes_nothing():
    model = torch.nn.Sequential(plain(), with_adapters(plain()))
    with pytest.raises(ValueError, match=r"1\.experts has adapters already"):
        moedist.add_adapters(model, 4)
    with moedist.accumulate(model[0], 2), pytest.raises(ValueError, match="inside reuse_weights or accumulate"):
        moedist.add_adapters(model[0], 4)
    assert [each.requires_grad for each in model[0].parameters()] == [True] * 3
    with pytest.raises(ValueError, match="has no experts to adapt"):
        moedist.add_adapters(torch.nn.Linear(2, 2), 4)
    with pytest.raises(ValueError, match="no adapters to disable"), moedist.disable_adapters(model[0]):
        pass
    with pytest.raises(ValueError, match="frozen weights are NVFP4"):
        moedist.set_recipe(moedist.freeze(plain()), Recipe.named("mxfp4", requantize=True))


@pytest.mark.slow
def test_a_recording_serves_no_other_rank_scale_or_form_of_outer_scale(never_few):
    def made(rank, alpha, halves):
        layer = with_adapters(moedist.freeze(plain(device=BEST_DEVICE), "nvfp4_w4a8"), rank=rank, alpha=alpha)
        if halves:
            outer = (up := layer.experts.gate_up_proj).outer_scale
            up.set_outer_scale(torch.stack([outer, outer / 3], 1))
        return layer

    layers = [made(*each) for each in ((2, 2, False), (3, 3, False), (2, 4, False), (2, 2, True))]
    inputs = batch(40, BEST_DEVICE, torch.bfloat16)
    with kernels(replay=True):
        got = [results(layer, *inputs) for layer in layers]
    assert all(worst(each, exact_results(layer, *inputs)) < 0.12 for each, layer in zip(got, layers, strict=True))
