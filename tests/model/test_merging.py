import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune

import moedist
from moedist.experts.shared import all_expert_layers
from moedist.model.folding import frozen_format
from moedist.quant import quantize
from moedist.quant.formats import MXFP4, NVFP4
from moedist.quant.formats.floats import encode_e4m3
from moedist.runtime.shards import held_by_rank, local_values
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same, error, same_bytes

pytestmark = pytest.mark.filterwarnings("ignore:only .* of the adapters' update")
SHARED = {"shared_intermediate_size": 64, "mlp_bias": True}


def make(recipe="bf16", dtype=None, sizes=(64, 32, 4, 2), device=BEST_DEVICE, **options):
    torch.manual_seed(0)
    layer = moedist.MoE(moedist.MoEConfig(*sizes, recipe=recipe, **options))
    for name, parameter in layer.named_parameters():
        nn.init.normal_(parameter, std=0.1 if "bias" in name else 0.05)
    return layer.to(device, dtype)


def whole(value):
    return (value.full_tensor() if isinstance(value, DTensor) else value).detach()


def matrices(model):
    """Each layer's two stacks, in float64 and in an `Mlp`'s order."""
    found = []
    for layer, state in all_expert_layers(model).items():
        if state.frozen:
            found += [getattr(layer, name).dequantize() for name in state.names[:2]]
        else:
            mlp = layer.mlp() if hasattr(layer, "mlp") else [getattr(layer, name) for name in state.names[:2]]
            found += [each.flatten(1, -2) for each in state.storage.view((*map(whole, mlp[:2]), None, None))[:2]]
    return [whole(each).double() for each in found]


def updates(model):
    terms = [term for layer, state in all_expert_layers(model).items() for term in state.adapters(layer)]
    return [whole(b).double() @ whole(a).double() * scale for a, b, scale in terms]


@torch.no_grad()
def adapted(model, size=0.3):
    """With adapters whose update is about `size` of the weights' norm, and the same however they are sharded."""
    moedist.add_adapters(model, 4, 8)
    generator = torch.Generator().manual_seed(1)
    terms = [term for layer, state in all_expert_layers(model).items() for term in state.adapters(layer)]
    for term, weight in zip(terms, matrices(model), strict=True):
        a, b = (torch.randn(each.shape, generator=generator) for each in term[:2])
        b *= size * weight.norm().item() / (b @ a * term.scale).norm()
        for parameter, values in zip(term[:2], (a, b), strict=True):
            local_values(parameter).copy_(values[held_by_rank(parameter)])
    return model


def measured(before, update, after):
    """The gain and the noise, by their definitions."""
    before, update, after = (torch.cat([each.flatten() for each in some]) for some in (before, update, after))
    gain = (after - before) @ update / update.square().sum()
    return pytest.approx((gain.item(), ((after - before - gain * update).norm() / update.norm()).item()), abs=2e-3)


def snapshot(model):
    return {name: whole(value).clone() for name, value in model.state_dict().items()}


def assert_same(got, want):
    assert list(got) == list(want) and all_same(got.values(), want.values())


def in_mxfp4(model):
    """Frozen, with the values that MXFP4 makes of its weights."""
    stacks = iter(matrices(model))
    for layer, state in all_expert_layers(moedist.freeze(model)).items():
        for name in state.names[:2]:
            q = quantize(next(stacks).float(), "mxfp4")
            outer = (q.scales.amax((1, 2)).float() - 127 - 8).exp2()
            scales = encode_e4m3((q.scales.float() - 127).exp2() / outer[:, None, None]).repeat_interleave(2, -1)
            getattr(layer, name).load_state_dict({"codes": q.codes, "scales": scales, "outer_scale": outer})
    return model


def in_halves(model):
    """Frozen, with another outer scale for the up rows than for the gate's."""
    for layer in all_expert_layers(moedist.freeze(model)):
        state = layer.gate_up_proj.state_dict()
        state["outer_scale"] = state["outer_scale"][:, None] * state["outer_scale"].new_tensor([1, 0.7])
        layer.gate_up_proj.load_state_dict(state)
    return model


FROZEN = {"nvfp4": moedist.freeze, "mxfp4": in_mxfp4, "halves": in_halves}
each_frozen = pytest.mark.parametrize("kind", FROZEN)


@pytest.mark.parametrize("activation", ["relu2", "swiglu"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_merged_layer_is_the_plain_layer_that_computes_what_the_adapted_one_did(activation, frozen):
    layer = make("nvfp4" if frozen else "bf16", activation=activation, **SHARED)
    layer = adapted(moedist.freeze(layer) if frozen else layer)
    x = torch.randn(9, 64, device=BEST_DEVICE)
    want, y = [w + u for w, u in zip(matrices(layer), updates(layer), strict=True)], layer(x)
    with warnings.catch_warnings(action="error"), torch.autocast(BEST_DEVICE.type, torch.bfloat16):
        report = moedist.merge_adapters(layer, dtype=torch.float32 if frozen else None)
    assert all(error(*pair) < 1e-6 for pair in zip(matrices(layer), want, strict=True))
    assert error(layer(x), y) < 1e-5
    assert list(report) == ["experts", "shared_experts"]
    assert (report.gain, report.noise, report.size) == pytest.approx((1, 0, 0.3), abs=1e-5)
    assert str(report).splitlines()[-1].split() == ["in", "all", "30.00%", "1.000", "0.000"]

    plain = make(activation=activation, **SHARED)
    plain.load_state_dict(layer.state_dict())
    assert layer.config == layer.experts.config == layer.shared_experts.state.config == plain.config
    assert same_bytes(plain(x), layer(x))
    layer.requires_grad_()(x).sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    moedist.add_adapters(moedist.freeze(layer), 2)


@each_frozen
@pytest.mark.parametrize("size", [0.01, 0.1, 0.3, 30])
def test_a_frozen_layer_is_rounded_no_worse_than_by_its_old_scales_or_by_fresh_ones(kind, size):
    layer = adapted(FROZEN[kind](make(**SHARED)), size)
    before, update, keys = matrices(layer), updates(layer), [key for key in layer.state_dict() if "lora" not in key]
    report = moedist.merge_adapters(layer)
    assert (report.gain, report.noise) == measured(before, update, matrices(layer))
    for old, change, new in zip(before, update, matrices(layer), strict=True):
        target = old + change
        options = {"format": "mxfp4"} if kind == "mxfp4" else {"format": "nvfp4", "outer": "group"}
        fresh = quantize(target.float(), **options).dequantize()
        assert error(new, target) <= min(error(old, target), error(fresh, target)) * (1 + 1e-6)
    assert list(layer.state_dict()) == keys
    assert frozen_format(layer.experts) == (MXFP4 if kind == "mxfp4" else NVFP4)


@each_frozen
def test_a_zero_update_leaves_every_byte(kind):
    layer = make(moedist.Recipe(four_over_six=True), **SHARED)
    layer.experts.down_proj.data[1] = 0
    layer.experts.gate_up_proj.data[2, :, :32] *= 1e-3 if kind == "mxfp4" else 1e-7
    before = snapshot(FROZEN[kind](layer))
    with warnings.catch_warnings(action="error"):
        report = moedist.merge_adapters(moedist.add_adapters(layer, 2))
    assert_same(snapshot(layer), before)
    assert (report.gain, report.noise) == (1, 0)


@pytest.mark.slow
def test_sizes_that_are_no_multiple_of_a_block(device):
    layer = adapted(moedist.freeze(make(sizes=(40, 24, 2, 1), device=device)))
    before, update = matrices(layer), updates(layer)
    report = moedist.merge_adapters(layer)
    assert (report.gain, report.noise) == measured(before, update, matrices(layer)) and report.gain > 0.95


def _on_the_grid():
    layer = make("nvfp4")
    for weight in layer.experts.parameters():
        weight.data = quantize(weight, "nvfp4", outer="group").dequantize()
    return layer


@pytest.mark.parametrize(
    ("build", "size", "way_out"),
    [
        (lambda: moedist.freeze(make()), 0.01, r"dtype=torch\.bfloat16.*merge_adapters=True"),
        (_on_the_grid, 0.01, r"set_recipe\(model, 'bf16'\)"),
        (lambda: make(dtype=torch.bfloat16), 1e-5, "float32"),
    ],
)
def test_a_lost_update_is_warned_of_before_any_change(build, size, way_out):
    layer = adapted(build(), size)
    before = snapshot(layer)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        moedist.merge_adapters(layer)
    assert_same(snapshot(layer), before)
    with pytest.warns(UserWarning, match=way_out) as caught:
        assert moedist.merge_adapters(layer).gain < 0.5
    assert caught[0].filename == __file__


def test_a_layer_in_a_quantized_recipe_is_measured_on_its_codes_and_keeps_the_update_in_its_masters():
    def codes(stacks):
        return [quantize(each.float(), "nvfp4", outer="group").dequantize().double() for each in stacks]

    layer = adapted(_on_the_grid(), 0.03)
    before, update = matrices(layer), updates(layer)
    report = moedist.merge_adapters(layer)
    assert (report.gain, report.noise) == measured(codes(before), update, codes(matrices(layer)))
    assert measured(before, update, matrices(layer)) == (1, 0) and layer.config.recipe.name == "nvfp4"


def test_a_dtype_is_for_all_frozen_layers_and_for_no_other():
    model = nn.Sequential(adapted(moedist.freeze(make("nvfp4"))), moedist.freeze(make()), adapted(make("fp8")))
    want = matrices(model[1])
    with torch.inference_mode():
        assert list(moedist.merge_adapters(model, dtype=torch.float16)) == ["0.experts", "2.experts"]
    kinds = [(each.experts.down_proj.dtype, each.config.recipe.name) for each in model]
    assert kinds == [(torch.float16, "bf16"), (torch.float16, "bf16"), (torch.float32, "fp8")]
    assert all_same([each.half() for each in matrices(model[1])], [each.half() for each in want])
    assert not any(parameter.is_inference() for parameter in model.parameters())


def _last(model, name, value):
    getattr(model[1].experts, name).data[-1, 0, 0] = value


def _tie(model):
    model[1].experts.down_proj = model[0].experts.down_proj


def _overflow(model):
    _last(model, "down_proj", 1e6)
    moedist.freeze(model)


@pytest.mark.parametrize(
    ("prepare", "dtype", "message"),
    [
        (moedist.disable_adapters, None, "inside disable_adapters"),
        (lambda model: moedist.accumulate(model, 1), None, "inside reuse_weights or accumulate"),
        (lambda model: moedist.accumulate(moedist.freeze(model), 2), None, "inside reuse_weights or accumulate"),
        (moedist.reuse_weights, None, "inside reuse_weights or accumulate"),
        (_tie, None, r"0\.experts is tied to 1\.experts"),
        (lambda model: _last(model, "down_proj_lora_A", torch.nan), None, r"adapters of 1\.experts hold NaN"),
        (lambda model: _last(model, "gate_up_proj_lora_B", torch.inf), None, r"adapters of 1\.experts hold NaN"),
        (lambda model: _last(model, "down_proj", torch.nan), None, r"weights of 1\.experts would hold NaN"),
        (_overflow, torch.float16, "fit their dtype"),
        (lambda model: prune.identity(model[1].experts, "down_proj"), None, "pruning"),
        (moedist.freeze, torch.float64, "dtype=torch.float64 is not supported"),
        (moedist.freeze, "bfloat16", "dtype='bfloat16' is not supported"),
        (lambda _: None, torch.bfloat16, "is for frozen experts"),
        (moedist.merge_adapters, None, "no adapters to merge"),
    ],
)
def test_a_merge_that_cannot_be_made_changes_nothing(prepare, dtype, message):
    model = adapted(nn.Sequential(make(), make()))
    block = prepare(model)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message), block if hasattr(block, "__enter__") else contextlib.nullcontext():
        moedist.merge_adapters(model, dtype=dtype)
    assert_same(snapshot(model), before)


def test_only_experts_with_values_can_be_merged():
    for model, message in [
        ([make()], "must be an nn.Module"),
        (nn.Linear(2, 2), "no experts"),
        (adapted(make()).to("meta"), "meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            moedist.merge_adapters(model)


def _one_rank_s_in_nvfp4(layer):
    state = in_mxfp4(layer).experts.down_proj.state_dict()
    state["outer_scale"][-1] *= 0.9
    layer.experts.down_proj.load_state_dict(state)
    return layer


def _merge_all(mesh):
    results = []
    cases = [(lambda layer: layer, None), (in_mxfp4, None), (_one_rank_s_in_nvfp4, None), (in_halves, torch.bfloat16)]
    for freeze, dtype in cases:
        layer = freeze(make("nvfp4", **SHARED))
        if mesh is not None:
            moedist.shard_experts(layer, mesh)
        report = moedist.merge_adapters(adapted(layer), dtype=dtype)
        y = layer(torch.randn(5, 64, generator=torch.Generator().manual_seed(2)).to(BEST_DEVICE))
        results.append((snapshot(layer), torch.tensor([report.gain, report.noise]), y.detach()))
    return results


def _on_a_mesh(mesh):
    layer = make()
    moedist.shard_experts(layer, mesh)
    adapted(layer)
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        moedist.merge_adapters(nn.parallel.DistributedDataParallel(adapted(make())))
    with pytest.raises(ValueError, match="FSDP"):
        moedist.merge_adapters(fully_shard(adapted(make()), mesh=mesh))
    if dist.get_rank():
        local_values(layer.experts.down_proj_lora_B)[0] = torch.nan
    with pytest.raises(ValueError, match="adapters of experts hold NaN"):
        moedist.merge_adapters(layer)
    return _merge_all(mesh)


@pytest.mark.slow
def test_sharded_layers_merge_as_whole_ones_do_and_all_ranks_report_alike():
    want = _merge_all(None)
    for results in on_ranks(2, _on_a_mesh):
        for got, (state, figures, y) in zip(results, want, strict=True):
            assert_same(got[0], state)
            assert error(got[1], figures) < 1e-6 and error(got[2], y) < 0.01  # bf16 on the wire
