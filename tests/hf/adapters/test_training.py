"""Adapters under our `Trainer`, the stock one, and TRL's."""

import os

import pytest
import torch
import torch.distributed as dist

import moedist
from moedist.experts.state import expert_layers, state_of
from tests.hf.adapted import BOTH, adapted, assert_alike, converted, in_peft, logits, lora, trained
from tests.hf.models import VOCABULARY, tiny, transformers
from tests.hf.test_checkpoints import assert_same
from tests.hf.test_convert import assert_close
from tests.hf.trainers.test_trainer import train
from tests.parallel.problems import grid
from tests.ranks import on_ranks
from tests.sides import GPU, error

SAVING = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
SAVING |= {"gradient_checkpointing": True, "load_best_model_at_end": True, "greater_is_better": True}  # not the last


def of_adapters(results):
    return {name: value for name, value in results.items() if "lora_" in name or name in ("loss", "grad_norm")}


def model_with(frozen, attention):
    if attention == "and the experts by transformers":
        (model := converted(frozen=frozen)).add_adapter(lora(target_parameters=BOTH))
        return model
    return in_peft(adapted(frozen=frozen)) if attention else adapted(frozen=frozen)


@pytest.mark.parametrize(
    ("kind", "frozen", "attention"),
    [
        (moedist.hf.Trainer, True, False),
        (moedist.hf.Trainer, False, True),
        (moedist.hf.Trainer, True, "and the experts by transformers"),
        (transformers.Trainer, True, True),
        (transformers.Trainer, True, "and the experts by transformers"),
        (transformers.Trainer, True, False),
    ],
)
def test_checkpoints_hold_the_adapters_for_resuming_and_the_best_model(kind, frozen, attention, tmp_path):
    straight = train(kind, model := model_with(frozen, attention), tmp_path, 4, **SAVING)
    moedist.hf.load_adapters(best := converted(frozen=frozen), tmp_path / "checkpoint-2")
    moedist.hf.load_adapters(last := converted(frozen=frozen), tmp_path / "checkpoint-4")
    assert_alike(best, model)
    assert error(logits(last), logits(best)) > 0.01
    assert not list(tmp_path.glob("*/model*"))
    resumed = train(kind, model := model_with(frozen, attention), tmp_path, 4, str(tmp_path / "checkpoint-2"), **SAVING)
    assert_same(of_adapters(resumed), of_adapters(straight))


class WithFsdp(transformers.Trainer):
    def train(self, **settings):
        self.is_fsdp_enabled = True  # accelerate has FSDP only on GPUs
        return super().train(**settings)


def with_merged_experts():
    moedist.merge_adapters(model := in_peft(adapted()))
    return model


@pytest.mark.parametrize(
    ("kind", "made", "message"),
    [
        (moedist.hf.Trainer, lambda: in_peft(adapted()).merge_and_unload(), "PEFT has merged its adapters"),
        (transformers.Trainer, with_merged_experts, "the experts' adapters have been merged"),
        (WithFsdp, lambda: in_peft(adapted()), "FSDP checkpoints of a PeftModel"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused_before_the_first_step(kind, made, message, tmp_path):
    (model := made()).register_forward_pre_hook(lambda *_: pytest.fail("it has started"))
    with pytest.raises(ValueError, match=message):
        train(kind, model, tmp_path, 4, save_strategy="steps")


@pytest.mark.parametrize("part", ["", "model", "model.layers.1"])
def test_the_stock_trainer_saves_the_adapters_of_a_model_without_peft(part, tmp_path):
    moedist.add_adapters((model := converted(frozen=True).requires_grad_(False)).get_submodule(part), 4)
    train(transformers.Trainer, model, tmp_path, 4, max_steps=1, save_strategy="steps", save_steps=1)
    moedist.hf.load_adapters(other := converted(frozen=True), tmp_path / "checkpoint-1")
    assert torch.equal(logits(other), logits(model))


def test_matrices_that_are_not_trained_get_no_cached_operands(tmp_path):
    want = train(transformers.Trainer, adapted(), tmp_path, 4, max_steps=2)
    layer, caches = expert_layers(model := adapted())[0], []
    layer.register_forward_hook(lambda *_: caches.append(state_of(layer).weight_cache))
    assert_close(train(moedist.hf.Trainer, model, tmp_path, 4, max_steps=2), want)
    assert caches == [None] * 4


def _sharded(_, folder, cases):
    rank, count = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1")
    os.environ.setdefault("LOCAL_RANK", rank)

    def run(case, **settings):
        moedist.shard_experts(model := model_with(*case), grid())
        return of_adapters(train(moedist.hf.Trainer, model, folder / str(case), 1, **SAVING, **settings))

    moedist.shard_experts(model := adapted(), grid())
    with pytest.raises(ValueError, match=r"use moedist\.hf\.Trainer"):
        train(transformers.Trainer, model, folder, 1, **SAVING)
    return [(run(case), run(case, resume=str(folder / str(case) / "checkpoint-2"))) for case in cases]


@pytest.mark.slow
def test_sharded_adapters_train_as_in_one_process_and_resume(tmp_path):
    cases = [(False, True), (True, False)]  # in the second, DDP would have nothing to reduce
    wants = [of_adapters(train(moedist.hf.Trainer, model_with(*case), tmp_path, 4, **SAVING)) for case in cases]
    for results in on_ranks(4, _sharded, tmp_path, cases):
        for (straight, resumed), want in zip(results, wants, strict=True):
            assert_close(straight, want)
            assert_close(resumed, want)


@pytest.fixture
def trl(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    return pytest.importorskip("trl")


def with_trl(trl, method, model, rows, folder, extra=None, **settings):
    tokenizers, datasets = pytest.importorskip("tokenizers"), pytest.importorskip("datasets")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    settings = {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1, "per_device_train_batch_size": 4} | settings
    arguments = getattr(trl, f"{method}Config")(
        str(folder), use_cpu=not GPU, bf16=False, report_to="none", disable_tqdm=True, **settings
    )
    trainer = getattr(trl, f"{method}Trainer")(
        model, args=arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer, **extra or {}
    )
    trainer.train()
    trainer.save_model(str(folder / "final"))
    moedist.hf.load_adapters(loaded := converted(frozen=True), folder / "final")
    assert_alike(loaded, trainer.model)
    assert all(each.any() for name, each in loaded.named_parameters() if "lora_B" in name)
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.slow
@pytest.mark.parametrize("attention", [False, True])
def test_trl_s_sft(trl, attention, tmp_path):
    model, extra = moedist.add_adapters(converted(frozen=True), 4), {"peft_config": lora()} if attention else {}
    logs = with_trl(trl, "SFT", model, [{"text": "5 6 7 8 9"}] * 4, tmp_path, extra)
    assert logs[-1]["loss"] < 0.95 * logs[0]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["new", "trained", "trained by PEFT"])
def test_trl_s_dpo_has_the_starting_model_as_its_reference(trl, start, tmp_path):
    model, extra = {
        "new": lambda: (moedist.add_adapters(converted(frozen=True), 4), {"peft_config": lora()}),
        "trained": lambda: (trained(in_peft(adapted(frozen=True))), {}),
        "trained by PEFT": lambda: (trained(in_peft(converted(frozen=True), target_parameters=BOTH)), {}),
    }[start]()
    logs = with_trl(trl, "DPO", model, [{"prompt": "5 6", "chosen": " 7 8", "rejected": " 9 4"}] * 4, tmp_path, extra)
    assert abs(logs[0]["rewards/chosen"]) < 1e-5 and logs[-1]["rewards/margins"] > 0.1


@pytest.mark.slow
def test_dpo_warns_if_its_reference_lacks_trained_adapters_and_the_advice_helps(trl, tmp_path):
    rows = [{"prompt": "5 6", "chosen": " 7 8", "rejected": " 9 4"}] * 4
    with pytest.warns(UserWarning, match=r"add_adapter\('ref', config\)"):
        logs = with_trl(trl, "DPO", adapted(frozen=True), rows, tmp_path, {"peft_config": lora()})
    assert abs(logs[0]["rewards/chosen"]) > 1e-3
    (model := in_peft(adapted(frozen=True))).add_adapter("ref", lora())
    assert abs(with_trl(trl, "DPO", model, rows, tmp_path)[0]["rewards/chosen"]) < 1e-5
    with pytest.warns(UserWarning, match="reference is a second model"):
        with_trl(trl, "DPO", adapted(frozen=True), rows, tmp_path, {"ref_model": tiny("qwen3_moe")}, max_steps=1)


@pytest.mark.slow
def test_trl_s_grpo_generates_with_the_adapters_and_compares_without_them(trl, tmp_path):
    def first_token(completion_ids, **_):
        return [float(each[0]) for each in completion_ids]

    model, extra = moedist.add_adapters(converted(frozen=True), 4), {"peft_config": lora(), "reward_funcs": first_token}
    settings = {"num_generations": 4, "max_completion_length": 3, "beta": 0.1}
    logs = with_trl(trl, "GRPO", model, [{"prompt": "5 6"}] * 4, tmp_path, extra, **settings)
    assert logs[0]["kl"] < 1e-6 < logs[-1]["kl"]
