"""PEFT's LoRA in one model with the experts' adapters, and on the experts themselves."""

import copy
import pickle

import pytest
import torch
from torch import nn

import moedist
from moedist.w4a16.weight import FrozenWeight
from tests.hf.adapted import BOTH, adapted, assert_alike, converted, in_peft, logits, lora, snapshot, trained
from tests.hf.models import H, experts_of, step, tiny, tokens
from tests.hf.test_convert import assert_close
from tests.sides import error

peft = pytest.importorskip("peft")


def by_transformers(model):
    model.add_adapter(lora())
    return model


def on_the_inner_model():
    model = in_peft(inner := converted(frozen=True))
    for layer in inner.model.layers:
        moedist.add_adapters(layer, 4)
    return model


ORDERS = {
    "ours first": lambda: in_peft(adapted(frozen=True)),
    "PEFT first": lambda: moedist.add_adapters(in_peft(converted(frozen=True)), 4),
    "layer by layer": on_the_inner_model,
    "ours, then transformers": lambda: by_transformers(adapted(frozen=True)),
    "transformers, then ours": lambda: moedist.add_adapters(by_transformers(converted(frozen=True)), 4),
}


@pytest.mark.parametrize("order", ORDERS)
def test_both_are_trained_switched_off_and_saved_together(order, tmp_path):
    model = trained(ORDERS[order]())
    want, base = logits(model), logits(converted(frozen=True))
    if isinstance(model, peft.PeftModel):
        with model.disable_adapter():
            assert_alike(model, base)
        with moedist.disable_adapters(model):
            without_ours = logits(model)
            with model.disable_adapter():
                pass
            assert torch.equal(logits(model), without_ours) and error(without_ours, want) > 0.01
    else:
        model.disable_adapters()
        assert_alike(model, base)
        model.enable_adapters()
    gradients = step(model, tokens())
    assert torch.equal(gradients.pop("logits"), want)
    assert len(gradients) == 16 and all("lora_" in name and value.any() for name, value in gradients.items())

    model.save_pretrained(tmp_path)
    assert_alike(peft.PeftModel.from_pretrained(converted(frozen=True), tmp_path), want)
    trained(model, 2)
    if isinstance(model, peft.PeftModel):
        model.load_adapter(tmp_path, "default", is_trainable=True)
    else:
        moedist.hf.load_adapters(model, tmp_path)
    assert torch.equal(logits(model), want)


def test_the_experts_adapters_belong_to_one_of_peft_s_and_the_reference_has_a_copy(tmp_path):
    model = trained(in_peft(adapted()))
    start = logits(model)
    model.add_adapter("other", lora())
    model.add_adapter("ref", lora())
    for name, parameter in model.named_parameters():
        if ".default." in name:
            model.get_parameter(name.replace(".default.", ".ref.")).data.copy_(parameter)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data.mul_(2)
    wanted = {"ref": start, "other": logits(converted()), "default": logits(model)}
    model.save_pretrained(tmp_path)
    resumed = in_peft(adapted())
    resumed.add_adapter("ref", lora())
    for name, want in wanted.items():
        resumed.load_adapter(tmp_path / name.replace("default", ""), name)
        for each in (model, resumed):
            each.set_adapter(name)
            assert_alike(each, want)
    model.set_adapter("other")
    with pytest.raises(ValueError, match="'other' is trained too"):
        moedist.hf.save_adapters(model, tmp_path)
    with pytest.raises(ValueError, match=r"moedist\.merge_adapters"):
        model.merge_and_unload()


def test_merge_and_unload_leaves_the_experts_adapters_and_no_save_loses_the_rest(tmp_path):
    model = trained(in_peft(adapted()))
    want = logits(model)
    assert_alike(merged := model.merge_and_unload(), want)
    for save in (merged.save_pretrained, lambda folder: moedist.hf.save_adapters(merged, folder)):
        with pytest.raises(ValueError, match=r"moedist\.merge_adapters"):
            save(tmp_path)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("use_dora=True", {"use_dora": True}),
        (r"has adapters", {"target_modules": "all-linear"}),
    ],
)
def test_what_cannot_go_together_is_refused_in_either_order(message, settings):
    for model, add in (
        (adapted(), lambda model: in_peft(model, **settings)),
        (in_peft(converted(), **settings), lambda model: moedist.add_adapters(model, 2)),
    ):
        before = snapshot(model)
        with pytest.raises(ValueError, match=message):
            add(model)
        assert snapshot(model) == before


def test_peft_neither_freezes_the_adapters_for_prompts_nor_copies_frozen_experts():
    with pytest.raises(ValueError, match="use plain LoRA"):
        peft.get_peft_model(adapted(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="modules_to_save would copy"):
        in_peft(converted(frozen=True), modules_to_save=["mlp"])


def decoded(family):
    """transformers' own model with the values of the frozen weights."""
    model = tiny(family)
    for wide, frozen in zip(experts_of(model).values(), experts_of(converted(family, True)).values(), strict=True):
        for name in ("gate_up_proj", "down_proj"):
            values = getattr(frozen, name).dequantize()
            if wide.is_transposed and name == "gate_up_proj":
                values = torch.stack(values.chunk(2, 1), 2).flatten(1, 2)
            getattr(wide, name).data.copy_(values.mT if wide.is_transposed else values)
    return model


@pytest.mark.parametrize("way", ["converted first", "converted last", "frozen"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
        ("gpt_oss", {"target_parameters": BOTH, "use_rslora": True, "rank_pattern": {"down_proj": 5}}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
    ],
)
def test_peft_s_own_adapters_on_the_experts_are_computed_apart(family, settings, way, tmp_path, monkeypatch):
    stock = trained(in_peft(decoded(family) if way == "frozen" else tiny(family), **settings))
    stock.save_pretrained(tmp_path / "stock")
    want = step(stock, tokens())
    with stock.disable_adapter():
        base = logits(stock)
    model = tiny(family) if way == "converted last" else converted(family, way == "frozen")
    monkeypatch.setattr(FrozenWeight, "_save_to_state_dict", lambda *_: pytest.fail("the codes were copied"))
    model = peft.PeftModel.from_pretrained(model, tmp_path / "stock", is_trainable=True, low_cpu_mem_usage=True)
    if way == "converted last":
        moedist.hf.convert(model, "bf16")
    register = nn.utils.parametrize.register_parametrization

    def only_routers(module, *args):
        assert not hasattr(module, "down_proj"), "W + B·A was formed"
        return register(module, *args)

    monkeypatch.setattr(nn.utils.parametrize, "register_parametrization", only_routers)
    assert_close(step(model, tokens()), want)
    with model.disable_adapter():
        assert_alike(model, base)
    model.save_pretrained(tmp_path / "ours")
    moedist.hf.load_adapters(trained(model, 2), tmp_path / "ours")
    assert_alike(model, want["logits"])


def test_several_active_adapters_merging_and_copies():
    stock, model = (in_peft(each, target_parameters=BOTH) for each in (tiny("gpt_oss"), converted("gpt_oss")))
    for each in (stock, model):
        each.add_adapter("second", lora(r=3, target_parameters=BOTH))
        trained(each).base_model.set_adapter(["default", "second"])
    assert_close(step(model, tokens()), step(stock, tokens()))
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.merge_adapter()
    for each in (model, *copies):
        assert_alike(each, stock)
    assert_alike(copies[0].merge_and_unload(), stock)
    assert_alike(copies[1].unload(), tiny("gpt_oss"))


def test_merging_warns_of_a_recipe_and_refuses_frozen_experts():
    with pytest.warns(UserWarning, match="rounds a small merged update away"):
        in_peft(converted(recipe="nvfp4"), target_parameters=BOTH).merge_and_unload()
    before = snapshot(model := trained(in_peft(converted(frozen=True), target_parameters=BOTH)))
    with pytest.raises(ValueError, match=r"moedist\.merge_adapters"):
        model.merge_and_unload()
    assert snapshot(model) == before


def test_a_small_update_of_weights_on_the_nvfp4_grid_lowers_the_loss():
    """W + B·A would round back to W, and the loss would stay where it is."""
    changes = {}
    for recipe in ("bf16", "nvfp4"):
        moedist.hf.convert(model := decoded("qwen3_moe"), recipe)
        torch.manual_seed(0)
        model = in_peft(model, r=8, lora_alpha=8, target_modules=[], target_parameters=BOTH)
        optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-4), []
        for _ in range(11):
            optimizer.zero_grad()
            losses.append(model(tokens(), labels=tokens()).loss)
            losses[-1].backward()
            optimizer.step()
        changes[recipe] = (losses[-1] - losses[0]).item()
    assert changes["bf16"] < 0 and 0.7 < changes["nvfp4"] / changes["bf16"] < 1.3


def test_peft_on_a_model_of_our_own_layers():
    def made():
        torch.manual_seed(0)
        config = moedist.MoEConfig(H, 32, 4, 2, shared_intermediate_size=32, recipe="bf16")
        return nn.Sequential(nn.Linear(H, H), moedist.MoE(config))

    model, x = in_peft(trained(moedist.add_adapters(made(), 2)), target_modules=["0"]), torch.randn(9, H)
    assert all(each.requires_grad == ("lora_" in name) for name, each in model.named_parameters())
    with model.disable_adapter():
        assert torch.equal(model(x), made()(x))
    assert error(model(x), made()(x)) > 0.01

    model = trained(in_peft(made(), target_modules=[], target_parameters=["1.experts.down_proj"]))
    assert error(got := model(x), made()(x)) > 0.01 and error(model.merge_and_unload()(x), got) < 1e-5
    with pytest.raises(ValueError, match=r"moedist\.add_adapters"):
        in_peft(made(), target_modules=[], target_parameters=["shared_experts.up_proj.weight"])


def test_a_recomputation_notices_peft_s_switch():
    model = trained(ORDERS["ours first"]()).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    loss = model(ids := torch.randint(8, (1, 6), device=model.device), labels=ids).loss
    with model.disable_adapter(), pytest.raises(RuntimeError, match="its use of adapters has changed"):
        loss.backward()


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_loaded_folder_with_attention_is_merged_and_exported(family, tmp_path):
    (source := trained(in_peft(adapted(family, frozen=True), modules_to_save=["norm"]))).save_pretrained(tmp_path / "a")
    want = logits(source)
    moedist.hf.load_adapters(loaded := converted(family, frozen=True), tmp_path / "a")
    for model in (loaded, source):
        assert_alike(model := moedist.hf.merge_and_unload(model), want)
        assert moedist.hf.merge_and_unload(model) is model
        moedist.hf.save_pretrained(model, tmp_path / "streamed", merge_adapters=True)
        moedist.merge_adapters(model, dtype=torch.float32)
        model.save_pretrained(tmp_path / "in place")
        for folder in ("streamed", "in place"):
            assert_alike(type(model).from_pretrained(tmp_path / folder).to(model.device), want)


@pytest.mark.parametrize("order", ["ours first", "ours, then transformers"])
def test_peft_s_part_is_not_saved_alone_after_the_experts_merge(order, tmp_path):
    moedist.merge_adapters(model := trained(ORDERS[order]()), dtype=torch.float32)
    for save in (model.save_pretrained, lambda folder: moedist.hf.save_adapters(model, folder)):
        with pytest.raises(ValueError, match=r"moedist\.hf\.merge_and_unload"):
            save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_what_would_leave_the_experts_adapters_out_is_refused():
    model, bare = trained(in_peft(adapted())).eval(), by_transformers(adapted())
    model.add_adapter("other", lora())
    want = logits(model)
    for message, call in (
        ("cannot delete", lambda: model.delete_adapter("default")),
        ("cannot delete", lambda: bare.delete_adapter("default")),
        ("cannot combine", lambda: model.add_weighted_adapter(["default", "other"], [1.0, 1.0], "sum")),
        ("adapter_names", lambda: model(tokens(), adapter_names=["__base__", "default"])),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    model.delete_adapter("other")
    assert torch.equal(logits(model), want)
    (emptied := by_transformers(converted())).delete_adapter("default")
    with pytest.raises(ValueError, match="no active adapter"):
        moedist.add_adapters(emptied, 2)


def test_a_file_without_the_experts_adapters_is_not_loaded_in_silence(tmp_path):
    in_peft(converted()).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="nothing for the experts' adapters"):
        in_peft(adapted()).load_adapter(tmp_path, "default")


def test_trained_routers_stay_trained_under_peft_and_in_every_save(tmp_path):
    model = adapted(frozen=True)
    router = model.model.layers[0].mlp.gate.weight.requires_grad_()
    router.data.mul_(3)
    (model := in_peft(model)).save_pretrained(tmp_path / "first")
    assert [each for name, each in model.named_parameters() if each.requires_grad and "lora_" not in name] == [router]
    loaded = peft.PeftModel.from_pretrained(converted(frozen=True), tmp_path / "first", is_trainable=True)
    loaded.save_pretrained(tmp_path / "second")
    assert_alike(peft.PeftModel.from_pretrained(converted(frozen=True), tmp_path / "second"), model)

    moedist.add_adapters((model := converted()).model.layers[0], 2)  # the rest has never been frozen
    assert all(each.requires_grad == ("lora_" in name) for name, each in in_peft(model).named_parameters())


def test_transformers_load_adapter_does_not_copy_frozen_experts(tmp_path, monkeypatch):
    (source := trained(in_peft(adapted(frozen=True)))).save_pretrained(tmp_path)
    monkeypatch.setattr(FrozenWeight, "_save_to_state_dict", lambda *_: pytest.fail("the codes were copied"))
    (model := converted(frozen=True)).load_adapter(str(tmp_path))
    assert_alike(model, source)
