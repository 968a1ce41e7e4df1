import contextlib
import copy
import gc
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moedist
from moedist import Recipe, accumulate
from moedist.experts.accumulation import matrix_sum
from moedist.experts.backends.base import Backend
from moedist.experts.backends.decoded import Decoded
from moedist.runtime.nested import flatten
from tests.parallel.problems import FULL, Block, gradients, worst
from tests.reference import EXACT, FP8, data, make_layer
from tests.sides import BEST_DEVICE, all_same, kernels, needs_gpu, same_bytes

# With so few tokens, the routed experts' inputs are held. Those of the shared ones are multiplied at once.
TOKENS = 5, 8, 3, 6
ROUNDING = 1e-6
SAVED = [torch.ops.aten.mm.default, torch.ops.aten.clone.default]


def make_model(**changes):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(replace(FULL, **changes)) for _ in range(2))).to(BEST_DEVICE)


def loss_of(forward, number):
    x = torch.randn(TOKENS[number % 4], 64, generator=torch.Generator().manual_seed(number))
    return forward(x.to(BEST_DEVICE).requires_grad_()).square().mean()


def in_turn(model, count=4):
    for number in range(count):
        loss_of(model, number).backward()


def both_ways(run, stated=4, **changes):
    """The gradients that `run(model)` leaves in an `accumulate` block, and without one."""
    model, plain = make_model(**changes), make_model(**changes)
    with accumulate(model, stated):
        run(model)
    moedist.set_balance_scale(plain, 1 / stated)
    run(plain)
    return gradients(model), gradients(plain)


def counting(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def expert_gradients(layer, batches, block=contextlib.nullcontext):
    layer.zero_grad()
    with block():
        for x, dy in batches:
            layer(x).backward(dy)
    return gradients(layer.experts)


RECIPES = {
    "bf16": (Recipe(name="bf16"), ROUNDING),
    "exact": (EXACT, ROUNDING),
    "fp8": (FP8, 0.01),  # only values that leave e4m3's normal range round differently
    "fp8grad": (Recipe(name="nvfp4_fp8grad", matmul="fp8"), 0.01),
    "e4m3": (Recipe(name="fp8", matmul="fp8"), 0.01),
    "mxfp4": (Recipe(name="mxfp4", matmul="fp8", gradient_rounding="nearest"), 0.01),
}


@pytest.mark.parametrize("tokens", [(5, 0, 8, 1), (150, 40, 130), (5, 6, 150, 3)], ids=["held", "summed", "both"])
@pytest.mark.parametrize("name", RECIPES)
def test_the_sum_is_that_of_plain_accumulation(name, tokens):
    (recipe, limit), batches = RECIPES[name], [data(shape=(count, 64)) for count in tokens]
    layer = make_layer(recipe, BEST_DEVICE)
    got = expert_gradients(layer, batches, lambda: accumulate(layer, len(tokens)))
    assert worst(got, expert_gradients(layer, batches)) < limit


@pytest.mark.parametrize("recipe", ["bf16", FP8])
def test_on_the_kernels(recipe):
    with kernels(replay=True) as device:
        layer, batches = make_layer(recipe, device), [data(device, shape=(count, 64)) for count in (5, 6, 150, 3)]
        want = expert_gradients(layer, batches)
        runs = [expert_gradients(layer, batches, lambda: accumulate(layer, 4)) for _ in range(2)]
    assert all_same(*runs)
    assert worst(runs[0], want) < (ROUNDING if recipe == "bf16" else 0.01)


@pytest.mark.parametrize("recipe", [FP8, replace(EXACT, requantize=True)])
def test_held_micro_batches_give_the_bits_of_one_batch(recipe):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data(shape=(15, 64))
    index, weights = torch.rand(15, 5).argsort()[:, :2].to(BEST_DEVICE), torch.rand(15, 2).to(BEST_DEVICE)
    want = torch.autograd.grad(layer.experts(x, index, weights), list(layer.experts.parameters()), dy)
    with accumulate(layer, 3):
        for rows in (slice(0, 5), slice(5, 9), slice(9, 15)):
            layer.experts(x[rows], index[rows], weights[rows]).backward(dy[rows])
    assert all_same(gradients(layer.experts), want)


@pytest.mark.parametrize("tokens", [(5, 6, 4), (150, 40, 130)], ids=["held", "summed"])
def test_nvidia_s_recipe_is_as_near_to_the_exact_gradient(tokens):
    """Its Hadamard blocks follow the rows, so joined rows round differently."""
    layer, batches = make_layer("bf16", BEST_DEVICE), [data(shape=(count, 64)) for count in tokens]
    exact = expert_gradients(layer, batches)
    moedist.set_recipe(layer, Recipe(name="nvfp4_nvidia", matmul="bf16", gradient_rounding="nearest"))
    got = expert_gradients(layer, batches, lambda: accumulate(layer, 3))
    assert worst(got, exact) < 1.1 * worst(expert_gradients(layer, batches), exact)


def test_weights_are_quantized_once_and_their_gradient_is_one_gemm(plain_calls):
    model = make_model(recipe=FP8, shared_intermediate_size=256)[:1]
    with counting(Decoded, "quantize_weight") as quantize, counting(Backend, "wgrad") as wgrad, accumulate(model, 4):
        in_turn(model, 3)
        assert wgrad.call_count == 0
        loss_of(model, 3).backward()
        assert (quantize.call_count, wgrad.call_count) == (4, 4)  # two routed matrices, and two shared ones


@pytest.mark.parametrize("recipe", ["bf16", FP8])
def test_a_layer_holds_no_more_than_its_gradient_and_frees_it(recipe):
    layer, (x, dy) = make_layer(recipe, BEST_DEVICE), data(shape=(6, 64))
    sizes = []
    with accumulate(layer, 40):
        total = layer.experts._moedist.gradient_sum
        for _ in range(39):
            layer(x).backward(dy)
            held = flatten([matrix.values() for matrix in total._matrices])[1]
            sizes.append(sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held}.values()))
        held = [weakref.ref(tensor) for tensor in held]
        layer(x).backward(dy)
        assert not layer.experts._moedist.weight_cache._entries
    gc.collect()
    assert sizes[0] < sizes[1] < sizes[-1] == max(sizes) == sum(p.nbytes for p in layer.experts.parameters())
    assert all(
        each() is None or any(each().data_ptr() == p.grad.data_ptr() for p in layer.parameters()) for each in held
    )


def reversed_backwards(model):
    for loss in reversed([loss_of(model, number) for number in range(4)]):
        loss.backward()


def pipelined(model):
    """Each layer is a stage with backwards of its own, and the second is done before the first begins."""
    outputs = [model[0](torch.full((3, 64), number / 4, device=BEST_DEVICE).cos()) for number in range(4)]
    inputs = [y.detach().requires_grad_() for y in outputs]
    for number in (1, 0, 3, 2):
        model[1](inputs[number]).square().mean().backward()
    for number in (2, 3, 0, 1):
        outputs[number].backward(inputs[number].grad)


def skipping(skipped):
    return lambda model: [loss_of(model[:1] if n == skipped else model, n).backward() for n in range(4)]


def checkpointed(reentrant, *order, **options):
    def forward(model, x):
        for index in order:
            x = checkpoint(model[index], x, use_reentrant=reentrant, **options)
        return x

    return lambda model: in_turn(lambda x: forward(model, x))


def with_penalty(model):
    for number in range(4):
        (loss_of(model, number) + sum(p.square().mean() for p in model.parameters())).backward()


def with_retained_graph(model):
    for number in range(2):
        loss = loss_of(model, number)
        loss.backward(retain_graph=True)
        loss.backward()


def with_other_passes(model):
    """None of these counts, and `torch.autograd.grad` gets only its own gradient."""
    in_turn(model, 2)
    with torch.no_grad():
        loss_of(model, 7)
    loss_of(model, 8)
    own = torch.autograd.grad(loss_of(model, 9), list(model.parameters()))
    loss_of(model, 10).backward(inputs=list(model.parameters()))
    in_turn(model, 2)
    for parameter, grad in zip(model.parameters(), own, strict=True):
        parameter.grad += 2 * grad


def with_zero_grad(model):
    in_turn(model, 2)
    model.zero_grad()
    in_turn(model, 2)


def with_one_buffer(model):
    torch.manual_seed(0)
    x, dy = data(shape=(4, 64))
    for number in range(4):
        x.copy_(x.roll(1, 1) + number)
        model[0].moe(x).backward(dy.neg_())
    loss_of(model, 0).backward()


def with_new_recipe(model):
    in_turn(model, 2)
    moedist.set_recipe(model, EXACT)
    in_turn(model, 2)


LOOPS = {
    "in turn": in_turn,
    "fewer": lambda model: in_turn(model, 3),
    "more": lambda model: in_turn(model, 6),
    "reversed": reversed_backwards,
    "pipelined": pipelined,
    "skipped first": skipping(0),
    "skipped last": skipping(3),
    "used twice": lambda model: in_turn(lambda x: model(model(x))),
    "checkpoint": checkpointed(False, 0, 1, 0),
    "reentrant checkpoint": checkpointed(True, 0, 1, 0),
    "selective checkpoint": checkpointed(False, 0, 1, context_fn=partial(create_selective_checkpoint_contexts, SAVED)),
    "penalty": with_penalty,
    "retained graph": with_retained_graph,
    "other passes": with_other_passes,
    "zero_grad": with_zero_grad,
    "one buffer": with_one_buffer,
    "new recipe": with_new_recipe,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_any_loop_gets_the_right_sum(loop):
    assert worst(*both_ways(LOOPS[loop])) < ROUNDING


def test_experts_that_two_layers_share_get_the_gradients_of_both():
    models = make_model(), make_model()
    for model, block in zip(models, (accumulate(models[0], 4, balance_scale=1), contextlib.nullcontext()), strict=True):
        model[1].moe.experts.down_proj = model[0].moe.experts.down_proj
        with block:
            in_turn(model)
    assert worst(*map(gradients, models)) < ROUNDING


@pytest.mark.parametrize("loop", ["in turn", "reversed", "pipelined", "used twice", "checkpoint", "fewer"])
def test_hooks_see_one_gradient(loop):
    model, seen, after = make_model(), [], []
    for parameter in (model[1].moe.experts.down_proj, model[1].moe.shared_experts.gate_proj.bias):
        parameter.register_hook(lambda grad: seen.append(grad.clone()))
        parameter.register_post_accumulate_grad_hook(lambda parameter: after.append(parameter.grad.clone()))
    with accumulate(model, 4):
        LOOPS[loop](model)
    assert len(seen) == 2
    assert all_same(seen, after)


def test_a_layer_in_two_reentrant_checkpoints_waits_for_the_last_micro_batch():
    model, seen = make_model(), []
    model[0].moe.experts.down_proj.register_post_accumulate_grad_hook(seen.append)
    with accumulate(model, 4):
        LOOPS["reentrant checkpoint"](model)
    assert len(seen) == 2


def test_an_existing_gradient_is_added_to_in_place():
    model, plain = make_model(), make_model()
    for each in (model, plain):
        moedist.set_balance_scale(each, 1 / 4)
        in_turn(each, 1)
    before = model[0].moe.experts.down_proj.grad
    with accumulate(model, 4):
        in_turn(model)
    in_turn(plain)
    assert model[0].moe.experts.down_proj.grad is before
    assert worst(gradients(model), gradients(plain)) < ROUNDING


def test_a_backward_after_the_block_is_a_plain_one():
    model, plain = make_model(balance=moedist.BalanceConfig()), make_model(balance=moedist.BalanceConfig())
    with accumulate(model, 2):
        loss_of(model, 0).backward()
        late = loss_of(model, 1)
    late.backward()
    in_turn(plain, 2)
    assert worst(gradients(model), gradients(plain)) < ROUNDING


@pytest.mark.parametrize("frozen", ["gate_up_proj", "down_proj_bias", "experts"])
def test_with_some_parameters_not_trained(frozen):
    models = make_model(), make_model()
    for name, parameter in nn.ModuleList(models).named_parameters():
        parameter.requires_grad_(frozen not in name.split("."))
    with accumulate(models[0], 4, balance_scale=1):
        in_turn(models[0])
    in_turn(models[1])
    assert worst(*map(gradients, models)) < ROUNDING


def test_weights_that_are_computed_for_each_forward_get_each_gradient():
    class Growing(nn.Module):
        factor = 1.0

        def forward(self, weight):
            return weight * self.factor

    models = make_model(), make_model()
    for model, block in zip(models, (accumulate(models[0], 4, balance_scale=1), contextlib.nullcontext()), strict=True):
        parametrize.register_parametrization(model[0].moe.experts, "down_proj", growing := Growing())
        with block:
            for number in range(4):
                growing.factor += 1
                loss_of(model, number).backward()
    assert worst(*map(gradients, models)) < ROUNDING


READERS = {
    "step": lambda model: torch.optim.SGD(model.parameters(), lr=1).step(),
    "fused step": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "our clip": lambda model: moedist.clip_grad_norm_(model.parameters(), 1e-3),
    "torch's clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
    "norm": lambda model: model[0].moe.shared_experts.up_proj.weight.grad.norm(),
}


@pytest.mark.parametrize("reader", READERS)
def test_using_a_held_gradient_raises_and_loses_nothing(reader):
    def run(model):
        in_turn(model, 2)
        if model[0].moe.experts._moedist.gradient_sum is not None:
            with pytest.raises(RuntimeError, match="clip and step after the block"):
                READERS[reader](model)
        in_turn(model, 2)

    assert worst(*both_ways(run)) < ROUNDING


def test_after_an_exception_gradients_are_refused_until_zero_grad():
    model = make_model()
    with pytest.raises(KeyError), accumulate(model, 4):
        in_turn(model, 2)
        raise KeyError
    for use in (*READERS.values(), in_turn):
        with pytest.raises(RuntimeError, match="ended with an error"):
            use(model)
    model.zero_grad()
    with accumulate(model, 4):
        in_turn(model)
    assert all_same(gradients(model), both_ways(in_turn)[0])


def test_a_failed_gemm_that_is_caught_inside_the_block_gives_no_partial_sum():
    model = make_model()
    with pytest.raises(RuntimeError, match="ended with an error"), accumulate(model, 3):
        in_turn(model, 2)
        with mock.patch.object(matrix_sum, "_place", side_effect=MemoryError), pytest.raises(MemoryError):
            loss_of(model, 2).backward()
        loss_of(model, 2).backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight: setattr(weight, "grad", torch.zeros_like(weight)), "was replaced"),
        (lambda weight: weight.requires_grad_(False), "requires_grad has changed"),
    ],
)
def test_a_change_that_would_lose_a_held_gradient_raises(change, message):
    model = make_model()
    with pytest.raises(RuntimeError, match=message), accumulate(model, 4):
        in_turn(model, 1)
        change(model[0].moe.experts.down_proj)
        in_turn(model, 3)


@pytest.mark.parametrize("tokens", [(3, 2, 3), (150, 40, 130), (150,)], ids=["held", "summed", "one"])
def test_with_bf16_weights_the_sum_is_rounded_once_or_not_at_all(tokens):
    config = replace(FULL, recipe=FP8, balance=moedist.BalanceConfig())
    wide = moedist.MoE(config).to(BEST_DEVICE, torch.bfloat16)
    narrow, by_attribute = copy.deepcopy(wide), copy.deepcopy(wide)
    for parameter in (*by_attribute.experts.parameters(), *by_attribute.shared_experts.parameters()):
        parameter.grad_dtype = torch.float32
    batches, sums = [data(dtype=torch.bfloat16, shape=(count, 64)) for count in tokens], []
    for layer, dtype in ((wide, torch.float32), (narrow, None), (by_attribute, None)):
        routed = expert_gradients(layer, batches, lambda: accumulate(layer, len(tokens), grad_dtype=dtype))  # noqa: B023
        sums.append([*routed, *gradients(layer.shared_experts)])
    assert all(total.dtype == torch.float32 and not total.bfloat16().float().equal(total) for total in sums[0])
    assert all_same(sums[0], sums[2])
    assert worst(sums[1], [total.bfloat16() for total in sums[0]]) < 2e-4  # a sum in another order may flip a rounding


def test_the_balancing_losses_are_scaled_for_the_length_of_the_block():
    model = make_model()
    scale = model[0].moe.gate.balancer.scale
    with accumulate(model, 4):
        assert scale.item() == 0.25
    assert scale.item() == 1
    moedist.set_balance_scale(model, 512)
    with pytest.raises(ValueError, match="balance_scale="), accumulate(model, 4):
        pass
    with accumulate(model, 4, balance_scale=torch.tensor(128.0, device=BEST_DEVICE)):
        assert scale.item() == 128
    assert scale.item() == 512


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_gets_the_same_sum(fullgraph):
    torch.compiler.reset()
    with counting(matrix_sum.MatrixSum, "keep") as keep:
        options = {"backend": "aot_eager", "dynamic": True, "fullgraph": fullgraph}
        assert worst(*both_ways(lambda model: in_turn(torch.compile(model, **options)))) < ROUNDING
    assert keep.called != fullgraph


def test_a_compiled_layer_is_one_graph_break():
    torch.compiler.reset()
    model, graphs = make_model()[0], []
    with accumulate(model, 2):
        in_turn(torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph), 1)
    assert len(graphs) == 2  # the linear layer before it, and the sum after it


def test_bad_arguments_are_refused():
    model = make_model()
    cases = [
        ((nn.Linear(1, 1), 2), {}, "no experts"),
        ((model, 0), {}, "micro_batches=0"),
        ((model, [1, 2]), {}, "must be an integer"),
        ((model, 2), {"grad_dtype": "float32"}, "grad_dtype='float32'"),
        ((nn.DataParallel(model), 2), {}, "DataParallel"),
    ]
    for args, options, message in cases:
        with pytest.raises(ValueError, match=message), accumulate(*args, **options):
            pass
    with accumulate(model, 2), pytest.raises(ValueError, match="already"), accumulate(model[0], 2):
        pass


def test_a_copy_that_is_made_in_the_block_is_outside_it():
    model = make_model()
    with accumulate(model, 4):
        in_turn(model, 1)
        other = copy.deepcopy(model)
    assert other[0].moe.experts._moedist.gradient_sum is None


@needs_gpu
def test_micro_batches_on_other_streams_and_in_a_cuda_graph():
    layer, batches = (
        make_layer(FP8, "cuda", torch.bfloat16),
        [data(dtype=torch.bfloat16, shape=(4, 64)) for _ in range(3)],
    )
    want = expert_gradients(layer, batches, lambda: accumulate(layer, 3))
    layer.zero_grad()
    torch.cuda.synchronize()
    with accumulate(layer, 3):
        for number, (x, dy) in enumerate(batches):
            with torch.cuda.stream(torch.cuda.Stream()):
                y = layer(x)
                torch.cuda._sleep(100_000_000 * (2 - number))
                y.backward(dy)
                del y
    torch.cuda.synchronize()
    assert all_same(gradients(layer.experts), want)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = expert_gradients(layer, batches, lambda: accumulate(layer, 3))
    graph.replay()
    assert all(map(same_bytes, captured, want))
