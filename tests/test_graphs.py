"""One rank under torch.compile and in CUDA graphs, and without a wait for the device."""

from functools import partial

import pytest
import torch

from moedist import Recipe, RouterConfig, reuse_weights
from moedist.experts import passes
from moedist.router import route
from tests.reference import FP8, data, make_layer, results
from tests.sides import BEST_DEVICE, GPU, all_same, needs_gpu, same_bytes, within

RECIPES = [Recipe(name="bf16"), FP8, Recipe(matmul="bf16", gradient_rounding="nearest", preactivation_bits=8)]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=["bf16", "fp8", "narrow"])
# Inductor needs a C++ compiler for the CPU, and adds nothing there that involves our ops.
BACKEND = "inductor" if GPU else "aot_eager"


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
        assert layer.experts.weight_cache._entries


@each_recipe
def test_opcheck_of_the_experts(recipe):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE, torch.bfloat16), data(dtype=torch.bfloat16)
    routing, weights = layer.gate(x), list(layer.experts.parameters())
    inputs = x.requires_grad_(), routing.bitmap, routing.weights.detach().requires_grad_(), *weights, recipe._json
    torch.library.opcheck(torch.ops.moedist.experts, inputs)
    with torch.no_grad():
        saved = torch.ops.moedist.experts(*inputs)[1:]
    inputs = dy, None if recipe.quantized else x.detach(), *(w.detach() for w in weights), saved, 2, recipe._json
    torch.library.opcheck(torch.ops.moedist.experts_backward, (*inputs, [True] * 4))


def test_opcheck_of_the_router():
    logits, rule = torch.randn(9, 12, device=BEST_DEVICE), RouterConfig()._json
    weights, bitmap = torch.ops.moedist.top_k(logits, 3, rule)
    torch.library.opcheck(torch.ops.moedist.top_k_backward, (logits, bitmap, weights, rule))
    torch.library.opcheck(torch.ops.moedist.top_k, (logits.requires_grad_(), 3, rule))


@needs_gpu
@pytest.mark.parametrize("recipe", [*RECIPES, Recipe()], ids=str)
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


def captured(layer, x, dy):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(layer, x, dy)
    with torch.cuda.graph(graph, stream=stream):
        out = [part.detach() for part in results(layer, x, dy)]
    return graph, out


@needs_gpu
@each_recipe
def test_a_cuda_graph_replays_with_new_inputs_and_weights(recipe):
    layer, (x, dy) = make_layer(recipe, "cuda", torch.bfloat16), data(dtype=torch.bfloat16, shape=(500, 64))
    graph, got = captured(layer, x, dy)
    for shift in (0, 3):  # a shift sends all tokens to the same few experts
        for tensor in (x, dy, *layer.parameters()):
            tensor.data.normal_(std=0.3)
        x += shift
        graph.replay()
        assert all_same(got, results(layer, x, dy))


@needs_gpu
def test_each_replay_rounds_with_new_bits():
    layer, batch = make_layer("nvfp4", "cuda"), data()
    graph, got = captured(layer, *batch)
    graph.replay()
    first = [part.clone() for part in got]
    graph.replay()
    assert [same_bytes(*pair) for pair in zip(got, first, strict=True)] == [True, False, False, False, False]


@needs_gpu
@pytest.mark.parametrize("recipe", [Recipe.named("bf16"), FP8], ids=["bf16", "fp8"])
def test_torch_compile_replays_the_step_from_cuda_graphs(recipe, monkeypatch):
    layer = make_layer(recipe, "cuda", torch.bfloat16)
    compiled, ran = torch.compile(layer, mode="reduce-overhead", fullgraph=True), []

    def counted(function, *args):  # a Mock would keep tensors of the graph's pool alive
        ran.append(function.__name__)
        return function(*args)

    for name in ("forward", "backward"):
        monkeypatch.setattr(passes, name, partial(counted, getattr(passes, name)))
    for _ in range(4):
        x, dy = (torch.randn(500, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        want = [part.detach() for part in results(layer, x, dy)]
        assert ran[-2:] == ["forward", "backward"]
        ran.clear()
        torch.compiler.cudagraph_mark_step_begin()
        assert within(2**-8, results(compiled, x, dy), want)
    assert ran == []
