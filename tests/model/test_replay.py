import itertools
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moedist import BalanceConfig, MoE, MoEConfig, RouterConfig, record_routing, replay_routing
from moedist.router import bitmap_to_indices
from moedist.router.topk import weigh
from tests.reference import data, experts, results
from tests.sides import BEST_DEVICE, all_same, same_bytes, within


def make(device=BEST_DEVICE, **balance):
    return MoE(MoEConfig(16, 8, 10, 3, recipe="bf16", balance=BalanceConfig(**balance))).to(device)


def test_an_old_choice_is_imposed_on_a_changed_gate_whose_gradient_is_right(device):
    layer, (x, dy) = make(device), data(device, shape=(30, 16))
    with torch.inference_mode(), record_routing(layer) as bitmaps:
        layer(x)
    layer.gate.reset_parameters()
    assert not same_bytes(layer.gate(x).bitmap, bitmaps[""])
    with replay_routing(layer, bitmaps):
        got = results(layer, x, dy)
    assert all_same(results(layer, x, dy, replay=bitmaps[""]), got)
    assert not same_bytes(layer(x), got[0])

    x, gate, *weights = inputs = [t.detach().double().cpu().requires_grad_() for t in (x, *layer.parameters())]
    index = bitmap_to_indices(bitmaps[""].cpu(), 3)
    y = experts(x, index, (x @ gate.T).gather(1, index).softmax(1), *weights)
    assert within(1e-5, got, [y, *torch.autograd.grad(y, inputs, dy.double().cpu())])


@pytest.mark.slow
def test_replay_repeats_a_forward_with_a_mask_a_capacity_and_losses(device):
    layer, (x, dy) = make(device, capacity_factor=0.7, aux_loss=0.1), data(device, shape=(2, 15, 16))
    mask = torch.rand(2, 15, device=device) < 0.8
    with record_routing(layer) as bitmaps:
        want = results(layer, x, dy, mask=mask)
    assert bitmaps[""].shape == (2, 15, 2)
    assert within(1e-5, results(layer, x, dy, mask=mask, replay=bitmaps[""]), want)


def test_the_steps_of_a_generation_are_joined_into_whole_sequences():
    model, (x, _) = nn.Sequential(make(), nn.Sequential(make())), data(shape=(2, 7, 16))
    with record_routing(model) as whole:
        model(x)
    with torch.no_grad(), record_routing(model) as steps:
        for part in x.split([5, 1, 1], 1):
            model(part)
    assert list(steps) == ["0", "1.0"]
    assert all_same(steps.values(), whole.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_records_once_and_replays_twice(reentrant):
    layer, (x, dy) = make(), data(shape=(30, 16))
    with record_routing(layer) as bitmaps:
        checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).backward(dy)
    layer.zero_grad()
    layer.gate.reset_parameters()
    with replay_routing(layer, bitmaps):
        checkpoint(layer, x, use_reentrant=reentrant).backward(dy)
        assert same_bytes(layer.gate.weight.grad, results(layer, x, dy)[2])
        checkpoint(lambda x: checkpoint(layer, x, use_reentrant=reentrant), x, use_reentrant=True).backward(dy)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_forward_is_not_repeated_with_other_bitmaps(reentrant):
    layer, x = make(), data(shape=(30, 16))[0].requires_grad_()
    first, second = ({"": layer.gate(tokens).bitmap} for tokens in (x, -x))

    def under(bitmaps):
        return replay_routing(layer, bitmaps) if bitmaps else nullcontext()

    for forward, backward in itertools.product((None, first, second), repeat=2):
        with under(forward):
            y = checkpoint(layer, x, use_reentrant=reentrant)
        with under(backward), nullcontext() if forward is backward else pytest.raises(RuntimeError, match="same block"):
            layer(x)
            y.sum().backward()


@pytest.mark.slow
def test_a_compiled_model_records_and_replays_under_the_same_names():
    torch.compiler.reset()
    model, (x, dy) = nn.Sequential(make()), data(shape=(30, 16))
    compiled = torch.compile(model, backend="aot_eager")
    before = results(compiled, x, dy)
    with record_routing(compiled) as bitmaps:
        compiled(-x)
    with replay_routing(model, bitmaps):
        assert within(1e-5, results(compiled, x, dy), results(model, x, dy))
        assert not same_bytes(compiled(x), before[0])
    assert all_same(results(compiled, x, dy), before)


def test_a_row_of_too_many_bits_that_was_not_checked_gets_nan(device):
    bitmap = torch.tensor([[0b11], [0xFF], [0b101]], dtype=torch.uint8, device=device)
    weights = weigh(torch.randn(3, 8, device=device), bitmap, 2, RouterConfig())
    assert weights.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


def test_bad_use_is_named_and_loses_nothing():
    layer, x = make("cpu"), torch.randn(3, 4, 16)
    with pytest.raises(ValueError, match=r"\(2, 4\) after \(3, 4\)"), record_routing(layer) as bitmaps:
        layer(x)
        layer(x[:2])
    assert bitmaps[""].shape == (3, 4, 2)
    with pytest.raises(ValueError, match=r"\(3, 4, 2\).*\(4, 3, 2\)"), replay_routing(layer, bitmaps):
        layer(x.view(4, 3, 16))
    with pytest.raises(ValueError, match=r"for \[''\].*layers \['0'\]"), replay_routing(nn.Sequential(layer), bitmaps):
        pass
    with pytest.raises(ValueError, match=r"only forwards of \[B, L\]"), record_routing(layer):
        layer(x[0])
        layer(x[1])
    with pytest.raises(ValueError, match="recorded already"), record_routing(layer), record_routing(layer):
        pass
    assert layer(x[:1]).shape == (1, 4, 16)
