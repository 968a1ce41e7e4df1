"""The balancing losses, the bias and the statistics, on one rank and on several."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moedist
from moedist import BalanceConfig, MoE, MoEConfig, RouterConfig, balance_stats, set_balance_scale, update_balance
from tests import golden
from tests.ranks import on_ranks
from tests.reference import data, results
from tests.sides import BEST_DEVICE, all_same, error, same_bytes, within

BIASED = RouterConfig(score_function="sigmoid", expert_bias=True)
LOSSES = {"aux_loss": 0.5, "sequence_aux_loss": 0.3, "global_aux_loss": 0.2, "z_loss": 0.1}
EVERYTHING = LOSSES | {"bias_update_rate": 1e-3, "capacity_factor": 0.9}


def make(router=BIASED, device=BEST_DEVICE, sizes=(16, 8, 6, 2), **balance):
    torch.manual_seed(0)
    return MoE(MoEConfig(*sizes, recipe="bf16", router=router, balance=BalanceConfig(**balance))).to(device)


def batch(*leading, device=BEST_DEVICE):
    return data(device, shape=(*leading, 16))


def stats(layer, **options):
    return balance_stats(layer, **options)[""]


def balancing_gradient(layer, x, **options):
    """Of the gate, with no gradient from the output."""
    return results(layer, x, torch.zeros_like(x), **options)[2]


def obvious_losses(layer, x, mask):
    """From the definitions, in float64, for x [B, L, H]."""
    weight = layer.gate.weight.detach().double().cpu().requires_grad_()
    sequences = [tokens[real].double().cpu() @ weight.T for tokens, real in zip(x, mask, strict=True) if real.any()]
    experts, top_k = layer.config.num_experts, layer.config.top_k

    def auxiliary(logits):
        function = layer.config.router.score_function
        scores = {"softmax": logits.exp(), "sigmoid": logits.sigmoid(), "sqrtsoftplus": F.softplus(logits).sqrt()}
        scores = F.normalize(scores[function], p=1)
        counts = logits.topk(top_k).indices.flatten().bincount(minlength=experts)
        return experts / (top_k * len(logits) ** 2) * (counts * scores.sum(0)).sum()

    whole = torch.cat(sequences)
    values = [auxiliary(whole), sum(map(auxiliary, sequences)) / len(sequences), auxiliary(whole)]
    values.append(whole.logsumexp(1).square().mean())
    losses = {name: LOSSES[name] * value for name, value in zip(LOSSES, values, strict=True)}
    return losses, torch.autograd.grad(sum(losses.values()), weight)[0]


@golden.cases("router", lambda case: case["kind"] in ("aux_loss", "seq_aux_loss", "z_loss"))
def test_the_layer_s_losses_match_megatron(case, device):
    want, args = golden.load(case, device), case["args"]
    name, experts = case["kind"].replace("seq_", "sequence_"), want["logits"].shape[-1]
    layer = make(golden.rule(case), device, (experts, 4, experts, args.get("topk", 2)), **{name: args["coeff"]})
    layer.gate.weight.data = torch.eye(experts, device=device)
    x, want_grad = (want[role].movedim(0, -2) for role in ("logits", "grad_logits"))  # Megatron has the sequence first
    got = results(layer, x, torch.zeros_like(x), mask=~want["padding_mask"] if "padding_mask" in want else None)
    assert error(stats(layer).losses[name], want["loss"]) < 1e-5
    assert error(got[1], want_grad) < 1e-5


@golden.cases("router", lambda case: case["kind"] == "bias_update")
def test_the_bias_update_matches_megatron(case):
    want = golden.load(case, BEST_DEVICE)
    layer = make(sizes=(16, 8, 60, 2), bias_update_rate=case["args"]["update_rate"])
    layer.gate.e_score_correction_bias.copy_(want["expert_bias"])
    layer.gate.balancer.counts[:] = want["tokens_per_expert"]
    update_balance(layer)
    assert same_bytes(layer.gate.e_score_correction_bias, want["updated_expert_bias"])


@pytest.mark.parametrize("shape", [(6, 6), (1, 6), (3, 11)], ids=str)  # with sizes equal to E, and not
@pytest.mark.parametrize(
    "router",
    [RouterConfig(), BIASED, RouterConfig(score_function="sqrtsoftplus", num_groups=3, group_topk=1)],
    ids=["softmax", "bias", "groups"],
)
def test_losses_follow_their_definitions_and_padding_counts_for_nothing(router, shape, device):
    layer, (x, _) = make(router, device, **LOSSES), batch(*shape, device=device)
    if router.expert_bias:
        layer.gate.e_score_correction_bias.normal_()
    mask = torch.rand(shape, device=device) < 0.7
    mask[1:2] = False
    x[~mask] = torch.nan
    losses, gradient = obvious_losses(layer, x, mask)
    assert error(balancing_gradient(layer, x, mask=mask), gradient) < 1e-5
    assert within(1e-5, stats(layer).losses.values(), losses.values())
    assert stats(layer).tokens_per_expert.sum() == 2 * mask.sum()


def test_the_balancing_gradient_adds_to_the_output_s_and_leaves_the_output_alone():
    x, dy = batch(2, 20)
    got, plain = results(make(**LOSSES), x, dy), results(make(), x, dy)
    assert same_bytes(got[0], plain[0]) and all_same(got[3:], plain[3:])
    for layer in (make(**LOSSES), make(**LOSSES).eval()):
        assert error(got[2], plain[2] + balancing_gradient(layer, x)) < 1e-6


@pytest.mark.parametrize("tokens", [(0,), (3, 0), (0, 3), (2, 5)], ids=str)
def test_no_real_tokens_give_zeros(tokens, device):
    layer, mask = make(device=device, **EVERYTHING), torch.zeros(tokens, dtype=torch.bool, device=device)
    got = results(layer, *batch(*tokens, device=device), mask=mask if all(tokens) else None)
    update_balance(layer)
    after = stats(layer)
    assert not any(part.any() for part in [*got, *after.losses.values(), after.worst_load, *layer.buffers()])


def test_each_layer_has_its_own_loss_so_layers_collapsed_on_different_experts_do_not_look_balanced():
    model = nn.ModuleList(make(RouterConfig(), sizes=(16, 8, 4, 1), aux_loss=1.0) for _ in range(4))
    for expert, layer in enumerate(model):
        layer.gate.weight.data = torch.eye(4, 1, device=BEST_DEVICE).roll(expert).repeat(1, 16)
        layer(torch.ones(10, 16, device=BEST_DEVICE))
    got = balance_stats(model)
    assert list(got) == ["0", "1", "2", "3"]
    assert all(each.worst_load == 4 and each.losses["aux_loss"] > 3.99 for each in got.values())


@pytest.mark.parametrize("as_tensor", [False, True])
def test_accumulation_and_loss_scaling(as_tensor):
    layer, (x, dy) = make(sequence_aux_loss=0.5, z_loss=0.1), batch(4, 12)
    want = results(layer, x, dy / 4)[2]
    for part, d_part in zip(x.chunk(4), dy.chunk(4), strict=True):
        loss = (layer(part) * d_part).sum()
        set_balance_scale(layer, torch.tensor([1024 / 4], device=BEST_DEVICE) if as_tensor else 1024 / 4)
        (loss * 1024 / 4).backward()
    assert error(layer.gate.weight.grad / 1024, want) < 1e-5


def test_losses_and_counts_do_not_depend_on_the_capacity():
    layers, (x, _) = [make(**LOSSES, capacity_factor=factor) for factor in (None, 0.5)], batch(2, 30)
    assert same_bytes(*(balancing_gradient(layer, x) for layer in layers))
    free, capped = map(stats, layers)
    assert same_bytes(free.tokens_per_expert, capped.tokens_per_expert)
    assert same_bytes(capped.dropped_per_expert, (free.tokens_per_expert - math.ceil(60 * 2 / 6 * 0.5)).clamp_min(0))
    assert free.dropped == 0 < capped.dropped


def test_a_token_that_every_expert_drops_comes_out_as_zeros(device):
    layer, x = make(device=device, capacity_factor=1.0), batch(1, device=device)[0].repeat(12, 1)
    y, dx, *_ = results(layer, x, torch.ones_like(x))
    assert y.any(1).tolist() == dx.any(1).tolist() == [True] * 4 + [False] * 8
    assert error(y[:4], make(device=device)(x[:4])) < 1e-6


def plainly(layer, x):
    return layer(x)


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


def non_reentrant(layer, x):
    return checkpoint(lambda x: layer(x).sin().asin(), x, use_reentrant=False)  # no early stop inside the layer


def nested(layer, x):
    return checkpoint(reentrant, lambda x: non_reentrant(layer, x), x, use_reentrant=False)


def selective(layer, x):
    saved = [torch.ops.aten.mm.default, torch.ops.aten.sum.dim_IntList]
    return checkpoint(layer, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(saved))


def selective_around_compiled(layer, x):
    return selective(lambda x: compiled(layer, x), x)


def compiled(layer, x):
    return torch.compile(layer, fullgraph=True, backend="aot_eager")(x)


def around_compiled(layer, x):
    module = torch.compile(layer, fullgraph=True, backend="aot_eager")
    return reentrant(module, x[:1]), non_reentrant(module, x[1:])


def inside_compiled(layer, x):
    return torch.compile(non_reentrant, fullgraph=True, backend="aot_eager")(layer, x)


def trained_on(run):
    torch.compiler.reset()
    layer, (x, dy) = make(**EVERYTHING), batch(2, 20)
    x = (0.3 * x).requires_grad_()
    set_balance_scale(layer, 0.25)
    if run is around_compiled:
        torch.cat(run(layer, x)).backward(dy)
    else:
        torch.cat([run(layer, x[:1]), run(layer, x[1:])]).backward(dy)
    update_balance(layer)
    after = stats(layer)
    exact = [after.tokens_per_expert, after.dropped_per_expert, layer.gate.e_score_correction_bias]
    return exact, [x.grad, layer.gate.weight.grad, *after.losses.values()]


@pytest.mark.parametrize(
    "run",
    [
        reentrant,
        non_reentrant,
        nested,
        selective,
        compiled,
        selective_around_compiled,
        around_compiled,
        inside_compiled,
    ],
)
def test_checkpointing_and_compiling_count_once_and_keep_the_losses_gradient(run):
    got, want = trained_on(run), trained_on(plainly)
    assert want[0][0].sum() == 80
    assert all_same(got[0], want[0])
    assert within(1e-5, got[1], want[1])


def test_the_scale_may_be_set_for_a_second_compiled_forward_before_the_first_backward():
    torch.compiler.reset()
    layer, (x, _) = make(aux_loss=1.0), batch(2, 20)
    outputs = []
    for _ in range(2):
        set_balance_scale(layer, 0.5)
        outputs.append(compiled(layer, x))
    (0 * sum(outputs).sum()).backward()
    assert error(layer.gate.weight.grad, balancing_gradient(make(aux_loss=1.0), x)) < 1e-6


def test_a_graph_whose_coefficients_are_symbols():
    torch.compiler.reset()
    layer, (x, dy) = make(**EVERYTHING), batch(2, 20)
    module = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    assert within(1e-5, results(module, x, dy), results(layer, x, dy))


def test_an_exported_layer_keeps_the_output_s_gradient():
    layer, (x, dy) = make(aux_loss=1e-12), batch(2, 20)
    exported = torch.export.export(layer, (x,), strict=False).module()
    assert within(1e-5, results(exported, x, dy)[:2], results(layer, x, dy)[:2])


def test_selective_checkpointing_without_any_loss():
    layer, (x, _) = make(), batch(2, 20)
    got, want = (torch.autograd.grad(run(layer, x).sum(), list(layer.parameters())) for run in (selective, plainly))
    assert all_same(got, want)
    assert stats(layer).tokens_per_expert.sum() == 2 * 80


@pytest.mark.slow
@pytest.mark.parametrize("run", [plainly, reentrant, non_reentrant, compiled])
def test_evaluation_leaves_no_trace(run):
    torch.compiler.reset()
    layer, (x, _) = make(**EVERYTHING), batch(2, 20)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            run(layer, x)
    run(layer.eval(), x.requires_grad_()).sum().backward()
    update_balance(layer)
    after = stats(layer)
    assert not any(part.any() for part in [after.tokens_per_expert, *after.losses.values(), *layer.buffers()])


@pytest.mark.parametrize("run", [plainly, non_reentrant, compiled])
def test_a_frozen_gate_is_counted_too(run):
    torch.compiler.reset()
    layer = make(**EVERYTHING)
    layer.gate.requires_grad_(False)
    run(layer, 0.3 * batch(2, 20)[0]).sum().backward()
    assert stats(layer).tokens_per_expert.sum() == 80


@pytest.mark.slow
def test_statistics_add_up_until_reset_and_the_bias_has_counts_of_its_own(device):
    layer, (x, _) = (
        make(device=device, sizes=(16, 8, 41, 3), z_loss=1.0, bias_update_rate=0.5),
        batch(2, 300, device=device),
    )
    logits = x @ layer.gate.weight.T
    counts = logits.topk(3).indices.flatten().bincount(minlength=41)
    for part in x:
        layer.gate(part)
    got = stats(layer, reset=True)
    assert not stats(layer).tokens_per_expert.any() and stats(layer).losses["z_loss"] == 0
    assert same_bytes(got.tokens_per_expert, counts)
    assert error(got.worst_load, counts.max() / counts.float().mean()) < 1e-6
    assert error(got.losses["z_loss"], logits.logsumexp(-1).square().mean()) < 1e-5
    for _ in range(2):  # the second has no tokens to go by
        update_balance(layer)
        assert same_bytes(layer.gate.e_score_correction_bias, 0.5 * (counts.float().mean() - counts).sign())


@pytest.mark.parametrize("cast", [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.type(torch.bfloat16)])
def test_casting_the_model_spares_the_bias_and_the_counts(cast):
    layer = make(device="cpu", sizes=(16, 8, 2, 1), bias_update_rate=1e-3)
    layer.gate.weight.data = torch.tensor([[1.0], [-1]]).repeat(1, 16)
    layer.gate.e_score_correction_bias.fill_(0.5001)
    layer.gate(torch.ones(40_961, 16))
    layer = cast(layer).to(BEST_DEVICE)
    layer.gate(-torch.ones(40_959, 16, device=BEST_DEVICE, dtype=layer.gate.weight.dtype))
    update_balance(layer)
    assert stats(layer).tokens_per_expert.tolist() == [40_961, 40_959]
    assert same_bytes(layer.gate.e_score_correction_bias, 0.5001 + torch.tensor([-1e-3, 1e-3]))


def test_state_survives_the_meta_device_assignment_and_copies():
    source, (x, _) = make(**EVERYTHING), batch(2, 20)
    source.gate.e_score_correction_bias.copy_(torch.arange(6) / 16)
    state = source.state_dict()
    assert [name for name in state if name.startswith("gate")] == ["gate.weight", "gate.e_score_correction_bias"]
    with torch.device("meta"):
        assigned, emptied = MoE(source.config), MoE(source.config)
    for layer in (source, assigned, emptied):
        set_balance_scale(layer, 3.0)
    assigned.load_state_dict(
        state | {"gate.e_score_correction_bias": torch.arange(6).to(x).bfloat16() / 16}, assign=True
    )
    emptied.to_empty(device=BEST_DEVICE).load_state_dict(state)
    for layer in (assigned, emptied, copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        assert same_bytes(balancing_gradient(layer, x), balancing_gradient(source, x))
        assert stats(layer).tokens_per_expert.sum() == 80


def two_micro_batches():
    """For two ranks: [micro-batch, rank, L, H], and a mask that gives them unequal shares, once none."""
    x = torch.randn(2, 2, 30, 16, generator=torch.Generator().manual_seed(1)).to(BEST_DEVICE)
    return x, torch.arange(30, device=BEST_DEVICE) < torch.tensor([[[30], [7]], [[0], [19]]], device=BEST_DEVICE)


def summary(layer, **options):
    update_balance(layer)
    after = stats(layer, **options)
    return [after.tokens_per_expert, layer.gate.e_score_correction_bias], [
        layer.gate.weight.grad,
        *after.losses.values(),
    ]


def over_two_ranks(mesh):
    layer, rank = make(global_aux_loss=1.0, bias_update_rate=0.1), dist.get_rank()
    moedist.shard_experts(layer, mesh)
    wrapped = DistributedDataParallel(layer)  # which broadcasts the buffers before each forward
    for x, mask in zip(*two_micro_batches(), strict=True):
        (0 * wrapped(x[rank], mask[rank]).sum()).backward()
    own, together = balance_stats(wrapped)[""].tokens_per_expert.sum(), summary(layer, over_ranks=True)

    layer = make(global_aux_loss=1.0, bias_update_rate=0.1)
    moedist.set_balance_group(layer, dist.new_subgroups(1)[0])
    layer = copy.deepcopy(layer)
    (0 * compiled(layer, x[1]).sum()).backward()
    with torch.no_grad():  # on one rank alone, so a collective would hang
        if rank == 0:
            compiled(make(global_aux_loss=1.0), x[0])
    assert list(balance_stats(torch.compile(wrapped))) == [""]
    return own, together, summary(layer, over_ranks=True)


@pytest.mark.slow
def test_ranks_balance_as_one_process_does_and_ddp_leaves_their_counts_alone():
    whole, alone = (make(aux_loss=1.0, bias_update_rate=0.1) for _ in range(2))
    for x, mask in zip(*two_micro_batches(), strict=True):
        (0 * whole(x, mask).sum()).backward()
    (0 * alone(x[1]).sum()).backward()
    wants = summary(whole), summary(alone)
    for tokens, (own, *gots) in zip((30, 26), on_ranks(2, over_two_ranks), strict=True):
        assert own == 2 * tokens
        for got, want in zip(gots, wants, strict=True):
            assert all_same(got[0], want[0]) and within(1e-5, got[1], want[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BalanceConfig(aux_loss=-1), "aux_loss=-1 must be at least 0"),
        (lambda: BalanceConfig(capacity_factor=0), "capacity_factor=0 must be positive"),
        (lambda: BalanceConfig(z_loss=math.nan), "z_loss=nan"),
        (lambda: make(RouterConfig(), bias_update_rate=0.1), "expert_bias=True"),
        (lambda: MoEConfig(32, 32, 4, 2, balance=0.01), "moedist.BalanceConfig"),
        (lambda: update_balance(nn.Linear(1, 1)), "no router"),
        (lambda: set_balance_scale(make(), torch.ones(2)), r"\(2,\)"),
        (lambda: set_balance_scale(make(), None), "scale=None"),
        (lambda: moedist.set_balance_group(make(), "dp"), "ProcessGroup"),
        (lambda: make(device="cpu")(torch.ones(6, 6, 16), torch.ones(6).bool()), r"torch.bool \(6, 6\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
