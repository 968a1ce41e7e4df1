"""A checkpoint's second forward repeats the first or raises, and tokens are counted once."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moedist
from moedist import BalanceConfig, MoE, MoEConfig, RouterConfig
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, same_bytes

ROUTER = RouterConfig(score_function="sigmoid", expert_bias=True)
CONFIG = MoEConfig(32, 32, 4, 2, recipe="bf16", router=ROUTER, balance=BalanceConfig(bias_update_rate=0.5))
TOKENS = 11


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def make():
    torch.manual_seed(0)
    return MoE(CONFIG, BEST_DEVICE), torch.randn(TOKENS, 32, device=BEST_DEVICE, requires_grad=True)


def compiled(layer):
    return torch.compile(layer, fullgraph=True, backend="aot_eager")


def reentrant(function):
    return lambda x: checkpoint(function, x, use_reentrant=True)


def non_reentrant(function):
    return lambda x: checkpoint(lambda x: function(x).sin(), x, use_reentrant=False)


class OwnCheckpoint(torch.autograd.Function):
    """A reentrant checkpoint as other libraries write theirs."""

    @staticmethod
    def forward(context, function, x):
        context.function, context.x = function, x
        return function(x)

    @staticmethod
    def backward(context, dy):
        with torch.enable_grad():
            context.function(x := context.x.detach().requires_grad_()).backward(dy)
        return None, x.grad


CHECKPOINTS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "another library's": lambda layer: partial(OwnCheckpoint.apply, layer),
    "reentrant twice": lambda layer: reentrant(reentrant(layer)),
    "non-reentrant twice": lambda layer: non_reentrant(non_reentrant(layer)),
    "reentrant outside": lambda layer: reentrant(non_reentrant(layer)),
    "reentrant inside": lambda layer: non_reentrant(reentrant(layer)),
}
COMPILED = {
    "reentrant, compiled": lambda layer: reentrant(compiled(layer)),
    "non-reentrant, compiled": lambda layer: non_reentrant(compiled(layer)),
}
CHANGES = {
    "recipe": lambda layer: moedist.set_recipe(layer, "nvfp4"),
    "routing bias": lambda layer: layer.gate.e_score_correction_bias.add_(torch.arange(4, device=BEST_DEVICE)),
    "bitmap from replay_routing": lambda layer: setattr(
        layer.gate.tape, "imposed", torch.full((TOKENS, 1), 3, dtype=torch.uint8, device=BEST_DEVICE)
    ),
    "parameter": lambda layer: layer.experts.down_proj.detach().mul_(2),
}


def each(wrappers):
    return pytest.mark.parametrize("wrap", wrappers.values(), ids=wrappers)


def pairs_counted(layer):
    return int(moedist.balance_stats(layer)[""].tokens_per_expert.sum())


@each(CHECKPOINTS | COMPILED)
@pytest.mark.parametrize("what", CHANGES)
def test_a_change_before_the_recomputation_is_named_even_after_a_later_forward(what, wrap):
    layer, x = make()
    run = wrap(layer)
    y = run(x)
    CHANGES[what](layer)
    later = run(x)
    with pytest.raises(RuntimeError, match=f"its {what} has changed"):
        y.sum().backward()
    gc.collect()  # torch 2.11 leaves a checkpoint's hooks to the collector when its function raises
    later.sum().backward()


@pytest.mark.parametrize("change", [moedist.update_balance, moedist.freeze])
def test_the_functions_on_whole_models_are_noticed(change):
    layer, x = make()
    y = non_reentrant(layer)(x)
    change(layer)
    with pytest.raises(RuntimeError, match="has changed"):
        y.sum().backward()


@each(CHECKPOINTS)
def test_changes_between_steps_and_changes_that_are_undone_are_allowed(wrap):
    layer, x = make()
    for recipe in ("mxfp4", "bf16"):
        moedist.set_recipe(layer, recipe)
        first, second = (wrap(layer)(x) for _ in range(2))
        moedist.set_recipe(layer, "nvfp4")
        layer.gate.e_score_correction_bias.mul_(1)
        moedist.set_recipe(layer, recipe)
        (first + second).sum().backward()
        moedist.update_balance(layer)
    assert pairs_counted(layer) == 4 * 2 * TOKENS


@each({"reentrant": reentrant, "non-reentrant": non_reentrant})
def test_blocks_inside_the_checkpoint_are_repeated_with_it(wrap):
    layer, x = make()
    bitmap = layer.gate(-x).bitmap

    def twice(x):
        with moedist.replay_routing(layer, {"": bitmap.clone()}):
            x = layer(x)
        return layer(x)

    wrap(twice)(x).sum().backward()
    (want,) = torch.autograd.grad((twice(x) if wrap is reentrant else twice(x).sin()).sum(), x)
    assert same_bytes(x.grad, want)


def test_leaving_reuse_weights_matters_only_where_the_first_graph_gets_the_saved_weights():
    layer = MoE(MoEConfig(32, 32, 4, 2, recipe="bf16", activation="relu2"), BEST_DEVICE)  # whose matrices are square
    x = make()[1]
    with moedist.reuse_weights(layer):
        first, second = reentrant(layer)(x), non_reentrant(layer)(x)
    first.sum().backward()
    assert same_bytes(x.grad, torch.autograd.grad(layer(x).sum(), x)[0])
    with pytest.raises(RuntimeError, match="reuse_weights block"):
        second.sum().backward()


@each(CHECKPOINTS | COMPILED | {"none": lambda layer: layer, "compiled": compiled})
def test_a_forward_with_two_backwards_is_counted_once(wrap):
    layer, x = make()
    with torch._functorch.config.patch(donated_buffer=False):
        y = wrap(layer)(x)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
    assert pairs_counted(layer) == 2 * TOKENS


class Wrapped(torch.nn.Module):
    def __init__(self, layer, wrap):
        super().__init__()
        self.linear, self.layer, self.run = torch.nn.Linear(32, 32, device=BEST_DEVICE), layer, wrap(layer)

    def forward(self, x):
        return self.run(self.linear(x))


def on_two_ranks(mesh):
    counts, rank = [], dist.get_rank()
    for wrap in (lambda layer: layer, non_reentrant):
        layer, x = make()
        stage = PipelineStage(Wrapped(layer, wrap), rank, 2, x.device)
        schedule, batch = ScheduleGPipe(stage, 2, lambda y, _: y.sum()), x.detach().repeat(2, 1)
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)
        counts.append(pairs_counted(layer))

    layer, x = make()
    model = DistributedDataParallel(Wrapped(layer, non_reentrant))  # each forward writes the bias with rank 0's
    (model(x) + model(-x)).sum().backward()
    return [*counts, pairs_counted(layer)]


def test_a_pipeline_s_shape_inference_is_not_counted_and_ddp_s_broadcast_is_no_change():
    assert on_ranks(2, on_two_ranks) == [[2 * 2 * TOKENS] * 3] * 2
