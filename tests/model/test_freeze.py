import copy
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import prune

import moedist
from moedist.config import ACTIVATIONS
from moedist.experts import frozen as frozen_experts
from moedist.quant import quantize
from moedist.w4a16.weight import FrozenWeight
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, error, needs_gpu, same_bytes
from tests.w4a16.test_linear import same_state

EVERYTHING = {"mlp_bias": True, "shared_intermediate_size": 32, "shared_expert_gate": True}
LIMITS = {
    torch.bfloat16: 0.008,
    torch.float16: 0.001,
    torch.float32: 1e-5,
}  # z, h, each expert's output and y are rounded


def trained(device=BEST_DEVICE, sizes=(64, 32, 6, 2), **options):
    layer = moedist.MoE(moedist.MoEConfig(*sizes, **options), device, torch.bfloat16)
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    return layer


def frozen_and_reference(device=BEST_DEVICE, **options):
    """The reference is an unquantized float32 layer on the CPU, with the frozen layer's values."""
    layer = trained(device, **options)
    reference = copy.deepcopy(layer).to("cpu", torch.float32)
    moedist.set_recipe(reference, "bf16")
    for name, weight in moedist.freeze(layer).named_modules():
        if isinstance(weight, FrozenWeight) and name.startswith("experts"):
            reference.get_parameter(name).data.copy_(weight.dequantize())
        elif isinstance(weight, FrozenWeight):
            parts = ["gate_proj", "up_proj"] if "gate_up" in name else [name.split(".")[1]]
            for part, values in zip(parts, weight.dequantize()[0].chunk(len(parts)), strict=True):
                getattr(reference.shared_experts, part).weight.data.copy_(values)
    return layer, reference


def tokens(count, device=BEST_DEVICE, dtype=torch.bfloat16, width=64):
    return torch.randn(count, width).to(device, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("count", [1, 9])
def test_every_activation_with_biases_and_shared_experts(count, activation, device):
    layer, reference = frozen_and_reference(device, activation=activation, **EVERYTHING)
    x = tokens(count, device)
    with torch.no_grad():
        assert error(layer(x), reference(x.cpu().float())) < LIMITS[x.dtype]


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("count", [0, 24, 25])
def test_any_batch_dtype_and_mask_on_either_side_of_the_switch(count, dtype, device, monkeypatch):
    monkeypatch.setattr(frozen_experts, "MAX_DECODED_LOAD", 8)
    layer, reference = frozen_and_reference(device, **EVERYTHING)
    x, mask = tokens(count, device, dtype), torch.arange(count, device=device) % 3 > 0
    x[~mask] = torch.nan
    with torch.no_grad():
        y = layer(x, mask)
        assert y.dtype == dtype and error(y, reference(x.cpu().float(), mask.cpu())) < LIMITS[dtype]
    assert not y[~mask].any()


@pytest.mark.parametrize("count", [3, 1025])
@pytest.mark.parametrize("sizes", [(2880, 40, 3, 2), (20, 12, 9, 1)])
def test_sizes_that_need_padding(sizes, count):
    layer, reference = frozen_and_reference(sizes=sizes, recipe="bf16")
    x = tokens(count, width=sizes[0])
    with torch.no_grad():
        assert error(layer(x), reference(x.cpu().float())) < LIMITS[x.dtype]


def test_a_caller_s_own_routing_under_autocast(device):
    layer, reference = frozen_and_reference(device)
    x, index, weights = tokens(3, "cpu").float(), torch.tensor([[5, 0, 5], [-1, 6, 2], [9, 9, 9]]), torch.rand(3, 3)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer.experts(x.to(device), index.to(device), weights.to(device))
    assert y.dtype == torch.float32 and error(y, reference.experts(x, index, weights)) < LIMITS[torch.bfloat16]


@pytest.mark.parametrize(("recipe", "block_rows"), [("nvfp4", 1), ("nvfp4_nvidia", 16), ("mxfp4", 1), ("bf16", 1)])
def test_the_state_dict_holds_each_recipe_s_blocks_in_the_plain_layout(recipe, block_rows, monkeypatch):
    monkeypatch.setattr("moedist.w4a16.weight.VALUES_AT_ONCE", 4 * 64 * 64)
    layer = trained(recipe=recipe)
    want = {"gate.weight": layer.gate.weight}
    for name, weight in layer.experts.named_parameters("experts"):
        q = quantize(weight, "nvfp4", outer="group", block_rows=block_rows)
        want |= {f"{name}.{field}": getattr(q, field) for field in ("codes", "scales", "outer_scale")}
    state = moedist.freeze(layer).state_dict()
    assert list(state) == list(want) and all(same_bytes(state[name], want[name]) for name in want)


def test_four_over_six_s_codes_are_the_ones_that_are_frozen():
    layer = trained(recipe=moedist.Recipe(name="nvfp4_w4a8", four_over_six=True))
    want = quantize(layer.experts.down_proj, "nvfp4", outer="group", four_over_six=True)
    stored = moedist.freeze(layer).experts.down_proj.state_dict()
    assert all(same_bytes(stored[part], getattr(want, part)) for part in ("codes", "scales", "outer_scale"))


@pytest.mark.parametrize(
    ("own", "given", "options"),
    [
        ("bf16", moedist.Recipe(name="nvfp4_w4a8", four_over_six=True), {"four_over_six": True}),
        ("mxfp4", "nvfp4_nvidia", {"block_rows": 16}),
        ("nvfp4_nvidia", "nvfp4", {}),
        ("nvfp4_nvidia", "fp8", {"block_rows": 16}),
    ],
)
def test_a_given_nvfp4_recipe_chooses_the_codes(own, given, options):
    layer = trained(recipe=own)
    want = quantize(layer.experts.down_proj, "nvfp4", outer="group", **options)
    stored = moedist.freeze(layer, given).experts.down_proj.state_dict()
    assert all(same_bytes(stored[part], getattr(want, part)) for part in stored)


def test_an_mxfp4_recipe_keeps_the_values_that_it_trains_with_and_adapters_stay():
    layer = moedist.add_adapters(trained(**EVERYTHING), 2)
    adapters = {name: each for name, each in layer.named_parameters() if "lora_" in name}
    masters = layer.experts.gate_up_proj, layer.shared_experts.down_proj.weight[None]
    moedist.freeze(layer, "mxfp4_w4a8")
    for weight, master in zip((layer.experts.gate_up_proj, layer.shared_experts.down_proj), masters, strict=True):
        assert same_bytes(weight.dequantize(), quantize(master, "mxfp4").dequantize())
    assert len(adapters) == 8 and all(layer.get_parameter(name) is each for name, each in adapters.items())


def test_a_recipe_that_does_not_fit_freezes_nothing():
    model = nn.Sequential(trained(), trained(), trained(sizes=(64, 40, 6, 2), recipe="bf16"))
    model[1].experts.down_proj.data[2, 3] *= 2.0**-30
    before = copy.deepcopy(model)
    for part, recipe, message in (
        (model, "nvfp5", "recipe='nvfp5'"),
        (model, "nvfp4_w4a8", "intermediate_size=40"),
        (model[0], moedist.Recipe(name="mxfp4", requantize=True), "frozen weights are NVFP4"),
        (model[:2], "mxfp4", r"1\.experts\.down_proj cannot be frozen exactly"),
    ):
        with pytest.raises(ValueError, match=message):
            moedist.freeze(part, recipe)
    assert same_state(model, before) and model[0].config == before[0].config


def test_the_masters_and_their_gradients_go_and_under_three_tenths_remain():
    layer = trained(sizes=(256, 256, 8, 2), shared_intermediate_size=128)
    layer(tokens(3, width=256)).sum().backward()
    masters = [weakref.ref(parameter) for name, parameter in layer.named_parameters() if "experts" in name]
    before = sum(parameter.nbytes for parameter in layer.parameters())
    moedist.freeze(moedist.freeze(layer))
    assert len(masters) == 5 and not any(master() is not None for master in masters)
    assert sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers())) < 0.3 * before


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_it_loads_without_masters_ever_being_made(tmp_path):
    layer, x = moedist.freeze(trained(**EVERYTHING)), tokens(4)
    assigned = moedist.freeze(trained("meta", **EVERYTHING))
    assigned.load_state_dict(load(save(layer.state_dict())), assign=True)
    resumed = moedist.freeze(trained("meta", **EVERYTHING)).to_empty(device=BEST_DEVICE)
    dcp.save(get_model_state_dict(layer), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(resumed), checkpoint_id=tmp_path)
    set_model_state_dict(resumed, state)
    for other in (assigned.to(BEST_DEVICE), resumed, copy.deepcopy(layer)):
        assert same_state(other, layer) and same_bytes(other(x), layer(x))


@pytest.mark.slow
def test_the_input_and_the_gate_get_their_gradients_and_the_experts_refuse(device):
    layer, reference = frozen_and_reference(device, **EVERYTHING)
    x, dy = tokens(7, device).requires_grad_(), tokens(7, device)
    wide = x.detach().cpu().float().requires_grad_()
    layer(x).backward(dy)
    reference(wide).backward(dy.cpu().float())
    assert error(x.grad, wide.grad) < 0.015 and error(layer.gate.weight.grad, reference.gate.weight.grad) < 0.015
    assert not any(parameter.requires_grad for parameter in moedist.expert_parameters(layer))
    for ask in (layer.requires_grad_, lambda: layer.experts.down_proj.grad):
        with pytest.raises(RuntimeError, match="frozen in 4 bits and has no gradient"):
            ask()


def test_what_is_frozen_in_inference_mode_works_outside_it():
    layer, other, x = trained(**EVERYTHING), moedist.freeze(trained(**EVERYTHING)), tokens(3)
    with torch.inference_mode():
        moedist.freeze(layer)(x)
    layer.load_state_dict(other.state_dict())
    assert same_bytes(layer(x), other(x))


@pytest.mark.parametrize(("module", "name"), [("experts", "down_proj"), ("shared_experts.up_proj", "weight")])
def test_reparametrized_weights_are_refused(module, name):
    layer = trained(**EVERYTHING)
    prune.identity(layer.get_submodule(module), name)
    with pytest.raises(ValueError, match="merge that into the weights first"):
        moedist.freeze(layer)


def test_an_error_freezes_nothing():
    model = nn.Sequential(trained(), trained(**EVERYTHING))
    with moedist.reuse_weights(model[1]), pytest.raises(ValueError, match=r"1\.experts is inside reuse_weights"):
        moedist.freeze(model)
    model[1].shared_experts.up_proj.weight.data[3, 3] = torch.nan
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"1\.shared_experts\.up_proj\.weight holds NaN"):
        moedist.freeze(model)
    assert same_state(model, before)
    for other, message in ((nn.Linear(2, 2), "no experts to freeze"), ([model], "model is a list")):
        with pytest.raises(ValueError, match=message):
            moedist.freeze(other)


def test_the_rest_of_a_partly_frozen_model_trains():
    model = nn.Sequential(trained(), moedist.freeze(trained()))
    with moedist.reuse_weights(model):
        model(tokens(5)).sum().backward()
    assert model[0].experts.down_proj.grad.any()


def shard_and_freeze(mesh):
    with torch.no_grad():
        (gathered := fully_shard(trained(), mesh=mesh))(tokens(2))
    for call, message in (
        (lambda: moedist.freeze(gathered), "is sharded by FSDP"),
        (lambda: moedist.freeze(nn.parallel.DistributedDataParallel(trained())), "wrapped in DistributedDataParallel"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    torch.manual_seed(mesh.get_rank())
    return nn.parallel.DistributedDataParallel(moedist.freeze(trained()), broadcast_buffers=False).module.state_dict()


def test_wrapped_models_are_refused_and_ddp_copies_frozen_weights_whole():
    first, second = on_ranks(2, shard_and_freeze)
    assert all(same_bytes(first[name], second[name]) for name in first)


def test_compiled_whole():
    layer = moedist.freeze(trained(**EVERYTHING))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert all(same_bytes(compiled(x), layer(x)) for x in map(tokens, (1, 5, 9)))


@needs_gpu
@pytest.mark.parametrize("count", [1, 64, 1025])
@torch.no_grad()
def test_no_sync_and_a_graph_follows_a_new_routing(count):
    layer, x = moedist.freeze(trained(**EVERYTHING)), tokens(count)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a sync would fail here
        y = layer(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert same_bytes(y, layer(x))
