"""Stages as the compiler sees them: ops whose shapes come from running the stage on fake tensors."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

import moedist
from moedist import MoE, MoEConfig, Recipe
from moedist.experts.backends.base import Backend
from moedist.runtime import compat
from moedist.runtime.nested import Slot, flatten, unflatten
from moedist.runtime.stage import in_graph, stage
from tests.reference import data, results
from tests.sides import BEST_DEVICE, all_same, same_bytes, within

RECIPES = [Recipe(name=name, gradient_rounding="nearest") for name in moedist.recipe.NAMES]
RECIPES += [Recipe(matmul=matmul, requantize=True, preactivation_bits=8) for matmul in ("fp8", "bf16")]
RECIPES += [Recipe(name="mxfp4", matmul="fp4"), Recipe(name="mxfp4", matmul="fp8", requantize=True)]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda r: f"{r.name}-{r.matmul}-{r.requantize}")


@dataclass(frozen=True)
class Box:
    values: Tensor
    rows: int
    others: tuple = ()


@stage("doubling")
def doubled(box, dtype):
    twice = box.values.to(dtype) * 2
    return Box(twice.repeat(2, 1), 2 * box.rows, (twice, twice, box.values))


@in_graph
def through_two_stages(x: Tensor) -> Tensor:
    first = doubled(Box(x, x.shape[0]), torch.float64)
    assert first.others[0] is first.others[1] and first.others[2] is x
    second = doubled(first, torch.float32)
    return second.values.view(second.rows, -1)


def test_a_value_comes_back_from_its_skeleton_and_each_tensor_is_listed_once():
    x, y, plain = torch.ones(1), torch.ones(2), Recipe()
    skeleton, leaves = flatten([Box(x, 3, (y, x)), plain, None])
    assert len(leaves) == 2 and skeleton == [Box(Slot(0), 3, (Slot(1), Slot(0))), plain, None]
    box, same, _ = unflatten(skeleton, ["x", "y"])
    assert box == Box("x", 3, ("y", "x")) and same is plain


def test_typed_values_and_symbolic_sizes_cross_between_ops_in_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: through_two_stages(x), fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.ones(5, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(7, 3)
        assert same_bytes(compiled(x), 4 * x.repeat(4, 1))


def full_layer(recipe):
    return MoE(MoEConfig(64, 32, 3, 2, recipe=recipe, mlp_bias=True), BEST_DEVICE)


@each_recipe
def test_every_step_gives_the_same_shapes_on_fake_tensors(recipe, monkeypatch, plain_calls):
    def outline(value):
        return [(each.shape, each.dtype) for each in flatten(value)[1]]

    def compared(name):
        step = getattr(Backend, name)

        def both(*args):
            real, (skeleton, tensors) = step(*args), flatten(args)
            tensors = [each.detach() for each in tensors]
            with FakeTensorMode() as mode:
                fake = step(*unflatten(skeleton, [mode.from_tensor(each) for each in tensors]))
            assert outline(fake) == outline(real)
            seen.add(name)
            return real

        monkeypatch.setattr(Backend, name, lambda *args: step(*args) if compat.tracing() else both(*args))

    steps, seen = {"up_forward", "down_forward", "down_dgrad", "up_dgrad", "wgrad_operands", "wgrad"}, set()
    for name in steps:
        compared(name)
    results(full_layer(recipe), *data(shape=(21, 64)))
    assert seen == steps


@pytest.mark.parametrize("recipe", [RECIPES[0], RECIPES[-1]], ids=["decoded", "requantized"])
def test_new_token_counts_compile_nothing(recipe):
    torch.compiler.reset()
    layer = full_layer(replace(recipe, gradient_rounding="nearest"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    results(compiled, *data(shape=(21, 64)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (9, 64, 200):
            batch = data(shape=(tokens, 64))
            assert within(1e-5, results(compiled, *batch), results(layer, *batch))


def test_an_exported_program_can_be_trained():
    layer, batch = full_layer(RECIPES[0]).eval(), data()
    assert all_same(results(torch.export.export(layer, batch[:1]).module(), *batch), results(layer, *batch))


def test_a_compiled_step_draws_the_eager_one_s_rounding():
    torch.compiler.reset()
    layer, batch, runs = full_layer(Recipe()), data(), []
    for module in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        runs.append(results(module, *batch))
    assert within(1e-5, *runs)
