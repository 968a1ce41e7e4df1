"""A second derivative through moedist raises, by whatever way it is asked for."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import moedist
from moedist import BalanceConfig, MoE, MoEConfig
from moedist.router import route
from tests.sides import BEST_DEVICE, all_same, kernels

REFUSAL = "no second derivatives"


def make(recipe="bf16", **options):
    return MoE(MoEConfig(32, 32, 4, 2, recipe=recipe, **options), BEST_DEVICE)


def tokens():
    return torch.randn(6, 32, device=BEST_DEVICE, requires_grad=True)


def own_routing(experts):
    index, weights = torch.tensor([[0, 2]] * 6, device=BEST_DEVICE), torch.rand(6, 2, device=BEST_DEVICE)
    return lambda x: experts(x, index, weights)


def own_experts(x):
    dispatched = moedist.comm.dispatch(x, route(x.detach()[:, :4], 2), None)
    return moedist.comm.combine(dispatched.tokens.square(), dispatched)


def checkpointed(layer):
    return lambda x: checkpoint(layer, x, use_reentrant=False)


FUNCTIONS = {
    "bf16": make,
    "nvfp4": lambda: make("nvfp4"),
    "experts alone": lambda: own_routing(make("nvfp4").experts),
    "checkpointed": lambda: checkpointed(own_routing(make().experts)),
    "frozen": lambda: own_routing(moedist.freeze(make()).experts),
    "w4a16": lambda: moedist.W4A16Linear.from_linear(torch.nn.Linear(32, 32, device=BEST_DEVICE)),
    "router": lambda: lambda x: route(x, 2).weights.repeat(1, 16),
    "dispatch": lambda: own_experts,
}
each_function = pytest.mark.parametrize("build", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
def test_a_gradient_penalty_raises_even_where_the_rest_of_the_model_gives_it_a_value(build):
    x = tokens()
    (gradient,) = torch.autograd.grad(x.square().sum() + build()(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.autograd.grad(gradient.square().sum(), x)


@each_function
def test_jvp_raises(build):
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.autograd.functional.jvp(build(), tokens(), tokens())


def test_a_penalty_s_gradient_for_the_experts_alone_raises_although_dy_is_constant():
    experts, x = make("nvfp4").experts, tokens()
    (gradient,) = torch.autograd.grad(own_routing(experts)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.autograd.grad(gradient.square().sum(), experts.down_proj, allow_unused=True)


def test_create_graph_alone_gives_the_usual_gradients():
    layer, x = make(balance=BalanceConfig(aux_loss=0.1), shared_intermediate_size=32), tokens()
    inputs = [x, *layer.parameters()]
    assert all_same(*(torch.autograd.grad(layer(x).sum(), inputs, create_graph=again) for again in (True, False)))


@pytest.mark.parametrize("name", ["bf16", "experts alone", "frozen", "w4a16", "router", "dispatch"])
def test_forward_mode_raises_instead_of_dropping_the_tangent(name):
    function, x = FUNCTIONS[name](), tokens().detach()
    with kernels(), forward_ad.dual_level(), pytest.raises((RuntimeError, NotImplementedError), match=r"forward.mode"):
        function(forward_ad.make_dual(x, x))
