"""Frozen experts that are sharded: what they hold, and how that is saved and loaded."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import moedist
from moedist.w4a16.weight import FIELDS
from tests.model.test_freeze import EVERYTHING, trained
from tests.parallel.problems import whole as gathered
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, error, same_bytes

OUTER = "experts.gate_up_proj.outer_scale"
FULL = StateDictOptions(full_state_dict=True)


def seeded(seed, device=BEST_DEVICE):
    torch.manual_seed(seed)
    return moedist.add_adapters(trained(device, **EVERYTHING), 2)


def frozen(seed, mesh=None, halves=False, device=BEST_DEVICE):
    layer = moedist.freeze(seeded(seed, device))
    if halves:
        state = layer.state_dict()
        layer.load_state_dict(state | {OUTER: torch.stack([state[OUTER], 3 * state[OUTER]], 1)})
    if mesh is not None:
        moedist.shard_experts(layer, mesh)
    return layer


def assert_holds(layer, want):
    got = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in layer.state_dict().items()}
    assert got.keys() == want.keys() and all(same_bytes(got[name], want[name]) for name in want)


def run_of(layer, **options):
    return {"run": moedist.TrainingState(layer, torch.optim.AdamW(layer.parameters()), **options)}


def either_order(mesh):
    whole, first = frozen(0), frozen(0, mesh)
    moedist.shard_experts(second := seeded(0), mesh)
    count = 6 // mesh.shape[-1]
    own = slice(count * mesh.get_coordinate()[-1], count * (mesh.get_coordinate()[-1] + 1))
    for layer in (first, moedist.freeze(second), copy.deepcopy(first).to(torch.bfloat16).float()):
        weight, parameters = layer.experts.down_proj, list(moedist.expert_parameters(layer))
        assert len(parameters) == 10 and all(isinstance(each, DTensor) for each in parameters)
        assert weight.shape == (6, 64, 32) and weight.stored.shape == (count, 64, 32)
        assert same_bytes(weight.stored.tiles, whole.experts.down_proj.tiles[own])
        assert same_bytes(weight.dequantize().full_tensor(), whole.experts.down_proj.dequantize())
    assert_holds(second, whole.state_dict())
    nn.parallel.DistributedDataParallel(first)
    assert_holds(first, whole.state_dict())


def loads(mesh):
    for halves in (False, True):
        want = frozen(0, halves=halves).state_dict()
        for given in (want, frozen(0, mesh, halves).state_dict()):
            (layer := frozen(1, mesh, not halves)).load_state_dict(given)
            assert_holds(layer, want)
            (layer := frozen(1, mesh, device="meta")).load_state_dict(given, assign=True)
            assert_holds(layer, want)
        layer = frozen(1, mesh, device="meta").to_empty(device=BEST_DEVICE)
        set_model_state_dict(layer, get_model_state_dict(frozen(0, mesh, halves), options=FULL), options=FULL)
        assert_holds(layer, want)
    with pytest.raises(RuntimeError, match="is sharded and the model is not"):
        frozen(1).load_state_dict(layer.state_dict())


def refusals(mesh):
    with pytest.raises(ValueError, match=r"outer_bits\.shape"):
        frozen(0, mesh, halves=mesh.get_rank() == 1)
    moedist.shard_experts(layer := seeded(0), mesh)
    if mesh.get_rank() == 1:
        layer.experts.down_proj.detach().to_local()[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="down_proj holds NaN"):
        moedist.freeze(layer)


def adapted(seed):
    model = nn.Sequential(frozen(seed, halves=True), frozen(seed + 1))
    moedist.set_recipe(model[0], "nvfp4_w4a8")
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.05)
    return model


def step(model, rank):
    """With more pairs than the W4A16 GEMM takes, so that a recipe counts."""
    x = torch.randn(520, 64, generator=torch.Generator().manual_seed(rank))
    y = model(x.to(BEST_DEVICE, torch.bfloat16))
    y.float().square().mean().backward()
    return y.detach()


def wrapped(model, mesh, way, policy):
    """`way` is "ddp", "fsdp", or what FSDP ignores: the "shards" of all experts' parameters, or frozen "weights"."""
    if way == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    ignored = {each for each in model.parameters() if not each.is_floating_point()} if way != "fsdp" else set()
    if way == "shards":
        moedist.shard_experts(model, mesh)
        ignored = {*moedist.expert_parameters(model), *(p for p in model.parameters() if not p.is_floating_point())}
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=ignored)
    return model


def wrappers(mesh):
    plain, mixed = MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ways = [("ddp", plain), ("weights", mixed), ("shards", plain)]
    ways += [("fsdp", plain), ("fsdp", mixed)] if torch.__version__ >= "2.14" else []  # 2.11 cannot shard integers
    reference = adapted(0)
    want = [step(reference, rank) for rank in range(2)][mesh.get_rank()]
    for way, policy in ways:
        outer = wrapped(model := adapted(0), mesh, way, policy)
        assert error(step(outer, mesh.get_rank()), want) < 0.004, way
        for own, other in zip(model.parameters(), reference.parameters(), strict=True):
            assert own.requires_grad == other.requires_grad
            assert not own.requires_grad or error(gathered(own.grad), other.grad / 2) < 0.004, way  # bf16's step
        resumed = adapted(7)
        run_of(wrapped(resumed, mesh, way, policy))["run"].load_state_dict(run_of(outer)["run"].state_dict())
        assert_holds(resumed, reference.state_dict())
        if way == "fsdp":
            with pytest.raises(RuntimeError, match="load it before fully_shard"):
                model[0].experts.gate_up_proj.load_state_dict(model[1].experts.gate_up_proj.state_dict())
            with pytest.raises(ValueError, match="put it in ignored_params"):
                fully_shard(moedist.W4A16Linear(64, 64, device=BEST_DEVICE), mesh=mesh).state_dict()


def on_two(mesh, folder):
    for each in (mesh, init_device_mesh(mesh.device_type, (2, 1))):
        either_order(each)
    loads(mesh)
    refusals(mesh)
    wrappers(mesh)
    dcp.save(run_of(frozen(0, mesh, halves=True)), checkpoint_id=folder)


def on_three(mesh, folder):
    dcp.load(run_of(layer := frozen(1, mesh, halves=True)), checkpoint_id=folder)
    assert_holds(layer, frozen(0, halves=True).state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_shards_are_made_in_either_order_train_under_wrappers_and_load_on_any_number_of_ranks(tmp_path):
    on_ranks(2, on_two, tmp_path)
    on_ranks(3, on_three, tmp_path)
    on_three(None, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_gives_the_form_of_its_outer_scales_to_a_model_on_the_meta_device(tmp_path):
    dcp.save(want := frozen(0, halves=True).state_dict(), checkpoint_id=tmp_path)
    layer = frozen(1, device="meta").to_empty(device=BEST_DEVICE)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(state := layer.state_dict(), checkpoint_id=tmp_path)
    stored = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    state |= {key: torch.empty(stored[key].size) for key in state if key.endswith(".outer_scale")}
    dcp.load(state, checkpoint_id=tmp_path)
    layer.load_state_dict(state)
    assert_holds(layer, want)


@pytest.mark.parametrize("frozen_weights", [False, True])
def test_a_run_s_state_reaches_frozen_weights_inside_wrappers_or_leaves_them_out(frozen_weights):
    saved, layer = frozen(0), frozen(1)
    own = {name: value for name, value in layer.state_dict().items() if name.rpartition(".")[2] in FIELDS}
    runs = [run_of(nn.Sequential(torch.compile(each)), frozen_weights=frozen_weights)["run"] for each in (saved, layer)]
    runs[1].load_state_dict(state := runs[0].state_dict())
    assert (f"0.{OUTER}" in state["model"]) == frozen_weights
    assert_holds(layer, saved.state_dict() | ({} if frozen_weights else own))
    del state["model"]["0.gate.weight"]
    with pytest.raises(ValueError, match=r"the checkpoint has no .*gate\.weight"):
        runs[1].load_state_dict(state)
