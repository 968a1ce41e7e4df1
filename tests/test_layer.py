import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moedist
from moedist import MoEConfig, Recipe, RouterConfig
from moedist.comm.sums import unpermute
from moedist.experts.activation.quantizing import activate_quantized
from moedist.gemm import grouped_mm
from moedist.gemm.operands.gather import gather
from moedist.quant import quantize
from moedist.quant.groups import make_groups
from moedist.quant.outputs import Outputs
from moedist.router.order import order_pairs
from tests import golden
from tests.reference import EXACT, FP8, data, make_layer, reference_results, results
from tests.rounded import limit_of, rounded_reference
from tests.sides import BEST_DEVICE, all_same, error, errors, needs_gpu, same_bytes, within

each_recipe = pytest.mark.parametrize("recipe", ["bf16", "nvfp4"])


def test_parameters_are_named_as_in_transformers():
    shapes = {name: tuple(value.shape) for name, value in make_layer("nvfp4").state_dict().items()}
    assert shapes == {"gate.weight": (5, 64), "experts.gate_up_proj": (5, 64, 64), "experts.down_proj": (5, 64, 32)}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize("sizes", [(64, 32, 5, 2), (20, 7, 3, 3)])
def test_bf16_recipe_runs_in_the_activations_dtype(sizes, dtype, limit, device):
    layer, (x, dy) = make_layer("bf16", device, dtype, sizes), data(device, dtype, (70, sizes[0]))
    got = results(layer, x, dy)
    assert {part.dtype for part in got} == {dtype}
    assert within(limit, got, reference_results(layer, x, dy))


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1e-8, 1e4])
def test_nvfp4_rounds_where_the_reference_does_at_any_gradient_scale(scale, device):
    layer, (x, dy) = make_layer(EXACT, device), data(device)
    got, want = results(layer, x, dy * scale), reference_results(layer, x, dy * scale, quantized=True)
    assert error(got[0], want[0]) < 3e-3
    # The reference rounds dh to bf16 with w in it, which flips a few of dz's codes. Unquantized, it is 0.2 away.
    assert within(0.03, got, want)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1e-8, 1e4])
def test_fp8_operands_add_little_to_the_error_of_nvfp4(scale, device):
    layer, (x, dy) = make_layer(EXACT), data("cpu", shape=(150, 64))
    fp8 = make_layer(FP8, device)
    fp8.load_state_dict(layer.state_dict())
    want = reference_results(layer, x, dy * scale)
    got = errors(results(fp8, x.to(device), dy.to(device) * scale), want)
    assert all(
        a < 1.15 * b for a, b in zip(got, errors(reference_results(layer, x, dy * scale, True), want), strict=True)
    )


@pytest.mark.slow
def test_forward_equals_a_chain_that_reads_only_codes_and_blocked_scales(device):
    layer, (x, _) = make_layer(FP8, device), data(device)
    order = order_pairs(layer.gate(x), range(5), 140)
    groups, blocked = make_groups(order.ends, 140), Outputs("blocked")
    gate_up, down = (quantize(w, "nvfp4", outer="group", layout="blocked") for w in layer.experts.parameters())
    z = grouped_mm(
        gather(quantize(x, "nvfp4", outer="row"), order.source, groups, blocked).packed, gate_up, matmul="fp8"
    )
    out = grouped_mm(activate_quantized(z, groups, "swiglu", blocked).packed, down, matmul="fp8")
    assert error(layer(x), unpermute(out * order.weights[:, None], None, order.position, torch.float32).values) < 3e-3


def test_real_activations_and_routing():
    tensors = golden.tensors_of("activations")
    x, index, weights = (tensors[f"layer20.{name}"] for name in ("x", "experts", "weights"))
    layer = make_layer("nvfp4", BEST_DEVICE, sizes=(1024, 64, 32, 8))
    x, index, weights = (part.to(BEST_DEVICE) for part in (x, index, weights))
    want = rounded_reference(layer, x, x, index, weights)[0]
    assert error(layer.experts(x, index, weights), want) < limit_of(layer.config.recipe, BEST_DEVICE)


@pytest.mark.parametrize("recipe", ["bf16", FP8])
def test_the_default_dtype_changes_nothing(recipe):
    layer, batch = make_layer(recipe), data("cpu")
    want = results(layer, *batch)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert all_same(results(layer, *batch), want)
    finally:
        torch.set_default_dtype(torch.float32)


@each_recipe
def test_one_seed_gives_the_same_bits(recipe):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data(shape=(1000, 64))
    runs = []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(results(layer, x, dy))
    assert all_same(*runs)


@each_recipe
def test_no_tokens(recipe, device):
    got = results(make_layer(recipe, device), *data(device, shape=(2, 0, 64)))
    assert got[0].shape == got[1].shape == (2, 0, 64)
    assert not any(grad.any() for grad in got[2:])


@each_recipe
def test_experts_without_tokens_get_zero_gradients(recipe, device):
    got = results(make_layer(recipe, device), *data(device, shape=(64,)))
    for grad in got[3:]:
        assert grad.isfinite().all()
        assert grad.flatten(1).any(1).sum() == 2


@pytest.mark.parametrize("recipe", ["bf16", FP8])
def test_leading_dimensions_and_strides_change_nothing(recipe):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data(shape=(64, 2, 3, 10))
    x, dy = x.movedim(0, -1)[:, :, ::2], dy[0, 0, 0, 0].expand(2, 3, 5, 64)
    got, want = results(layer, x, dy), results(layer, x.reshape(30, 64).contiguous(), dy.reshape(30, 64).contiguous())
    assert got[0].shape == x.shape
    assert within(1e-6, [part.reshape(like.shape) for part, like in zip(got, want, strict=True)], want)


@pytest.mark.parametrize(("recipe", "limit"), [("bf16", 0.01), (EXACT, 0.03)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_weights_with_any_input(recipe, limit, dtype, autocast):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data(dtype=dtype)
    with torch.autocast(BEST_DEVICE.type, torch.bfloat16, enabled=autocast):
        got = results(layer, x, dy)
    assert [part.dtype for part in got] == [dtype] * 2 + [torch.float32] * 3
    assert within(limit, got, reference_results(layer, x, dy, recipe == EXACT))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf16", FP8])
def test_masked_tokens_count_for_nothing(recipe, device):
    layer, (x, dy) = make_layer(recipe, device), data(device, shape=(5, 5, 64))
    mask = torch.rand(5, 5, device=device) < 0.6
    x[~mask] = dy[~mask] = torch.nan
    y, dx, *grads = results(layer, x, dy, mask=mask)
    assert not y[~mask].any() and not dx[~mask].any()
    assert within(1e-4, [y[mask], dx[mask], *grads], results(layer, x[mask], dy[mask]))


@each_recipe
def test_nan_stays_in_its_token_and_reaches_the_gradients(recipe, device):
    layer, (x, dy) = make_layer(recipe, device), data(device, shape=(20, 64))
    dy[3, 5] = torch.inf
    assert not any(grad.isfinite().all() for grad in results(layer, x, dy)[1:])
    x[7, 9] = torch.nan
    assert layer(x).isnan().any(1).nonzero().flatten().tolist() == [7]


@each_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(recipe, reentrant):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data()
    torch.manual_seed(1)
    want = results(layer, x, dy)
    torch.manual_seed(1)
    y = checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant)
    y.backward(dy)
    assert all_same([y, x.grad, *(p.grad for p in layer.parameters())], want)


@each_recipe
def test_a_weight_changed_through_data_is_used_at_once(recipe):
    layer, (x, _) = make_layer(recipe, BEST_DEVICE), data()
    before = layer(x)
    layer.experts.down_proj.data.mul_(2)
    with torch.inference_mode():
        assert error(layer(x), before * 2) < 1e-6


@pytest.mark.parametrize("recipe", ["bf16", FP8])
def test_frozen_parts_leave_the_other_gradients_alone(recipe):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data()
    want = results(layer, x, dy)
    for trained, wanted in enumerate(want[2:]):
        frozen = copy.deepcopy(layer).requires_grad_(False)
        parameter = list(frozen.parameters())[trained].requires_grad_()
        frozen(x).backward(dy)
        assert same_bytes(parameter.grad, wanted)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MoEConfig(64, 32, 4, 5), "top_k=5 exceeds num_experts=4.*1 to 4"),
        (lambda: MoEConfig(64, 32, 4, 0), "top_k=0.*1 to 32"),
        (lambda: MoEConfig(64, 32, 4096, 2), "num_experts=4096.*1 to 2048"),
        (lambda: MoEConfig(64.0, 32, 4, 2), "hidden_size=64.0 must be an integer"),
        (lambda: MoEConfig(48, 32, 4, 2), "hidden_size=48 must be a multiple of 32.*32 or 64"),
        (lambda: MoEConfig(64, 16, 4, 2), "intermediate_size=16 must be a multiple of 32.*32 would"),
        (lambda: MoEConfig(64, 32, 4, 2, recipe="fp4"), "recipe='fp4'.*'nvfp4', .*'mxfp4', 'bf16'"),
        (lambda: MoEConfig(64, 32, 4, 2, router={}), "RouterConfig"),
        (lambda: MoEConfig(64, 32, 4, 2, router=RouterConfig(num_groups=3, group_topk=1)), "multiple of 3"),
        (lambda: MoEConfig(64, 32, 4, 3, router=RouterConfig(num_groups=2, group_topk=1)), "top_k=3.*1 to 2"),
        (lambda: RouterConfig(num_groups=2), "group_topk=None"),
        (lambda: Recipe.named("nvfp4", matmul="int8"), "matmul='int8'.*'auto'"),
        (lambda: Recipe.named("bf16", matmul="fp8"), "needs quantized operands"),
        (lambda: Recipe.named("bf16", requantize=True), "needs 4-bit operands"),
        (lambda: Recipe(preactivation_bits=4), "preactivation_bits=4.*16, 8"),
        (lambda: Recipe(gradient_rounding="up"), "'up'.*'nearest'"),
        (lambda: make_layer("nvfp4")(torch.ones(4, 32)), r"\(4, 32\).*hidden_size=64"),
        (lambda: make_layer("nvfp4")(torch.ones(4, 64).long()), "torch.int64.*torch.bfloat16"),
        (lambda: make_layer("nvfp4")(torch.ones(4, 64, device="meta")), "x is on meta.*cpu"),
        (lambda: make_layer("nvfp4")(torch.ones(2, 4, 64), mask=torch.ones(4).bool()), r"torch.bool \(2, 4\)"),
        (lambda: moedist.router.route(torch.ones(2, 4), 5), "top_k=5"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@needs_gpu
@pytest.mark.parametrize(("recipe", "limit"), [("bf16", 8e-3), (EXACT, 0.03)])
def test_many_tiles_per_program(recipe, limit):
    layer = make_layer(recipe, "cuda", torch.bfloat16, (544, 416, 12, 3))
    x, dy = data("cuda", torch.bfloat16, (3000, 544))
    assert within(limit, results(layer, x, dy), reference_results(layer, x, dy, recipe == EXACT))


def test_a_masked_layer_s_output_can_be_added_to_its_input_in_place():
    layer, (x, dy), mask = make_layer(FP8, BEST_DEVICE), data(), torch.rand(70, device=BEST_DEVICE) < 0.7
    y, dx, *want = results(layer, x, dy, mask=mask)
    hidden = x.requires_grad_().clone()
    hidden += layer(hidden, mask)
    got = torch.autograd.grad(hidden, [x, *layer.parameters()], dy)
    assert within(1e-6, [hidden, *got], [x + y, dy + dx, *want])
