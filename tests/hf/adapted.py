"""Tiny models with adapters that change their logits."""

import pytest
import torch

import moedist
from tests.hf.models import tiny, tokens
from tests.sides import error

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def lora(**settings):
    settings = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]} | settings
    return pytest.importorskip("peft").LoraConfig(**settings)


def in_peft(model, **settings):
    return pytest.importorskip("peft").get_peft_model(model, lora(**settings))


def converted(family="qwen3_moe", frozen=False, recipe="bf16"):
    moedist.hf.convert(model := tiny(family), recipe)
    return moedist.freeze(model) if frozen else model


@torch.no_grad()
def trained(model, seed=1):
    """Draws every A and B that is not sharded, as if it had been trained."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def adapted(family="qwen3_moe", frozen=False, rank=4, alpha=6):
    return trained(moedist.add_adapters(converted(family, frozen), rank, alpha))


@torch.no_grad()
def logits(model):
    return model.eval()(tokens(), use_cache=False).logits


def assert_alike(got, want):
    assert error(logits(got), want if isinstance(want, torch.Tensor) else logits(want)) < 1e-5


def snapshot(model):
    """All that a refused call must leave as it was."""
    parameters = {name: (each.requires_grad, each.detach().tolist()) for name, each in model.named_parameters()}
    return parameters, {name: type(each) for name, each in model.named_modules()}
