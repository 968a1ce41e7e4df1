"""Whole layers under replay: the bits of a plain call, whatever has changed since the recording."""

import copy
import gc
import threading
import weakref

import pytest
import torch

import moedist
from moedist import MoE, MoEConfig, Recipe, W4A16Linear
from moedist.runtime.replay import cache
from moedist.runtime.replay.recording import current
from tests.reference import FP8, data, make_layer, results
from tests.runtime.test_graphs import EVERYTHING, captured
from tests.sides import GPU, all_same, forget_recordings, kernels, needs_gpu, needs_triton, without_replay, without_tma

pytestmark = needs_triton
SMALL = 32, 32, 3, 2
RECIPES = [Recipe(name=name) for name in moedist.recipe.NAMES]
RECIPES += [Recipe(requantize=True, preactivation_bits=8), Recipe(matmul="bf16"), Recipe(name="mxfp4", matmul="fp4")]


@pytest.fixture
def device():
    with kernels(replay=True) as device:
        yield device


def recordings():
    return sum(map(len, cache.RECORDINGS.values()))


def seeded(function, *args, **options):
    torch.manual_seed(1)
    return function(*args, **options)


def plain(function, *args, **options):
    with without_replay():
        return seeded(function, *args, **options)


def only_recorded(kernel, grid, *args, **options):
    from moedist.runtime.replay.launches import record_launch

    assert current.recording is not None, kernel.jit
    record_launch(current.recording, kernel, grid, args, options)


def batch(tokens, width=32):
    return data(dtype=torch.bfloat16, shape=(tokens, width))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES if GPU else [FP8, Recipe(name="nvfp4_nvidia")], ids=str)
def test_later_calls_give_a_plain_call_s_bits_with_other_sizes_and_moved_weights(recipe, device):
    layer, first = make_layer(recipe, device, torch.bfloat16, SMALL), batch(9)
    got = seeded(results, layer, *first)
    made = recordings()
    if GPU:
        assert all_same(got, plain(results, layer, *first)) and all_same(got, seeded(results, layer, *first))
    old = [parameter.data for parameter in layer.parameters()]
    for parameter, values in zip(layer.parameters(), old, strict=True):
        parameter.data = values.flip(0)
        values.fill_(torch.nan)
    later = batch(14)
    assert all_same(seeded(results, layer, *later), plain(results, layer, *later))
    assert recordings() == made > 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf16", FP8], ids=["bf16", "fp8"])
def test_without_tma_one_recording_serves_other_sizes_with_the_same_results(recipe, device):
    layer, later = make_layer(recipe, device, torch.bfloat16, SMALL), batch(14)
    with without_tma():
        seeded(results, layer, *batch(9))
        made, got = recordings(), seeded(results, layer, *later)
        assert recordings() == made > 0
    assert all_same(got, plain(results, layer, *later))  # each sum is one step, so its order is the same


@pytest.mark.slow
def test_two_forwards_with_a_change_of_recipe_before_one_backward(device):
    layer, batches = make_layer(FP8, device, torch.bfloat16, SMALL), [batch(9), batch(14)]

    def step():
        xs, ys = [x.detach().requires_grad_() for x, _ in batches], []
        for x, recipe in zip((*xs, xs[0]), (FP8, FP8, "bf16"), strict=True):
            moedist.set_recipe(layer, recipe)
            ys.append(layer(x))
        return [*ys, *torch.autograd.grad(ys, [*xs, *layer.parameters()], [batches[at][1] for at in (0, 1, 0)])]

    assert all_same(seeded(step), plain(step))


@pytest.mark.slow
def test_every_option_with_a_mask_under_autocast(device):
    layer = MoE(EVERYTHING, device)
    other = copy.deepcopy(layer)
    for tokens in (9, 14):
        (x, dy), mask = data(shape=(1, tokens, 64)), torch.rand(1, tokens, device=device) < 0.8
        runs = []
        for module, call in ((layer, seeded), (other, plain)):
            with torch.autocast(device.type, torch.bfloat16):
                y = call(module, x.requires_grad_(), mask=mask)
            gradients = call(torch.autograd.grad, y, [x, *module.parameters()], dy)
            runs.append([y, *gradients, moedist.balance_stats(module)[""].tokens_per_expert])
        assert all_same(*runs)


def test_a_recording_holds_no_tensor_of_its_call(device):
    forget_recordings()
    layer, (x, dy) = make_layer("bf16", device, torch.bfloat16, SMALL), batch(5)
    watched = [weakref.ref(each.untyped_storage()) for each in (x, dy, *layer.parameters(), *results(layer, x, dy))]
    del layer, x, dy
    gc.collect()
    assert recordings() and not any(each() is not None for each in watched)


@pytest.mark.slow
@torch.no_grad()
def test_frozen_modules(device):
    layer = make_layer("bf16", device, torch.bfloat16, SMALL)
    moedist.freeze(layer)
    for module in (layer, W4A16Linear.from_linear(torch.nn.Linear(32, 20, True, device, torch.bfloat16))):
        for tokens in (3, 5, 1, *((70, 300, 2000) if GPU else ())):
            x = batch(tokens)[0]
            assert all_same([module(x)], [plain(module, x)])
    assert {"_forward", "_decoded"} <= {function.__name__ for function, found in cache.RECORDINGS.items() if found}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*RECIPES, FP8, "everything"], ids=str)
def test_ordinary_token_counts_share_the_first_step_s_recordings(recipe, device, monkeypatch):
    """No kernel runs, so the counts can be real ones. Every launch must be part of a recording."""
    monkeypatch.setattr("moedist.runtime.kernels.launch.Kernel.launch", only_recorded)
    monkeypatch.setattr("moedist.runtime.replay.launches.starter", lambda *_: (lambda *_: None, ()))
    monkeypatch.setattr("moedist.gemm.matmul._trusted", lambda *_: True)
    monkeypatch.setattr("moedist.router.routing.check_bits", lambda *_: None)  # a CPU would read what no kernel wrote
    config = EVERYTHING if recipe == "everything" else MoEConfig(64, 32, 8, 2, recipe=recipe)
    layer = MoE(config, device, torch.bfloat16)
    made = set()
    for tokens in (4000, 2000, 2001, 2048, 3333, 4096, 5999, 6000):
        results(layer, *data(dtype=torch.bfloat16, shape=(1, tokens, 64)))
        made.add(recordings())
    assert len(made) == 1 and made != {0}


@needs_gpu
def test_other_streams_and_threads(device):
    layer = make_layer(Recipe(gradient_rounding="nearest"), device, torch.bfloat16)
    batches = [batch(tokens, 64) for tokens in (70, 300, 41, 500)]
    want, got = [plain(results, layer, *each) for each in batches], {}
    forget_recordings()
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                torch.cuda._sleep(10**6)  # a launch on another stream would not wait for the copies
                got[number] = results(layer, *(tensor.clone() for tensor in batches[number]))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(len(batches))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert all(all_same(got[number], wanted) for number, wanted in enumerate(want))


@needs_gpu
@pytest.mark.parametrize("warm", [True, False], ids=["recorded before", "not yet recorded"])
def test_inside_a_cuda_graph_s_capture(warm, device):
    layer, (x, dy) = make_layer(FP8, device, torch.bfloat16), batch(500, 64)

    def step():
        if not warm and torch.cuda.is_current_stream_capturing():
            forget_recordings()
        return results(layer, x, dy)

    graph, got = captured(step)
    x.normal_()
    graph.replay()
    assert all_same(got, plain(results, layer, x, dy)) and all_same(got, results(layer, x, dy))


@needs_gpu
def test_a_profiler_sees_the_same_kernels():
    layer, given = make_layer("nvfp4", "cuda", torch.bfloat16), batch(70, 64)

    def kernels_of(call):
        call(results, layer, *given)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call(results, layer, *given)
            torch.cuda.synchronize()
        return sorted(event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)

    replayed = kernels_of(seeded)
    assert replayed == kernels_of(plain) and replayed.count("m_grouped_gemm_kernel") == 4
