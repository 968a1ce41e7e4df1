import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moedist import MoE, MoEConfig, reuse_weights
from moedist.experts.accumulation.samples import Sample, unchanged
from moedist.experts.backends.decoded import Decoded
from tests.reference import FP8, data, make_layer, results
from tests.sides import BEST_DEVICE, all_same, needs_gpu, same_bytes


def counting(method):
    return mock.patch.object(Decoded, method, autospec=True, side_effect=getattr(Decoded, method))


@pytest.mark.parametrize("recipe", ["bf16", FP8])
def test_results_are_the_same_bits(recipe):
    layer, batches = make_layer(recipe, BEST_DEVICE), [data(dtype=torch.bfloat16) for _ in range(3)]
    want = [results(layer, *batch) for batch in batches]
    with reuse_weights(layer):
        with torch.inference_mode():
            assert same_bytes(layer(batches[0][0]), want[0][0])
        assert all(all_same(results(layer, *batch), wanted) for batch, wanted in zip(batches, want, strict=True))


def test_weights_are_prepared_once_and_freed_at_the_end(plain_calls):
    layer, batch = make_layer(FP8, BEST_DEVICE), data()
    with counting("quantize_weight") as encode, counting("dgrad_weight") as transpose, reuse_weights(layer):
        results(layer, *batch)
        with reuse_weights(layer):
            results(layer, *batch)
        results(layer, *batch)
        cache = weakref.ref(layer.experts._moedist.weight_cache)
        assert copy.deepcopy(layer).experts._moedist.weight_cache is None
    gc.collect()
    assert (encode.call_count, transpose.call_count, cache()) == (2, 2, None)


def fused_step(layer):
    layer(data()[0]).sum().backward()
    torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda layer: layer.load_state_dict(make_layer(FP8).state_dict()),
        lambda layer: layer.experts.down_proj.detach()[:, 1, 1].add_(1),
        lambda layer: setattr(layer.experts.down_proj, "data", torch.randn_like(layer.experts.down_proj)),
        lambda layer: layer.bfloat16(),
    ],
)
def test_a_change_inside_the_block_is_used_at_once(change):
    layer, batch = make_layer(FP8, BEST_DEVICE), data()
    with reuse_weights(layer):
        before = results(layer, *batch)
        change(layer)
        after = results(layer, *batch)
    assert not same_bytes(before[0], after[0])
    assert all_same(after, results(layer, *batch))


def test_an_update_through_data_is_an_error_at_the_next_use():
    layer, (x, _) = make_layer(FP8), data("cpu")  # on a GPU it is a device-side assertion, which ends the process
    with pytest.raises(RuntimeError, match=r"through \.data"), reuse_weights(layer):
        layer(x)
        layer.experts.gate_up_proj.data[3] *= 1.01
        layer(x)
        pytest.fail("a stale weight was used")


@pytest.mark.parametrize("name", ["experts.down_proj", "shared_experts.up_proj.weight"])
def test_the_sample_sees_a_write_to_half_of_a_matrix(name):
    layer = MoE(MoEConfig(256, 128, 16, 4, recipe=FP8, shared_intermediate_size=128))
    with pytest.raises(RuntimeError, match=r"through \.data"), reuse_weights(layer):
        layer(torch.ones(256))
        layer.get_parameter(name).data[..., 1::2] *= -1
        layer(torch.ones(256))
    assert layer.experts._moedist.weight_cache is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_activation_checkpointing(reentrant):
    layer, (x, dy) = make_layer(FP8, BEST_DEVICE), data()
    want = results(layer, x, dy)
    with reuse_weights(layer):
        checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).backward(dy)
    assert all_same([x.grad, *(p.grad for p in layer.parameters())], want[1:])


@needs_gpu
def test_operands_that_one_stream_makes_are_ready_when_another_reads_them():
    layer, (x, _) = make_layer(FP8, "cuda", torch.bfloat16), data(dtype=torch.bfloat16)
    maker, reader = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.no_grad():
        for _ in range(3):  # later rounds find no kernel left to compile, and other operands in the freed memory
            layer.experts.down_proj.normal_(std=0.1)
            want = layer(x)
            torch.cuda.synchronize()
            with reuse_weights(layer):
                with torch.cuda.stream(maker):
                    torch.cuda._sleep(400_000_000)
                    first = layer(x)
                with torch.cuda.stream(reader):
                    second = layer(x)
            torch.cuda.synchronize()
            assert all_same([first, second], [want, want])


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="no experts"), reuse_weights(torch.nn.Linear(1, 1)):
        pass


def test_a_change_of_any_sampled_value_of_either_matrix_is_seen(device):
    interleaved = torch.randn(3, 90, 70).to(device, torch.bfloat16).unflatten(1, (-1, 2)).transpose(1, 2)
    samples = Sample.of(interleaved), Sample.of(torch.randn(3, 50, 130, device=device).mT)
    assert unchanged(*samples)
    for sample in samples:
        for place in ((0, 0, 0, 0), (1, 0, 5, 7), (-1, -1, -1, -1)):
            sample.now[place] ^= 1
            assert not unchanged(*samples)
            sample.now[place] ^= 1
