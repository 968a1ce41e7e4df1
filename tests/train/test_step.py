from unittest import mock

import pytest
import torch

from moedist.experts.backends.decoded import Decoded
from moedist.recipe import NAMES, Recipe
from moedist.train.model import Attention, LanguageModel, rotate, rotation
from moedist.train.optimizers import configure, learning_rate, make_optimizers
from moedist.train.step import backward_mean_loss
from tests.sides import error
from tests.train.runs import settings


def model_of(*overrides):
    return LanguageModel(settings(*overrides).model, 256)


def test_the_balancing_gradient_does_not_grow_with_the_micro_batches():
    model = model_of("recipe=bf16", "balance.sequence_aux_loss=10", "balance.z_loss=1")
    batch, gradients = torch.randint(256, (4, 17)), []
    for count in (1, 4):
        model.zero_grad()
        backward_mean_loss(model, batch.chunk(count))
        gradients.append(model.moes[0].gate.weight.grad)
    assert error(*gradients) < 1e-5


def test_accumulation_gives_the_whole_batch_s_gradients_and_quantizes_the_weights_once():
    model = model_of("recipe.gradient_rounding=nearest", "model.num_layers=1", "balance=none")
    batch, runs = torch.randint(256, (4, 17)), []
    for count in (1, 4):
        with mock.patch.object(Decoded, "quantize_weight", autospec=True, side_effect=Decoded.quantize_weight) as spy:
            runs.append(
                [backward_mean_loss(model, batch.chunk(count)), model.head.weight.grad, model.embedding.weight.grad]
            )
        assert spy.call_count == 2
        model.zero_grad()
    assert all(error(*pair) < 2**-8 for pair in zip(*runs, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_is_a_choice_and_chosen_layers_stay_in_bf16(name):
    model = model_of(f"recipe={name}", "model.bf16_layers=[-1]")
    assert [moe.experts.config.recipe for moe in model.moes] == [Recipe.named(name), Recipe.named("bf16")]


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ((), [0.5, 1, 0.8536, 0.5, 0.1464, 0]),
        (("optimizer.schedule=linear",), [0.5, 1, 0.75, 0.5, 0.25, 0]),
        (("optimizer.schedule=constant",), [0.5, 1, 1, 1, 1, 1]),
        (("optimizer.schedule=linear", "optimizer.decay_steps=2"), [0.5, 1, 1, 1, 0.5, 0]),
        (("optimizer.final_lr_fraction=0.5", "optimizer.decay_steps=99"), [0.5, 1, 0.9268, 0.75, 0.5732, 0.5]),
    ],
)
def test_schedules(overrides, rates):
    given = settings("optimizer.lr=1", "optimizer.warmup_steps=2", "optimizer.final_lr_fraction=0", *overrides)
    assert [learning_rate(step, 6, given.optimizer) for step in range(1, 7)] == pytest.approx(rates, rel=1e-3)


def test_only_matrices_decay():
    model = model_of("model.mlp_bias=true", "model.num_layers=1")
    (optimizer,) = make_optimizers(model, settings().optimizer)
    configure(optimizer, 1.0, settings().optimizer)
    decay = {parameter: group["weight_decay"] for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert decay[parameter] == (0 if "norm" in name or "bias" in name else 0.1), name


def test_attention_sees_no_later_token_and_only_relative_positions():
    attention = Attention(settings("model.num_kv_heads=2", "model.head_size=16").model)
    x, factors = torch.randn(1, 9, 128), rotation(9, 16, torch.device("cpu"))
    assert error(attention(x[:, :5], factors[:, :5]), attention(x, factors)[:, :5]) < 1e-5
    query, key = (rotate(torch.randn(16).expand(1, 9, 1, 16), factors)[0, :, 0] for _ in range(2))
    scores = query @ key.T
    assert error(scores[3:, 3:], scores[:6, :6]) < 1e-5 < 0.1 < error(scores[3:, :6], scores[:6, :6])


@pytest.mark.parametrize(("name", "vocabulary", "billions"), [("olmoe", 50304, 6.9), ("qwen3-30b-a3b", 151936, 30.5)])
def test_the_large_presets_have_their_models_parameter_counts(name, vocabulary, billions):
    with torch.device("meta"):
        model = LanguageModel(settings(f"model={name}").model, vocabulary)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e9, 1) == billions
