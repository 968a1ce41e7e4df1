"""Ranks that are in different layers or passes, and ranks that use each other's pickles."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import moedist
from moedist import ExchangeConfig, MoEConfig
from tests.parallel.problems import SIZES, grid, whole
from tests.parallel.test_compile import BACKEND, BUDGETS
from tests.parallel.test_faults import exits
from tests.ranks import join, on_ranks
from tests.sides import BEST_DEVICE, GPU, all_same, needs_gpu

LAYERS = (
    r"different places, \[the {0} of sharded layer \d+ \(0\.experts\), the {0} of sharded layer \d+ \(1\.experts\)\]"
)
PASSES = r"different places, \[the forward of .*, the (backward|recomputation) of "
BATCHES = r"all in the (backward|recomputation) of sharded layer \d+ \(0\.experts\), but of different micro-batches"


def two_layers(mesh, **exchange):
    torch.manual_seed(0)
    config = MoEConfig(*SIZES, recipe="bf16", exchange=ExchangeConfig(**exchange))
    model = nn.ModuleList(moedist.MoE(config, BEST_DEVICE) for _ in range(2))
    if mesh is not None:
        moedist.shard_experts(model, mesh)
    return model, torch.randn(9, 64, device=BEST_DEVICE, requires_grad=True)


def go_astray(layers, x, backwards=True, batches=True):
    """Both ranks have the same tokens, so all sizes agree and no transfer would fail by itself."""
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=LAYERS.format("forward")):
        layers[rank](x)
    if not backwards:
        return
    with pytest.raises(ValueError, match=LAYERS.format("(backward|recomputation)")):
        [layer(x) for layer in layers][rank].sum().backward()
    if batches:
        with pytest.raises(ValueError, match=BATCHES):
            [layers[0](x) for _ in range(2)][rank].sum().backward()
    y = layers[0](x)
    with pytest.raises(ValueError, match=PASSES):
        y.sum().backward() if rank else layers[0](x)


def astray_in_eager_code(mesh):
    for exchange in ({},) if GPU else ({}, BUDGETS | {"chunks": 2}):  # a GPU's assertion would end the process
        model, x = two_layers(mesh, **exchange)
        want = torch.autograd.grad(model[0](x).sum(), x)
        go_astray(model, x, backwards=not GPU)
        for reentrant in () if exchange else (False, True):
            layers = [partial(checkpoint, layer, use_reentrant=reentrant) for layer in model]
            go_astray(layers, x)
        assert all_same(torch.autograd.grad(copy.deepcopy(model)[0](x).sum(), x), want)  # and they can go on

    model, x = two_layers(None)
    for layer in model:  # which so have the same name
        moedist.shard_experts(layer, mesh)
    with pytest.raises(ValueError, match="different places"):
        model[dist.get_rank()](x)
    if not GPU:
        sent = [moedist.comm.dispatch(x, model[0].gate(x), mesh.get_group()) for _ in range(2)]
        with pytest.raises(ValueError, match=r"backward of comm\.dispatch, but of different micro-batches"):
            [moedist.comm.combine(each.tokens, each) for each in sent][dist.get_rank()].sum().backward()


def test_ranks_in_different_layers_passes_or_micro_batches_raise_together():
    on_ranks(2, astray_in_eager_code)


def astray_in_a_graph(mesh):
    model, x = two_layers(mesh)
    layers = [torch.compile(layer, fullgraph=True, backend=BACKEND) for layer in model]
    layers[0](x).sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        go_astray(layers, x, backwards=not GPU)
        go_astray(layers if dist.get_rank() else model, x, backwards=not GPU)
        # A recomputation in compiled code goes with an eager peer's.
        checkpoint((layers if dist.get_rank() else model)[1], x, use_reentrant=False).sum().backward()


@pytest.mark.slow
def test_one_graph_serves_all_layers_and_still_tells_them_apart():
    on_ranks(2, astray_in_a_graph)


def astray_in_a_backward(rank, count, folder):
    model, x = two_layers(join(rank, count, folder))
    [model[0](x) for _ in range(2)][rank].sum().backward()
    torch.cuda.synchronize()


@needs_gpu
def test_on_a_gpu_different_backwards_end_every_rank_with_a_message(tmp_path):
    codes, logs = exits(2, astray_in_a_backward, tmp_path)
    assert all(code not in (0, None) for code in codes), logs
    assert all("backwards of different layers or micro-batches" in log for log in logs), logs


def pickles_of(value):
    """What each rank has saved, as files."""
    torch.save(value, file := io.BytesIO())
    dist.all_gather_object(saved := [None] * dist.get_world_size(), file.getvalue())
    return [io.BytesIO(each) for each in saved]


def with_whole_objects(mesh):
    (model, x), rank = two_layers(mesh), dist.get_rank()
    load, optimizer = partial(torch.load, weights_only=False), torch.optim.AdamW(model.parameters())
    model[0](x).sum().backward()
    optimizer.step()
    want, files = model[0](x), pickles_of(model)
    assert all_same([load(files[rank])[0](x)], [want])
    with pytest.raises(ValueError, match=f"holds only rank {1 - rank}'s experts"):
        load(files[1 - rank])

    # As a script does that saves from its first rank, and loads on all.
    other = load(pickles_of({"model": model.state_dict(), "optimizer": optimizer.state_dict()})[1 - rank])
    for target, assign in ((model, False), (two_layers(None)[0], False), (two_layers(None)[0], True)):
        with pytest.raises(ValueError, match=r"0\.experts\.gate_up_proj is another rank's shard"):
            target.load_state_dict(other["model"], assign=assign)
    before = whole(model[0].experts.down_proj).clone()
    with pytest.raises(ValueError, match="the optimizer's exp_avg is another rank's shard"):
        optimizer.load_state_dict(other["optimizer"])
        optimizer.step()
    assert all_same([whole(model[0].experts.down_proj)], [before])

    for layer in model:  # as moedist 0.1.0 pickled them
        layer.experts._moedist.identity = None
    with pytest.raises(ValueError, match="holds another rank's experts"):
        load(pickles_of(model)[1 - rank])[0](x)

    model, x = two_layers(grid())  # another replica's state has this rank's experts
    model.load_state_dict(load(pickles_of(model.state_dict())[1 - rank]), assign=True)
    assert model[0].experts.down_proj.device_mesh.get_coordinate()[0] == rank
    return pickles_of(model.state_dict())[0].getvalue()


def test_another_rank_s_module_state_dict_or_optimizer_state_is_refused_when_it_is_used():
    saved, _ = on_ranks(2, with_whole_objects)
    with pytest.raises(ValueError, match="is another rank's shard"):
        two_layers(None)[0].load_state_dict(torch.load(io.BytesIO(saved), weights_only=False), assign=True)
