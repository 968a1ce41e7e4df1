"""Muon and FlashOptim's AdamW with sharded experts: their steps, and their checkpoints at any number of ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import moedist
from moedist.runtime.shards import held_by_rank, like_parameter
from tests.flash import flashoptim, needs_flash
from tests.parallel.problems import grid, local, loss_of, make_model, whole
from tests.parallel.test_muon import LIMIT
from tests.parallel.test_wrappers import ddp, fsdp, fsdp_with_experts
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same, error, errors, same_bytes
from tests.test_examples import blocks_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KINDS = ["muon", pytest.param("flash", marks=needs_flash)]
MOMENTS = "exp_avg", "exp_avg_sq"


def begin(kind, wrap=lambda model: model, seed=0, experts=4):
    """A block whose shared experts are 48 wide, so that FSDP cuts some of FlashOptim's groups of 32 values."""
    model = make_model(seed, num_experts=experts, shared_intermediate_size=48)[:1]
    if kind == "flash":
        model.bfloat16().register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        model = wrap(model)
        return model, [flashoptim().FlashAdamW(model.parameters(), lr=1e-2)]
    model = wrap(model)
    dense = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    muon = moedist.Muon(model, dense, lr=1e-2, adjust_lr_fn="match_rms_adamw")
    return model, [muon, torch.optim.AdamW(muon.others, lr=1e-2)]


def step(model, optimizers, number, limit=0.01):
    """Take a step, and return the whole gradients that it used."""
    loss_of(model, number).backward()
    assert moedist.clip_grad_norm_(model.parameters(), limit) > limit
    grads = [whole(parameter.grad).clone() for parameter in model.parameters()]
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return grads


def everything(model, optimizers):
    """Each weight and each state as a whole tensor, with FlashOptim's moments decoded."""
    values = {}
    for name, parameter in getattr(model, "module", model).named_parameters():
        (state,) = (each.state[parameter] for each in optimizers if parameter in each.state)
        values[name] = whole(parameter.detach()).clone()
        for key, value in state.items():
            value = value if isinstance(value, torch.Tensor) else value.materialize()
            is_shard = isinstance(parameter, DTensor) and not isinstance(value, DTensor) and value.ndim
            values[f"{name} {key}"] = whole(like_parameter(value, parameter) if is_shard else value).clone().cpu()
    return {name: value.cpu() for name, value in values.items()}


def differing(got, want):
    assert got.keys() == want.keys()
    return [name for name in want if not same_bytes(got[name], want[name])]


def save(folder, model, optimizers):
    dcp.save({"run": moedist.TrainingState(model, optimizers)}, checkpoint_id=folder)


def loaded(folder, kind, *args):
    model, optimizers = begin(kind, *args, seed=1)
    dcp.load({"run": moedist.TrainingState(model, optimizers)}, checkpoint_id=folder)
    return model, optimizers


def on_four(world, kind, folder):
    mesh, runs = grid(), {}
    for name, wrap, each in [("ddp", ddp, mesh), ("fsdp", fsdp, world), ("both", fsdp_with_experts, mesh)]:
        wrap = partial(wrap, world=world, mesh=each)
        model, optimizers = begin(kind, wrap)
        grads = [step(model, optimizers, number) for number in range(2)]
        save(folder / name, model, optimizers)
        runs[name] = {"grads": grads, "saved": everything(model, optimizers)}
        resumed = loaded(folder / name, kind, wrap)
        if wrap.func is ddp:  # it forms its buckets anew after its first backward
            loss_of(resumed[0].eval(), 0).backward()
            resumed[0].train().zero_grad()
        for run in ((model, optimizers), resumed):
            step(*run, 2)
        runs[name]["differing"] = differing(everything(*resumed), everything(model, optimizers))

    model, optimizers = begin(kind, partial(ddp, world=world, mesh=mesh))
    with model.no_sync():
        loss_of(model, 0).backward()
    with pytest.raises(ValueError, match="is not reduced yet"):
        optimizers[0].step()
    return runs


def on_two(world, kind, folder):
    out = {}
    for name, wrap in [("ddp", fsdp), ("fsdp", ddp), ("both", fsdp)]:
        run = loaded(folder / name, kind, partial(wrap, world=world, mesh=world))
        out[name] = everything(*run)
    step(*run, 2)
    return out


def may_be_regrouped(name, values):
    """Whether this is one of FlashOptim's moments, and its rows are not whole groups of 32."""
    return name.endswith(MOMENTS) and (values.ndim == 1 or values.shape[-1] % 32)


def assert_one_process_takes_the_same_steps(kind, by_rank):
    for name, run in by_rank[0].items():
        assert all(differing(other[name]["saved"], run["saved"]) == [] for other in by_rank)
        model, optimizers = begin(kind)
        before = {key: value.detach().float().cpu().clone() for key, value in model.named_parameters()}
        for grads in run["grads"]:
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                parameter.grad = grad.to(BEST_DEVICE)
            for optimizer in optimizers:
                optimizer.step()
        got, want = run["saved"], everything(model, optimizers)
        if kind == "muon":
            assert all(error(got[key] - old, want[key] - old) < LIMIT for key, old in before.items())
        else:  # FSDP gives the dense parameters other groups
            assert [key for key in differing(got, want) if name == "ddp" or ".experts." in key] == []


def assert_two_ranks_and_one_load_it(kind, by_rank, folder):
    alone = {name: everything(*loaded(folder / name, kind)) for name in by_rank[0]}
    for found in (alone, *on_ranks(2, on_two, kind, folder)):
        for name, got in found.items():
            want = by_rank[0][name]["saved"]
            changed = differing(got, want)
            assert bool(changed) == (kind == "flash" and (name != "ddp" or found is not alone))
            assert all(may_be_regrouped(key, want[key]) and error(got[key], want[key]) < 0.02 for key in changed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_four_ranks_step_as_one_does_and_resume_bit_for_bit_and_other_counts_load_their_checkpoint(tmp_path, kind):
    by_rank = on_ranks(4, on_four, kind, tmp_path)
    assert [run["differing"] for runs in by_rank for run in runs.values()] == [[]] * 12
    assert_one_process_takes_the_same_steps(kind, by_rank)
    assert_two_ranks_and_one_load_it(kind, by_rank, tmp_path)


@needs_flash
def test_flash_adamw_follows_adamw_in_under_eight_bytes_and_its_checkpoint_copies_nothing():
    model, (optimizer,) = begin("flash")
    weight = model[0].moe.experts.gate_up_proj
    before = weight.detach().float()
    exact = nn.Parameter(before.clone())
    plain = torch.optim.AdamW([exact], lr=1e-5)  # such a step is too small for bf16 alone
    optimizer.param_groups[0]["lr"] = 1e-5
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        exact.grad = weight.grad.float()
        optimizer.step()
        plain.step()
    state = optimizer.state[weight]
    master = flashoptim().reconstruct_fp32_param(weight.detach(), state["error_bits"])
    assert error(master - before, exact - before) < 0.05

    def tensors():
        state = optimizer.state[weight]
        return [state["error_bits"], *(each for key in MOMENTS for each in (state[key].quantized, state[key].scales))]

    assert sum(each.nbytes for each in (weight, weight.grad, *tensors())) / weight.numel() == 7.125
    addresses, training = {each.data_ptr() for each in tensors()}, moedist.TrainingState(model, optimizer)
    stored = training.state_dict()
    own = stored["optimizers"]["0"]["state"]["0.moe.experts.gate_up_proj"]
    assert {value.data_ptr() for key, value in own.items() if key != "step"} == addresses
    training.load_state_dict(stored)
    assert {each.data_ptr() for each in tensors()} == addresses and list(optimizer.state) == [weight]


@needs_flash
@pytest.mark.filterwarnings("ignore:master_weight_bits=None")
@pytest.mark.parametrize("options", [{"master_weight_bits": 32}, {"master_weight_bits": None, "quantize": False}])
def test_flash_adamw_s_other_forms_resume_bit_for_bit_from_before_the_first_step_and_after(tmp_path, options):
    def start(seed):
        model, _ = begin("flash", seed=seed)
        return model, flashoptim().FlashAdamW(moedist.expert_parameters(model), **options)

    ends = []
    for pauses in (False, True):
        model, optimizer = start(0)
        for number in range(2):
            if pauses:
                save(tmp_path / str(number), model, optimizer)
                model, optimizer = start(1)
                dcp.load({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id=tmp_path / str(number))
            for parameter in model.parameters():
                parameter.grad = (parameter.detach() * 100).sin()
            optimizer.step()
        ends.append(list(moedist.expert_parameters(model)))
    assert all_same(*ends)


def by_columns_and_as_documented(world):
    """FSDP cuts every matrix, the experts' too, along its inputs."""
    changes = []
    for cut in (False, True):
        model = make_model(num_experts=4)[:1]
        if cut:
            fully_shard(model, mesh=world, shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
        muon = moedist.Muon(model, lr=1.0, weight_decay=0)
        torch.manual_seed(0)
        for parameter in model.parameters():
            local(parameter).zero_()
            grad = torch.randn(parameter.shape).to(BEST_DEVICE)[held_by_rank(parameter)].contiguous()
            parameter.grad = like_parameter(grad, parameter) if cut else grad
        muon.step()
        changes.append([whole(each.detach()) for group in muon.param_groups for each in group["params"]])
    assert all(each < LIMIT for each in errors(*changes))
    with pytest.raises(ValueError, match=r"down_proj has its last dimension of 32 cut in 2"):
        moedist.TrainingState(model, flashoptim().FlashAdamW(model.parameters(), master_weight_bits=None)).state_dict()

    for block in blocks_of("optimizers.md"):
        model = nn.Sequential(nn.Linear(64, 64), moedist.MoE(moedist.MoEConfig(64, 32, 2, 1))).to(BEST_DEVICE)
        exec(block, names := {"torch": torch, "moedist": moedist, "model": model, "mesh": world})
        step(model, names["state"].optimizers, 0, limit=1e-3)
        assert len(everything(model, names["state"].optimizers)) > 10
    dist.barrier()


@needs_flash
@pytest.mark.slow
def test_matrices_that_are_sharded_by_columns_and_the_documented_examples():
    on_ranks(2, by_columns_and_as_documented)


@needs_flash
def test_a_checkpoint_in_flashoptim_s_own_format_migrates(tmp_path):
    model, optimizers = begin("flash")
    step(model, optimizers, 0)
    dcp.save({"run": moedist.TrainingState(model, optimizers, flashoptim_format=True)}, checkpoint_id=tmp_path / "own")
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        loaded(tmp_path / "own", "flash")
    between = begin("flash", seed=2)
    dcp.load({"run": moedist.TrainingState(*between, flashoptim_format=True)}, checkpoint_id=tmp_path / "own")
    save(tmp_path / "ours", *between)
    assert differing(everything(*loaded(tmp_path / "ours", "flash")), everything(model, optimizers)) == []
