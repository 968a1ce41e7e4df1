"""Frozen experts that are sharded: what they hold, and how that is saved and loaded."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import moedist
from tests.model.test_freeze import EVERYTHING, trained
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, same_bytes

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


def run_of(layer):
    return {"run": moedist.TrainingState(layer, torch.optim.AdamW(p for p in layer.parameters() if p.requires_grad))}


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


def on_two(mesh, folder):
    for each in (mesh, init_device_mesh(mesh.device_type, (2, 1))):
        either_order(each)
    loads(mesh)
    refusals(mesh)
    dcp.save(run_of(frozen(0, mesh, halves=True)), checkpoint_id=folder)


def on_three(mesh, folder):
    dcp.load(run_of(layer := frozen(1, mesh, halves=True)), checkpoint_id=folder)
    assert_holds(layer, frozen(0, halves=True).state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_shards_are_made_in_either_order_and_load_on_any_number_of_ranks(tmp_path):
    on_ranks(2, on_two, tmp_path)
    on_ranks(3, on_three, tmp_path)
    on_three(None, tmp_path)
