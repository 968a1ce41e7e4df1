"""Activations, biases and shared experts in every recipe. hf/test_blocks.py has their unquantized values."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import moedist
from moedist import MoE, MoEConfig, RouterConfig
from moedist.config import ACTIVATIONS
from tests.ranks import on_ranks
from tests.reference import EXACT, FP8, data, results
from tests.rounded import limit_of, rounded_results
from tests.sides import BEST_DEVICE, all_same, error, errors, kernels, move, same_bytes, within

FULL = {"mlp_bias": True, "shared_intermediate_size": 64, "shared_expert_gate": True}
each_recipe = pytest.mark.parametrize("recipe", ["bf16", FP8], ids=["bf16", "fp8"])


def make(recipe, activation="gpt_oss", device=BEST_DEVICE):
    torch.manual_seed(0)
    layer = MoE(
        MoEConfig(64, 32, 4, 2, recipe=recipe, router=RouterConfig(gate_bias=True), activation=activation, **FULL)
    )
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.5)
    return layer.to(device)


def test_optional_state_is_named_as_in_transformers():
    layer = MoE(replace(make("nvfp4", "relu2").config, router=RouterConfig(score_function="sigmoid", expert_bias=True)))
    assert {name: tuple(value.shape) for name, value in layer.state_dict().items()} == {
        "gate.weight": (4, 64),
        "gate.e_score_correction_bias": (4,),
        "experts.up_proj": (4, 32, 64),
        "experts.down_proj": (4, 64, 32),
        "experts.up_proj_bias": (4, 32),
        "experts.down_proj_bias": (4, 64),
        "shared_experts.up_proj.weight": (64, 64),
        "shared_experts.up_proj.bias": (64,),
        "shared_experts.down_proj.weight": (64, 64),
        "shared_experts.down_proj.bias": (64,),
        "shared_expert_gate.weight": (1, 64),
    }
    assert not any(value.any() for name, value in layer.state_dict().items() if name.endswith("bias"))


def test_a_shared_expert_with_biases_is_the_mlp_of_its_parameters(device):
    layer, (x, dy) = make("bf16", "swiglu", device), data(device, shape=(20, 64))
    shared, linear = layer.shared_experts, lambda part, x: torch.nn.functional.linear(x, part.weight, part.bias)
    y = linear(shared.down_proj, torch.nn.functional.silu(linear(shared.gate_proj, x)) * linear(shared.up_proj, x))
    got = results(shared, x, dy)
    assert within(1e-5, [got[0], *got[2:]], [y, *torch.autograd.grad(y, list(shared.parameters()), dy)])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("recipe", [EXACT, FP8], ids=["exact", "fp8"])
def test_four_bits_cost_every_activation_and_gradient_only_their_rounding(recipe, activation):
    layer, batch = make(recipe, activation), data(shape=(300, 64))
    got = results(layer, *batch)
    assert within(limit_of(recipe, BEST_DEVICE), got, rounded_results(layer, *batch))
    assert min(errors(got, results(make("bf16", activation), *batch))) > 0.03


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gpt_oss", "relu2"])
@pytest.mark.parametrize("recipe", [EXACT, replace(FP8, preactivation_bits=8)], ids=["exact", "fp8"])
def test_kernels_follow_the_references(recipe, activation):
    batch = data("cpu", shape=(40, 64))
    want = results(make(recipe, activation, "cpu"), *batch)
    with kernels() as device:
        assert within(0.03, results(make(recipe, activation, device), *move(batch, device)), want)


@each_recipe
def test_masked_tokens_pass_no_shared_expert_and_get_no_bias(recipe):
    layer, (x, dy) = make(recipe), data(shape=(5, 5, 64))
    mask = torch.rand(5, 5, device=BEST_DEVICE) < 0.6
    x[~mask] = dy[~mask] = torch.nan
    y, dx, *grads = results(layer, x, dy, mask=mask)
    assert not y[~mask].any() and not dx[~mask].any()
    assert within(1e-4, [y[mask], dx[mask], *grads], results(layer, x[mask], dy[mask]))


@each_recipe
def test_no_tokens(recipe, device):
    assert not any(part.any() for part in results(make(recipe, device=device), *data(device, shape=(0, 64))))


@each_recipe
def test_each_parameter_can_be_the_only_one_trained(recipe):
    layer, (x, dy) = make(recipe), data()
    for trained, wanted in enumerate(results(layer, x, dy)[2:]):
        frozen = copy.deepcopy(layer).requires_grad_(False)
        parameter = list(frozen.parameters())[trained].requires_grad_()
        frozen(x).backward(dy)
        assert same_bytes(parameter.grad, wanted)


@each_recipe
def test_reuse_and_a_full_graph_change_nothing(recipe):
    torch.compiler.reset()
    layer, batch = make(recipe), data()
    want = results(layer, *batch)
    assert within(1e-5, results(torch.compile(layer, fullgraph=True, backend="aot_eager"), *batch), want)
    with moedist.reuse_weights(layer):
        assert all(all_same(results(layer, *batch), want) for _ in range(2))


def sharded(mesh, recipe):
    layer, batch = make(recipe), data()
    moedist.shard_experts(layer, mesh)
    got = results(layer, *(part.chunk(2)[dist.get_rank()] for part in batch))
    names = [name for name, parameter in layer.named_parameters() if isinstance(parameter, DTensor)]
    assert len(names) == 4 and all(name.startswith("experts.") for name in names)
    return [part.full_tensor() if isinstance(part, DTensor) else part.detach() for part in got]


@pytest.mark.parametrize(("recipe", "limit"), [("bf16", 1e-5), (EXACT, 2**-8)], ids=["bf16", "exact"])
def test_two_ranks_agree_with_one_process(recipe, limit):
    """An expert's gradient is the ranks' mean, and any other is the rank's own, so both add up to the whole."""
    want = results(make(recipe), *data())
    for number, (*parts, whole) in enumerate(zip(*on_ranks(2, sharded, recipe), want, strict=True)):
        assert error(torch.cat(parts) if number < 2 else sum(parts), whole) < limit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "silu"}, "activation='silu'.*'swiglu'"),
        ({"shared_intermediate_size": 40}, "shared_intermediate_size=40.*32 or 64"),
        ({"shared_intermediate_size": -32}, "at least 0"),
        ({"shared_expert_gate": True}, "needs shared experts"),
        ({"mlp_bias": 1}, "mlp_bias=1"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        MoEConfig(64, 32, 4, 2, **options)
