import copy

import pytest
import torch

import moedist
from moedist.experts.state import mlp_of, state_of
from moedist.quant import quantize
from tests.hf.models import each_family, experts_of, tiny, tokens, transformers
from tests.sides import BEST_DEVICE, GPU, error, same_bytes


@torch.no_grad()
def with_rounded_experts(model):
    """A copy that transformers runs by itself."""
    model = copy.deepcopy(model)
    for module in experts_of(model).values():
        for weight in (parameter for parameter in module.parameters() if parameter.ndim == 3):
            stack = weight.mT if module.is_transposed else weight
            stack.copy_(quantize(stack, "nvfp4", outer="group").dequantize())
    return model


@each_family
@torch.no_grad()
def test_a_frozen_model_is_transformers_own_on_the_rounded_weights(family):
    model, ids = tiny(family).eval(), tokens()
    reference = with_rounded_experts(model)
    moedist.hf.convert(model)
    moedist.freeze(model)
    assert error(model(ids, use_cache=False).logits, reference(ids, use_cache=False).logits) < 1e-4
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))

    fresh = tiny(family, initializer_range=0.3).eval()
    moedist.hf.convert(fresh)
    moedist.freeze(fresh).load_state_dict(model.state_dict())
    assert same_bytes(fresh(ids, use_cache=False).logits, model(ids, use_cache=False).logits)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [7.0, 0.5], ids=["fused", "unfused"])
@torch.no_grad()
def test_transposed_and_interleaved_experts_in_bf16(limit, device):
    model = tiny("gpt_oss", device).bfloat16()
    name, module = next(iter(experts_of(model).items()))
    module.limit = limit
    reference = with_rounded_experts(copy.deepcopy(model).float()).get_submodule(name)
    moedist.hf.convert(model)
    moedist.freeze(model)
    x, index = torch.randn(5, 96, device=device).bfloat16(), torch.rand(5, 4, device=device).topk(2).indices
    weights = torch.rand(5, 2, device=device)
    assert (state_of(module).unfused is None) == (limit == 7) and mlp_of(module).up.shape == (4, 64, 96)
    assert error(module(x, index, weights), reference(x.float(), index, weights)) < 0.008


def test_converting_and_saving_refuse_a_frozen_model(tmp_path):
    model = tiny()
    with pytest.raises(ValueError, match=r"moedist\.hf\.convert"):
        moedist.freeze(model)
    moedist.hf.convert(model)
    moedist.freeze(model)
    arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=not GPU, report_to=[])
    for call in (
        lambda: moedist.hf.convert(model),
        lambda: moedist.hf.save_pretrained(model, tmp_path),
        lambda: copy.deepcopy(model).save_pretrained(tmp_path),
        lambda: moedist.hf.Trainer(model, arguments).train(),
    ):
        with pytest.raises(ValueError, match="frozen"):
            call()
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_nvidia"])
def test_frozen_weights_are_those_of_an_export_and_every_other_key_keeps_its_meaning(recipe, tmp_path):
    model = tiny("gpt_oss")
    moedist.hf.convert(model, recipe)
    moedist.hf.save_pretrained(model, tmp_path, "modelopt")
    exported = moedist.hf.from_pretrained(tmp_path, device=BEST_DEVICE).state_dict()
    state = moedist.freeze(model).state_dict()
    for name, value in exported.items():
        if name in state:
            assert same_bytes(state[name], value), name
        else:
            rows = torch.cat([value.mT[:, ::2], value.mT[:, 1::2]], 1) if "gate_up" in name else value.mT
            assert same_bytes(model.get_submodule(name).dequantize(), rows), name


@torch.no_grad()
def test_a_frozen_model_loads_without_masters():
    model = tiny().eval()
    moedist.hf.convert(model)
    moedist.freeze(model)
    with pytest.importorskip("accelerate").init_empty_weights():
        empty = transformers.AutoModelForCausalLM.from_config(model.config)
    moedist.hf.convert(empty)
    moedist.freeze(empty).load_state_dict(model.state_dict(), assign=True)
    assert same_bytes(empty.to(BEST_DEVICE).eval()(tokens()).logits, model(tokens()).logits)
