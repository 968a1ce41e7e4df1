"""`moedist.Muon` in one process, against torch's on each matrix by itself."""

import copy
import pickle

import pytest
import torch
from torch import nn

import moedist
from moedist.parallel import muon
from tests.parallel.problems import make_model
from tests.sides import BEST_DEVICE, all_same, error

# Two bf16 iterations that round independently, as batched and single GEMMs may, end up to 0.025 apart.
LIMIT = 0.05


def worst_against_torch(model, matrices, dense=(), **options):
    """The worst error of a matrix's change over three steps. `matrices` cuts each parameter into [out, in] ones."""
    ours = moedist.Muon(model, dense, lr=0.1, **options)
    assert {each for group in ours.param_groups for each in group["params"]} == set(matrices)

    def cut(read):
        return [matrix for parameter, parts in matrices.items() for matrix in parts(read(parameter))]

    before = [matrix.clone(memory_format=torch.contiguous_format) for matrix in cut(torch.detach)]
    plain = [nn.Parameter(matrix.clone()) for matrix in before]
    theirs = torch.optim.Muon(plain, lr=0.1, **options)
    for _ in range(3):
        for parameter in matrices:  # of another size for each expert, since each is normalized by itself
            sizes = (
                torch.logspace(-3, 0, len(parameter), device=BEST_DEVICE)[:, None, None] if parameter.ndim == 3 else 1
            )
            parameter.grad = torch.randn_like(parameter) * sizes
        for matrix, grad in zip(plain, cut(lambda parameter: parameter.grad), strict=True):
            matrix.grad = grad.clone(memory_format=torch.contiguous_format)
        ours.step()
        theirs.step()
    changes = [error(got - old, want - old) for got, want, old in zip(cut(torch.detach), plain, before, strict=True)]
    return torch.tensor(changes).max().item()


def halves(stack):
    return [half for matrix in stack for half in matrix.chunk(2)]


@pytest.mark.parametrize(
    "options",
    [{"nesterov": False, "momentum": 0.5, "ns_steps": 3, "weight_decay": 1.0}, {"adjust_lr_fn": "match_rms_adamw"}, {}],
)
@pytest.mark.parametrize("activation", ["relu2", "swiglu"])
def test_each_matrix_moves_as_under_torch_s_muon(monkeypatch, activation, options):
    monkeypatch.setattr(muon, "BATCH_VALUES", 3 * 64 * 64)  # so that the last batch is a short one
    block = make_model(activation=activation, num_experts=8)[0]
    up, down, *_ = block.moe.experts.parameters()
    matrices = {up: halves if activation == "swiglu" else list, down: list}
    single = [block.linear.weight, *(each for each in block.moe.shared_experts.parameters() if each.ndim == 2)]
    matrices |= dict.fromkeys(single, lambda matrix: [matrix])
    assert worst_against_torch(block, matrices, [block.linear.weight], **options) < LIMIT


def test_gate_and_up_as_one_matrix_would_move_otherwise():
    experts = make_model(num_experts=4)[0].moe.experts
    assert worst_against_torch(experts, {experts.gate_up_proj: list, experts.down_proj: list}) > 4 * LIMIT


@pytest.mark.parametrize("unfused", [False, True])
def test_transposed_and_interleaved_experts_are_cut_into_the_same_matrices(unfused):
    from tests.hf.models import experts_of, tiny

    model = tiny("gpt_oss", num_hidden_layers=1)
    (experts,) = experts_of(model).values()
    if unfused:
        experts.alpha = 1.0
    moedist.hf.convert(model, "bf16")
    assert (muon.state_of(experts).unfused is not None) == unfused
    matrices = {
        experts.gate_up_proj: lambda stack: [matrix[:, first::2].T for matrix in stack for first in (0, 1)],
        experts.down_proj: lambda stack: list(stack.mT),
    }
    assert worst_against_torch(model, matrices) < LIMIT


def test_routers_biases_and_dense_layers_are_left_to_another_optimizer():
    model = make_model()
    moedist.freeze(model[1].moe)
    others = set(moedist.Muon(model).others)
    assert [name for name, parameter in model.named_parameters() if parameter not in others] == [
        *(f"0.moe.experts.{name}_proj" for name in ("gate_up", "down")),
        *(f"0.moe.shared_experts.{name}_proj.weight" for name in ("gate", "up", "down")),
    ]


@pytest.mark.parametrize("copied", [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy])
def test_a_copy_lists_the_other_parameters_of_the_copied_model(copied):
    original = make_model()
    model, optimizer = copied((original, moedist.Muon(original)))
    assert optimizer.others and list(map(id, optimizer.others)) == list(map(id, moedist.Muon(model).others))


def test_a_step_leaves_the_gradients_alone_and_an_idle_expert_only_decays():
    layer = make_model()[0].moe.bfloat16()
    optimizer = moedist.Muon(layer, lr=0.5, weight_decay=1.0, nesterov=False, momentum=0.0)
    weight = layer.experts.down_proj
    weight.grad = torch.randn_like(weight)
    weight.grad[3] = 0
    before = copy.deepcopy([weight.detach()[3] / 2, weight.grad, weight.grad])
    assert optimizer.step(lambda: 7) == 7 and list(optimizer.state) == [weight]
    assert all_same([weight[3], weight.grad, optimizer.state[weight]["momentum_buffer"]], before)


def test_bad_arguments_are_refused():
    model = make_model()
    for arguments, options, message in [
        ([model.parameters()], {}, "model is a generator; pass the nn.Module"),
        ([model[0].linear], {}, "model has no experts"),
        ([model, [model[0].linear]], {}, "dense holds a Linear that is not one of"),
        ([model, [model[0].linear.bias]], {}, r"dense holds 0.linear.bias of the shape \(64,\)"),
        ([model], {"lr": -1}, "Learning rate"),
    ]:
        with pytest.raises(ValueError, match=message):
            moedist.Muon(*arguments, **options)
