"""Load statistics and the replay of routings, for a user's own gate in a `MoE` and a user's own block."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moedist
from moedist import MoE, MoEConfig, balance_stats, record_routing, replay_routing
from moedist.experts.state import state_of
from moedist.router import Routing, bitmap_to_bytemap, bitmap_to_indices, indices_to_bitmap, route
from tests.reference import data, experts, results
from tests.sides import BEST_DEVICE, all_same, same_bytes, within

CONFIG = MoEConfig(16, 8, 10, 2, recipe="bf16")


def weighed(logits, index):
    return Routing.from_indices(index, logits.gather(1, index).softmax(1), 10)


def by_sorting(logits, replay=None):
    return weighed(
        logits, logits.argsort(1, True)[:, :2] if replay is None else bitmap_to_indices(replay, 2).clamp_min(0)
    )


def in_groups(logits, _):
    best = logits.view(-1, 2, 5).amax(2).topk(1).indices
    return weighed(logits, (logits - 100 * (torch.arange(10, device=best.device) // 5 != best)).topk(2).indices)


# Each gives the softmax of the chosen logits.
RULES = {
    "topk": lambda logits, _: weighed(logits, torch.topk(input=logits, k=2, dim=1).indices),
    "route": lambda logits, _: route(logits, 2),
    "route with replay": lambda logits, replay: route(logits, 2, replay=replay),
    "its own replay": by_sorting,
}


class OwnGate(nn.Linear):
    def __init__(self, rule):
        super().__init__(16, 10, bias=False)
        self.rule = rule

    def forward(self, x, mask=None, *, replay=None):
        routing = self.rule(super().forward(x).flatten(0, -2), None if replay is None else replay.flatten(0, -2))
        return routing.masked(None if mask is None else mask.flatten())


class OwnBlock(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.gate, self.mlps = OwnGate(rule), MoE(CONFIG).experts

    def forward(self, x):
        return self.mlps(x.flatten(0, -2), self.gate(x)).view_as(x)


def make(rule=RULES["topk"], device=BEST_DEVICE):
    layer = MoE(CONFIG)
    layer.gate = OwnGate(rule)
    return layer.to(device)


def drawn(device=BEST_DEVICE):
    return indices_to_bitmap(torch.rand(2, 6, 10).topk(2).indices, 10).to(device)


def load(layer):
    return balance_stats(layer, reset=True)[""].tokens_per_expert


def load_of(bitmap):
    return bitmap_to_bytemap(bitmap, 10).flatten(0, -2).sum(0)


@pytest.mark.parametrize("rule", [*RULES, "block with topk", "block with route"])
def test_a_choice_is_imposed_with_the_right_gradients_and_recorded_and_counted(rule):
    layer = make(RULES[rule]) if rule in RULES else OwnBlock(RULES[rule.split()[-1]]).to(BEST_DEVICE)
    (x, dy), bitmap = data(shape=(2, 6, 16)), drawn()
    bitmap[1, 4:] = 0
    with replay_routing(layer, {"": bitmap}), record_routing(layer) as taken:
        got = results(layer, x, dy)
    assert same_bytes(taken[""], bitmap) and same_bytes(load(layer), load_of(bitmap))
    if rule in RULES:
        assert all_same(results(layer, x, dy, replay=bitmap), got)

    x, gate, *weights = inputs = [t.detach().double().cpu().requires_grad_() for t in (x, *layer.parameters())]
    flat, index = x.flatten(0, 1), bitmap_to_indices(bitmap.cpu().flatten(0, 1), 2)
    y = experts(flat, index, (flat @ gate.T).gather(1, index.clamp_min(0)).softmax(1), *weights).view_as(x)
    assert within(1e-5, got, [y, *torch.autograd.grad(y, inputs, dy.double().cpu())])


def test_masked_tokens_evaluation_and_inference_are_not_counted(device):
    layer, x, mask = make(device=device), data(device, shape=(2, 6, 16))[0], torch.rand(2, 6, device=device) < 0.6
    with replay_routing(layer, {"": (bitmap := drawn(device))}):
        layer(x, mask)
    with torch.no_grad():
        layer(x)
    layer.eval()(x)
    assert same_bytes(load(layer), load_of(bitmap[mask]))


def checkpointed(kind, layer):
    if kind == "selective":
        contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        return functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)
    return functools.partial(checkpoint, layer, use_reentrant=kind == "reentrant")


@pytest.mark.parametrize("kind", ["plain", "selective", "reentrant"])
@pytest.mark.parametrize("trained", [True, False], ids=["trained", "detached"])
def test_a_checkpointed_forward_counts_once_however_many_backwards_it_has(kind, trained):
    layer = OwnBlock(lambda logits, _: RULES["topk"](logits if trained else logits.detach(), None)).to(BEST_DEVICE)
    (x, dy), bitmap = data(shape=(2, 6, 16)), drawn()
    with replay_routing(layer, {"": bitmap}), record_routing(layer) as taken:
        y = checkpointed(kind, layer)(x.requires_grad_())
        for _ in range(1 if kind == "selective" else 2):
            y.backward(dy, retain_graph=True)
    assert same_bytes(taken[""], bitmap) and same_bytes(load(layer), load_of(bitmap))


@pytest.mark.slow
@pytest.mark.parametrize("trained", [True, False], ids=["trained", "only the experts"])
def test_a_whole_graph_with_a_checkpoint_counts_once(trained):
    torch.compiler.reset()
    layer, (x, dy) = make(), data(shape=(2, 6, 16))
    layer.gate.requires_grad_(trained)
    state_of(layer.experts).given.load._sums.clear()  # as on a device where the layer has not run yet
    compiled = torch.compile(checkpointed("plain", layer), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        compiled(x).backward(dy)
    assert same_bytes(load(layer), 2 * load_of(layer.gate(x).bitmap))


@pytest.mark.slow
def test_a_compiled_gate_must_take_its_argument():
    x, bitmap = data("cpu", shape=(2, 6, 16))[0], drawn("cpu")
    taking, ignoring = make(by_sorting, "cpu"), make(device="cpu")
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(taking, fullgraph=True, backend="aot_eager")
        assert within(1e-5, [compiled(x, replay=bitmap)], [taking(x, replay=bitmap)])
        with pytest.raises(RuntimeError, match="OwnGate did not take its argument replay"):
            torch.compile(ignoring, fullgraph=True, backend="aot_eager")(x, replay=bitmap)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda logits, _: by_sorting(logits), r"no call of torch\.topk"),
        (lambda logits, _: weighed(logits, (logits.topk(2).indices + 1) % 10), "changed the indices"),
        (lambda logits, _: weighed(logits, logits.topk(2).indices.add_(1).remainder_(10)), "changed the indices"),
        (in_groups, "other means than masked_fill"),
        (lambda logits, _: checkpoint(RULES["topk"], logits, None, use_reentrant=False), "checkpoint of its own"),
    ],
)
def test_a_router_on_which_the_choice_cannot_be_imposed_is_refused(rule, message):
    for layer, name in ((make(rule), "OwnGate"), (OwnBlock(rule).to(BEST_DEVICE), "of 0")):
        model = nn.Sequential(layer)
        with pytest.raises(ValueError, match=f"{name}.*{message}"), replay_routing(model, {"0": drawn()}):
            model(data(shape=(2, 6, 16))[0])
        assert not balance_stats(model)["0"].tokens_per_expert.any() and not torch.overrides.has_torch_function(
            [drawn()]
        )


def test_layers_of_every_kind_are_named_apart():
    model = nn.ModuleDict({"ours": MoE(CONFIG), "own": make(), "block": OwnBlock(by_sorting)})
    model["bare"] = nn.ModuleList([MoE(CONFIG).experts, MoE(CONFIG).experts])
    assert list(balance_stats(model)) == ["ours", "own", "block", "bare.0", "bare.1"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_training_state_holds_the_counts_and_one_without_any_loads(tmp_path):
    layer, resumed = make(), make()
    layer(x := data(shape=(2, 6, 16))[0])
    state, new = (moedist.TrainingState(each, torch.optim.SGD(each.parameters())) for each in (layer, resumed))
    old = state.state_dict()
    dcp.save({"run": state}, checkpoint_id=tmp_path / "new")
    dcp.save({"run": old | {"unstepped": "[]"}}, checkpoint_id=tmp_path / "old")
    for name, want in (("new", load(layer)), ("old", load(layer))):
        resumed(x)
        dcp.load({"run": new}, checkpoint_id=tmp_path / name)
        assert same_bytes(load(resumed), want) and want.sum() == (24 if name == "new" else 0)
