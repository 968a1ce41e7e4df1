"""Every quantized recipe, against a reference that rounds where the recipe says."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import moedist
from moedist import MoE, MoEConfig, Recipe, set_recipe
from moedist.gemm import matmul, scaled_grouped_mm_arguments
from moedist.quant.formats import E4M3, MXFP4, NVFP4, UNQUANTIZED
from moedist.recipe import RecipeFormats
from tests.gemm import emulator
from tests.ranks import on_ranks
from tests.reference import data, make_layer, reference_results, results
from tests.rounded import limit_of, rounded_reference, rounded_results
from tests.sides import BEST_DEVICE, all_same, error, errors, same_bytes, skip_without_fp4, within

RECIPES = {
    "fp8grad": Recipe(name="nvfp4_fp8grad"),
    "nvidia": Recipe(name="nvfp4_nvidia"),
    "mxfp4": Recipe(name="mxfp4"),
    "nvfp4-requantize": Recipe(requantize=True),
    "fp8grad-requantize": Recipe(name="nvfp4_fp8grad", requantize=True),
    "mxfp4-requantize": Recipe(name="mxfp4", requantize=True),
    "mxfp4-fp4": Recipe(name="mxfp4", matmul="fp4"),
    "nvfp4-fp4": Recipe(matmul="fp4"),
    "fp8": Recipe(name="fp8"),
    "nvfp4-w4a8-4over6": Recipe(name="nvfp4_w4a8", four_over_six=True),
    "mxfp4-w4a8": Recipe(name="mxfp4_w4a8"),
    "nvfp4-4over6": Recipe(four_over_six=True),
    "nvfp4-requantize-4over6": Recipe(requantize=True, four_over_six=True),
}
ANYWHERE = {name: recipe for name, recipe in RECIPES.items() if name != "nvfp4-fp4"}
each_recipe = pytest.mark.parametrize("recipe", ANYWHERE.values(), ids=ANYWHERE)


def exact(recipe):
    return replace(recipe, matmul="fp4" if recipe.matmul == "fp4" else "bf16", gradient_rounding="nearest")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_rounds_where_the_reference_does_and_an_idle_expert_gets_zeros(recipe, device):
    skip_without_fp4(device, recipe.matmul, recipe.name)
    layer, (x, dy) = make_layer(exact(recipe), device, sizes=(64, 32, 3, 2)), data(device, shape=(41, 64))
    index, weights = torch.tensor([[0, 2]] * 41, device=device), torch.rand(41, 2, device=device, requires_grad=True)
    y = layer.experts(x.requires_grad_(), index, weights)
    got = [y, *torch.autograd.grad(y, [x, weights, *layer.experts.parameters()], dy)]
    assert within(0.02, got, rounded_reference(layer, x, dy, index, weights))  # unquantized, it is 0.2 away
    assert not got[3][1].any() and not got[4][1].any()


@pytest.mark.parametrize("scale", [1e-8, 1e4])
@pytest.mark.parametrize("name", ["fp8grad", "nvidia", "mxfp4", "nvfp4-requantize", "mxfp4-requantize"])
def test_fp8_operands_add_little_error_at_any_gradient_scale(name, scale):
    layer, (x, dy) = make_layer(exact(RECIPES[name]), BEST_DEVICE), data(shape=(300, 64))
    want = reference_results(layer, x, dy * scale)
    least = errors(results(layer, x, dy * scale), want)
    set_recipe(layer, replace(layer.config.recipe, matmul="fp8"))
    got = results(layer, x, dy * scale)
    assert all(a < 1.15 * b < 0.5 for a, b in zip(errors(got, want), least, strict=True))
    assert within(limit_of(layer.config.recipe, BEST_DEVICE), got, rounded_results(layer, x, dy * scale))


@pytest.mark.parametrize("name", ["nvidia", "nvfp4-requantize", "mxfp4-requantize"])
def test_all_six_gemms_read_only_codes_and_swizzled_scales(name, monkeypatch, plain_calls):
    layer, batch, calls = make_layer(exact(RECIPES[name]), BEST_DEVICE), data(), []
    want = results(layer, *batch)

    def emulated(a, b, _operand, dtype, factor=None, _bias=None):
        arguments, row_scales = scaled_grouped_mm_arguments(a, b)
        calls.append(arguments["mat_b"].ndim)
        out = emulator.scaled_grouped_mm(**arguments) * (1 if row_scales is None else row_scales)
        return (out * factor[:, None] if torch.is_tensor(factor) else out).to(dtype)

    for function in ("m_grouped_gemm_decoded", "k_grouped_gemm_decoded"):
        monkeypatch.setattr(matmul, function, emulated)
    assert within(3e-3, results(layer, *batch), want)
    assert calls == [3, 3, 3, 3, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "nvidia", "mxfp4", "nvfp4-requantize", "mxfp4-requantize"])
def test_exactly_the_stochastic_steps_average_out(name):
    layer = make_layer(replace(RECIPES.get(name, Recipe()), matmul="bf16"), BEST_DEVICE, sizes=(64, 32, 2, 2))
    (x, dy), index = data(shape=(41, 64)), torch.tensor([[0, 1]] * 41, device=BEST_DEVICE)
    inputs = [x.requires_grad_(), torch.rand(41, 2, device=BEST_DEVICE).requires_grad_(), *layer.experts.parameters()]
    runs = [torch.autograd.grad(layer.experts(x, index, inputs[1]), inputs, dy) for _ in range(128)]
    want = rounded_reference(layer, x, dy, index, inputs[1])[1:]
    assert min(errors(runs[0], want)) > 0.1
    assert within(0.05, [sum(parts) / 128 for parts in zip(*runs, strict=True)], want)


@pytest.mark.parametrize("name", ["nvidia", "mxfp4", "nvfp4-requantize"])
def test_stochastic_rounding_follows_the_generator(name):
    layer, (x, dy) = make_layer(RECIPES[name], BEST_DEVICE), data()
    generator = torch.cuda if BEST_DEVICE.type == "cuda" else torch
    state, want = generator.get_rng_state(), results(layer, x, dy)
    for reentrant in (False, True):
        generator.set_rng_state(state)
        layer.zero_grad()
        x = x.detach().requires_grad_()
        with moedist.reuse_weights(layer):
            checkpoint(layer, x, use_reentrant=reentrant).backward(dy)
        assert all_same([x.grad, *(p.grad for p in layer.parameters())], want[1:])


@each_recipe
def test_a_full_graph_and_reuse_with_every_part_of_the_block(recipe):
    torch.compiler.reset()
    options = {"activation": "relu2", "mlp_bias": True, "shared_intermediate_size": 32}
    layer = MoE(MoEConfig(64, 32, 5, 2, recipe=replace(recipe, gradient_rounding="nearest"), **options), BEST_DEVICE)
    batch = data(shape=(200, 64))
    want = results(layer, *batch)
    assert within(1e-5, results(torch.compile(layer, fullgraph=True, backend="aot_eager"), *batch), want)
    with moedist.reuse_weights(layer):
        assert all(all_same(results(layer, *batch), want) for _ in range(2))
    assert within(limit_of(recipe, BEST_DEVICE), want, rounded_results(layer, *batch))


@pytest.mark.slow
@each_recipe
def test_no_tokens(recipe, device):
    assert not any(part.any() for part in results(make_layer(recipe, device), *data(device, shape=(0, 64))))


@each_recipe
def test_nan_reaches_the_gradients_and_stays_in_its_token_unless_scales_are_shared(recipe):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data(shape=(20, 64))
    dy[3, 5] = torch.inf
    assert not any(grad.isfinite().all() for grad in results(layer, x, dy)[1:])
    x[7, 9] = torch.nan
    spoiled = layer(x).isnan().any(1)
    assert spoiled[7] and (spoiled.sum() > 1) == (recipe.name == "nvfp4_nvidia")


def sharded(mesh):
    out = {}
    for name, recipe in ANYWHERE.items():
        torch.manual_seed(0)
        layer, batch = make_layer(exact(recipe), BEST_DEVICE, sizes=(64, 32, 4, 4)), data()
        moedist.shard_experts(layer, mesh)
        before = moedist.comm.bytes_sent()
        got = results(layer, *(part.chunk(2)[dist.get_rank()] for part in batch))
        out[name] = (
            [part.full_tensor() if isinstance(part, DTensor) else part.detach() for part in got],
            moedist.comm.bytes_sent() - before,
        )
    return [list(value) for value in out.values()]


@pytest.mark.slow
def test_two_ranks_agree_with_one_process_and_send_each_recipe_s_bytes():
    # Tokens with their routing, and output gradients, padded to 16 bytes. The two returns are 128 and 144.
    rows = {"nvfp4": 64 + 48, "mxfp4": 64 + 48, "nvfp4_fp8grad": 64 + 80, "nvfp4_nvidia": 160 + 128}
    rows |= dict.fromkeys(("fp8", "nvfp4_w4a8", "mxfp4_w4a8"), 96 + 80)
    for recipe, (first, sent), (second, _) in zip(ANYWHERE.values(), *on_ranks(2, sharded), strict=True):
        torch.manual_seed(0)
        want = results(make_layer(exact(recipe), BEST_DEVICE, sizes=(64, 32, 4, 4)), *data())
        for number, (*parts, whole) in enumerate(zip(first, second, want, strict=True)):
            assert error(torch.cat(parts) if number < 2 else sum(parts), whole) < 2**-8
        assert sent == 2 * 332 + 35 * (rows[recipe.name] + 128 + 144)  # with a header each way


NEW_ROWS = {
    "mixed": RecipeFormats(weights=MXFP4, tokens=NVFP4, hidden=E4M3, gradients=MXFP4),
    "other gradients": RecipeFormats(weights=MXFP4, tokens=MXFP4, hidden=MXFP4, gradients=NVFP4),
}


@pytest.mark.parametrize("name", NEW_ROWS)
def test_a_new_row_of_formats_is_a_whole_recipe(name, device, monkeypatch):
    monkeypatch.setitem(moedist.recipe.RECIPES, name, NEW_ROWS[name])
    recipe = Recipe(name=name, matmul="bf16", gradient_rounding="nearest")
    layer, (x, dy) = make_layer(recipe, device, sizes=(64, 32, 2, 2)), data(device, shape=(21, 64))
    index, weights = torch.tensor([[0, 1]] * 21, device=device), torch.rand(21, 2, device=device, requires_grad=True)
    inputs = [x.requires_grad_(), weights, *layer.experts.parameters()]
    for cores in ("bf16", "fp8"):
        set_recipe(layer, replace(recipe, matmul=cores))
        y, want = layer.experts(x, index, weights), rounded_reference(layer, x, dy, index, weights)
        assert within(limit_of(layer.config.recipe, device), [y, *torch.autograd.grad(y, inputs, dy)], want)


def test_the_ladder_s_errors_fall_from_nvfp4_to_fp8():
    layer, batch = make_layer("bf16", BEST_DEVICE, sizes=(128, 64, 5, 2)), data(shape=(300, 128))
    want, found = reference_results(layer, *batch), []
    for name in ("nvfp4_fp8grad", "nvfp4_w4a8", "fp8"):
        for four_over_six in (False, True) if name != "fp8" else (False,):
            set_recipe(layer, Recipe(name=name, matmul="fp8", four_over_six=four_over_six))
            found.append(max(errors(results(layer, *batch), want)))
    assert found == sorted(found, reverse=True) and found[-1] < found[0] / 3


def test_rows_and_options_that_cannot_be_computed_are_named():
    for name in ("fp8", "nvfp4_w4a8", "mxfp4_w4a8"):
        for options in ({"matmul": "fp4"}, {"requantize": True}):
            with pytest.raises(ValueError, match=f"needs 4-bit operands of one format; with recipe='{name}'"):
                Recipe(name=name, **options)
    for name in ("fp8", "mxfp4", "mxfp4_w4a8", "nvfp4_nvidia", "bf16"):
        with pytest.raises(ValueError, match="four_over_six=True is for the recipes 'nvfp4', "):
            Recipe(name=name, four_over_six=True)
        assert Recipe(four_over_six=True).renamed(name) == Recipe(name=name)
    renamed = Recipe(matmul="fp4", requantize=True, preactivation_bits=8, four_over_six=True).renamed("nvfp4_w4a8")
    assert renamed == Recipe(name="nvfp4_w4a8", preactivation_bits=8, four_over_six=True)
    for changes in ({"hidden": UNQUANTIZED}, {"scales_per_expert": True}, {"weight_block_rows": 16}):
        with pytest.raises(ValueError, match=r"UNQUANTIZED|scales_per_expert"):
            replace(Recipe(name="nvfp4_w4a8").formats, **changes)


def test_chosen_layers_stay_in_bf16():
    model = torch.nn.Sequential(*(MoE(MoEConfig(64, 32, 4, 2, shared_intermediate_size=32)) for _ in range(3)))
    before, x = copy.deepcopy(model), torch.randn(9, 64)
    set_recipe(model[-1:], "bf16")
    plain = MoE(replace(before[2].config, recipe="bf16"))
    plain.load_state_dict(before[2].state_dict())
    assert model[2].config == plain.config
    assert same_bytes(model(x), plain(before[:2](x)))


def test_a_recipe_that_one_layer_cannot_take_changes_none():
    model = torch.nn.Sequential(make_layer("bf16"), make_layer("bf16", sizes=(64, 20, 4, 2)))
    with pytest.raises(ValueError, match="intermediate_size=20"):
        set_recipe(model, "mxfp4")
    assert model[0].experts.config.recipe.name == "bf16"
    for wrong, message in ((model[0].gate, "no experts"), (list(model), "is a list")):
        with pytest.raises(ValueError, match=message):
            set_recipe(wrong, "bf16")
