"""One rank under torch.compile and in CUDA graphs, and without a wait for the device."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from moedist import (
    BalanceConfig,
    MoE,
    MoEConfig,
    Recipe,
    RouterConfig,
    balance_stats,
    reuse_weights,
    router,
    set_balance_scale,
    update_balance,
)
from moedist.config import LOSSES
from moedist.experts.backends.base import Backend
from moedist.recipe import NAMES
from moedist.router import route
from tests.reference import FP8, data, make_layer, results
from tests.sides import BEST_DEVICE, GPU, all_same, needs_gpu, same_bytes, within

RECIPES = [Recipe(name="bf16"), FP8, Recipe(matmul="bf16", gradient_rounding="nearest", preactivation_bits=8)]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=["bf16", "fp8", "narrow"])
# Inductor needs a C++ compiler for the CPU, and adds nothing there that involves our ops.
BACKEND = "inductor" if GPU else "aot_eager"
EVERYTHING = MoEConfig(
    64,
    32,
    6,
    2,
    recipe="bf16",
    activation="relu2",
    mlp_bias=True,
    shared_intermediate_size=32,
    shared_expert_gate=True,
    router=RouterConfig(score_function="sigmoid", num_groups=3, group_topk=2, expert_bias=True, gate_bias=True),
    balance=BalanceConfig(**dict.fromkeys((*LOSSES, "bias_update_rate"), 0.01), capacity_factor=0.9),
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@each_recipe
def test_full_graph_at_changing_token_counts(recipe):
    layer = make_layer(recipe, BEST_DEVICE, torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, backend=BACKEND)
    for tokens in (70, 33, 150):
        batch = data(dtype=torch.bfloat16, shape=(2, tokens, 64))
        assert within(2**-8, results(compiled, *batch), results(layer, *batch))


@pytest.mark.parametrize("recipe", RECIPES[:2], ids=["bf16", "fp8"])
def test_full_graph_with_autocast_a_mask_and_frozen_experts(recipe):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data()
    layer.experts.requires_grad_(False)
    mask, runs = torch.rand(70, device=BEST_DEVICE) < 0.7, []
    for module in (torch.compile(layer, fullgraph=True, backend=BACKEND), layer):
        with torch.autocast(BEST_DEVICE.type, torch.bfloat16):
            y = module(x.requires_grad_(), mask=mask)
        runs.append([y, *torch.autograd.grad(y, [x, layer.gate.weight], dy)])
    assert within(2**-7, *runs)


def test_own_routing_in_a_full_graph():
    experts, (x, dy) = make_layer(FP8, BEST_DEVICE).experts, data()
    index, weights = torch.randint(-1, 6, (70, 3), device=BEST_DEVICE), torch.rand(70, 3, device=BEST_DEVICE)
    compiled = torch.compile(experts, fullgraph=True, backend=BACKEND)
    assert within(1e-3, *(results(module, x, dy, index=index, weights=weights) for module in (compiled, experts)))


def test_route_in_a_full_graph():
    logits, config = (
        torch.randn(9, 12, device=BEST_DEVICE),
        RouterConfig(num_groups=3, group_topk=2, scaling_factor=2.5),
    )
    got = torch.compile(lambda x: route(x, 4, config).weights, fullgraph=True, backend=BACKEND)(logits)
    assert same_bytes(got, route(logits, 4, config).weights)


def test_reuse_under_compile():
    layer, batch = make_layer(FP8, BEST_DEVICE), data()
    compiled, want = torch.compile(layer, backend="aot_eager"), results(layer, *batch)
    assert all_same(results(compiled, *batch), want)
    with reuse_weights(layer):
        assert all_same(results(compiled, *batch), want)
        assert layer.experts._moedist.weight_cache._entries


class OurOps(TorchDispatchMode):
    """Collects the calls of moedist's custom ops, with copies of their arguments."""

    supports_higher_order_operators = True  # torch 2.11 wraps a mutating op in one

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moedist":
            self.calls.append((op, tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), args)))
        return op(*args, **kwargs or {})


def ops_of_a_compiled_step(layer, *batch, **options):
    seen = OurOps()

    def watching(graph, _):
        def run(*args):
            with seen:
                return graph(*args)

        return make_boxed_func(run)

    results(torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=watching)), *batch, **options)
    return seen.calls


@each_recipe
def test_on_one_rank_each_pass_of_the_experts_is_one_op_and_passes_opcheck(recipe):
    layer = MoE(MoEConfig(64, 32, 5, 2, recipe=recipe, mlp_bias=True), BEST_DEVICE, torch.bfloat16)
    calls = ops_of_a_compiled_step(layer, *data(dtype=torch.bfloat16))
    names = [op.name().removeprefix("moedist::") for op, _ in calls]
    assert [name for name in names if "experts" in name or "Backend" in name] == ["experts_forward", "experts_backward"]
    for (op, args), name in zip(calls, names, strict=True):
        if "experts" in name or "rows" in name:
            torch.library.opcheck(op, args, test_utils="test_faketensor")
            given = [tensor.clone() for tensor in args[1]]  # opcheck's test of the schema cannot compare e4m3
            tensors = [*op(*args), *args[1]]
            assert all_same(args[1], given)
            assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


def test_opcheck_of_the_router():
    (batch, mask), gate = masked_batch(2, 9), MoE(EVERYTHING, BEST_DEVICE).gate
    module = torch.nn.Sequential(gate)
    module.forward = lambda x, mask: gate(x, mask).weights
    calls = ops_of_a_compiled_step(module, batch[0], torch.rand(18, 2, device=BEST_DEVICE), mask=mask)
    names = {op.name().removeprefix("moedist::") for op, _ in calls}
    assert names >= {
        "gate_forward",
        "gate_backward",
        "losses_forward",
        "losses_backward",
        "drop_excess",
        "check_recomputation",
    }
    for op, args in calls:
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
    bitmap, sums = gate(batch[0]).bitmap, (gate.balancer.counts, gate.balancer.loss_sums)
    torch.library.opcheck(torch.ops.moedist.tally, (*sums, bitmap, bitmap & 3, sums[1][1:].float(), True))


def test_transformer_engine_s_functions_compile():
    def step(logits):
        probs, _ = router.fused_topk_with_score_function(logits, 3, False, 3, 2, 2.5, "sigmoid", None)
        bytemap, scores = router.fused_compute_score_for_moe_aux_loss(logits, 3, "sigmoid")
        return probs, router.fused_moe_aux_loss(scores, bytemap.sum(0), len(logits), 12, 3, 0.1)

    compiled = torch.compile(step, fullgraph=True, backend=BACKEND)
    for tokens in (9, 20):
        logits = torch.randn(tokens, 12, device=BEST_DEVICE)
        assert within(1e-6, compiled(logits), step(logits))


def balanced_step(module, layer, batch, mask):
    """The results of one step with every option on, and what it left in the layer."""
    set_balance_scale(layer, 0.5)
    got = results(module, *batch, mask=mask)
    update_balance(layer)
    stats = balance_stats(layer, reset=True)[""]
    left = stats.tokens_per_expert, stats.worst_load, stats.dropped, layer.gate.e_score_correction_bias.clone()
    return [part.detach() for part in (*got, *left, *stats.losses.values())]


def two_full_layers():
    layer = MoE(EVERYTHING, BEST_DEVICE)
    return layer, copy.deepcopy(layer)


def masked_batch(*leading):
    return data(shape=(*leading, 64)), torch.rand(leading, device=BEST_DEVICE) < 0.8


@pytest.mark.slow
def test_every_option_in_a_full_graph_at_changing_token_counts():
    layer, other = two_full_layers()
    compiled = torch.compile(layer, fullgraph=True, backend=BACKEND)
    for leading in ((2, 30), (3, 17), (4, 41)):
        batch = masked_batch(*leading)
        assert within(1e-4, balanced_step(compiled, layer, *batch), balanced_step(other, other, *batch))


@needs_gpu
def test_every_option_in_a_cuda_graph_and_so_without_a_host_sync():
    (layer, other), (batch, mask) = two_full_layers(), masked_batch(2, 200)
    graph, got = captured(lambda: balanced_step(layer, layer, batch, mask))
    balanced_step(other, other, batch, mask)
    for _ in range(3):
        batch[0].normal_()
        mask.bernoulli_(0.6)
        graph.replay()
        assert all_same(got, balanced_step(other, other, batch, mask))


@needs_gpu
def test_torch_compile_s_cuda_graphs_count_each_step_once():
    layer, other = two_full_layers()
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        for _ in range(4):
            batch = masked_batch(2, 200)
            torch.compiler.cudagraph_mark_step_begin()
            assert within(1e-4, balanced_step(compiled, layer, *batch), balanced_step(other, other, *batch))


@needs_gpu
@pytest.mark.parametrize("recipe", [*RECIPES, *(Recipe(name=name) for name in NAMES), Recipe(requantize=True)], ids=str)
def test_no_host_sync(recipe):
    layer, batch = make_layer(recipe, "cuda", torch.bfloat16), data(dtype=torch.bfloat16)
    mask, index = torch.rand(70, device="cuda") < 0.7, torch.randint(6, (70, 2), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = results(layer, *batch, mask=mask)
        with reuse_weights(layer):
            got += results(layer, *batch) + results(layer, *batch)
        layer.experts(batch[0], index, index.float()).backward(batch[1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(part.isfinite().all() for part in got)


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out = [part.detach() for part in step()]
    return graph, out


@needs_gpu
@each_recipe
def test_a_cuda_graph_replays_with_new_inputs_and_weights(recipe):
    layer, (x, dy) = make_layer(recipe, "cuda", torch.bfloat16), data(dtype=torch.bfloat16, shape=(500, 64))
    graph, got = captured(lambda: results(layer, x, dy))
    for shift in (0, 3):  # a shift sends all tokens to the same few experts
        for tensor in (x, dy, *layer.parameters()):
            tensor.data.normal_(std=0.3)
        x += shift
        graph.replay()
        assert all_same(got, results(layer, x, dy))


@needs_gpu
def test_each_replay_rounds_with_new_bits():
    layer, batch = make_layer("nvfp4", "cuda"), data()
    graph, got = captured(lambda: results(layer, *batch))
    graph.replay()
    first = [part.clone() for part in got]
    graph.replay()
    assert [same_bytes(*pair) for pair in zip(got, first, strict=True)] == [True, False, False, False, False]


@needs_gpu
@pytest.mark.parametrize("recipe", [Recipe.named("bf16"), FP8], ids=["bf16", "fp8"])
def test_torch_compile_replays_the_step_from_cuda_graphs(recipe, monkeypatch, plain_calls):
    layer = make_layer(recipe, "cuda", torch.bfloat16)
    compiled, ran = torch.compile(layer, mode="reduce-overhead", fullgraph=True), []

    def counted(name):  # a Mock would keep tensors of the graph's pool alive
        step = getattr(Backend, name)
        monkeypatch.setattr(Backend, name, lambda *args: ran.append(name) or step(*args))

    counted("up_forward")
    counted("up_dgrad")
    for _ in range(4):
        x, dy = (torch.randn(500, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        want = [part.detach() for part in results(layer, x, dy)]
        assert ran[-2:] == ["up_forward", "up_dgrad"]
        ran.clear()
        torch.compiler.cudagraph_mark_step_begin()
        assert within(2**-8, results(compiled, x, dy), want)
    assert ran == []
