"""TRL's trainers: their reference model, and sharded experts through the mixin."""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist

import moedist
from moedist.experts.state import expert_layers, state_of
from moedist.hf.trainers.generation import generating_together
from tests.hf.models import VOCABULARY, tiny, transformers
from tests.hf.test_checkpoints import assert_same
from tests.hf.test_convert import assert_close
from tests.hf.test_selection import recipes
from tests.parallel.problems import whole
from tests.parallel.test_frameworks import as_under_torchrun
from tests.parallel.test_scripts import ON_ONE_GPU
from tests.processes import ROOT
from tests.ranks import on_ranks, printed_by
from tests.sides import BEST_DEVICE, GPU

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.slow
ENDS = list(range(1, 20))  # so many that completions end early, and at different lengths
IN_TWO = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
ROWS = {
    "SFT": [{"text": " ".join(str(20 + n * m % 40) for m in range(3 + n))} for n in range(8)],
    "DPO": [{"prompt": f"{20 + n} 36", "chosen": f" 27 {40 + n}", "rejected": f" 29 {50 + n}"} for n in range(8)],
    "GRPO": [{"prompt": f"{20 + n} 36"} for n in range(8)],
}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tokenizers, folder = pytest.importorskip("tokenizers"), tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1").save_pretrained(folder)
    # transformers takes its balancing loss over each rank's own tokens, and so unlike one process.
    model = tiny("qwen3_moe", num_hidden_layers=1, router_aux_loss_coef=0.0)
    model.generation_config.eos_token_id = ENDS
    model.save_pretrained(folder)
    return str(folder)


def first_token(completion_ids, **_):
    return [float(each[0]) for each in completion_ids]


def trainer_for(method, model, saved, folder, mixin=True, extra=None, batch=2, rows=None, **settings):
    kind, rows = getattr(trl, f"{method}Trainer"), rows or datasets.Dataset.from_list(ROWS[method])
    kind = type(kind.__name__, (moedist.hf.TrainerMixin, kind), {}) if mixin is True else mixin or kind
    extra = {"processing_class": transformers.AutoTokenizer.from_pretrained(saved)} | (extra or {})
    if method == "GRPO":
        settings = {"num_generations": 2, "max_completion_length": 8, "beta": 0.1} | settings
        settings, extra = (
            settings | {"generation_kwargs": {"eos_token_id": ENDS}},
            extra | {"reward_funcs": first_token},
        )
    settings = {"max_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 0.05} | settings
    settings = {"gradient_checkpointing": False, "save_strategy": "no", "bf16": False} | settings
    arguments = getattr(trl, f"{method}Config")(
        str(folder), use_cpu=not GPU, report_to="none", disable_tqdm=True, logging_steps=1,
        per_device_train_batch_size=batch, per_device_eval_batch_size=2, **settings,
    )  # fmt: skip
    return kind(model, args=arguments, train_dataset=rows, eval_dataset=rows.take(4), **extra)


class Gradients(transformers.TrainerCallback, dict):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        trained = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        self.update({f"{name} in step {state.global_step}": whole(grad).clone() for name, grad in trained.items()})


def outcome(trainer, resume=None):
    """Each step's clipped gradients and their norm, and the loss in an evaluation."""
    trainer.add_callback(gradients := Gradients())
    trainer.train(resume_from_checkpoint=resume)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert min(norms) > trainer.args.max_grad_norm
    return {**gradients, "norms": torch.tensor(norms), "evaluation": torch.tensor(trainer.evaluate()["eval_loss"])}


def gap(trainer):
    """The first step's reward or divergence."""
    if not trainer.state.global_step:
        trainer.train()
    first = trainer.state.log_history[0]
    return first["kl"] if "kl" in first else abs(first["rewards/chosen"]) + abs(first["rewards/rejected"])


def ours(saved, *args, **options):
    return moedist.hf.from_pretrained(saved, *args, device=BEST_DEVICE, **options)


def theirs(saved):
    return transformers.AutoModelForCausalLM.from_pretrained(saved, experts_implementation="eager").to(BEST_DEVICE)


@pytest.mark.parametrize(("method", "policy"), [("GRPO", "converted"), ("DPO", "named"), ("GRPO", "frozen")])
def test_a_stock_trainer_s_reference_rounds_as_the_policy_does(method, policy, saved, tmp_path):
    tiny("qwen3_moe").save_pretrained(deeper := tmp_path / "deeper")
    model, settings = {
        "converted": lambda: (ours(deeper, "mxfp4", bf16_layers=[0]), {}),
        "named": lambda: (saved, {"model_init_kwargs": {"experts_implementation": "moedist:mxfp4"}}),
        "frozen": lambda: (moedist.add_adapters(ours(saved, "mxfp4", frozen=True), 4), {}),
    }[policy]()
    trainer = trainer_for(method, model, saved, tmp_path, mixin=False, max_steps=1, **settings)
    assert recipes(trainer.ref_model) == recipes(trainer.model) and recipes(trainer.model)[-1] == "mxfp4"
    assert gap(trainer) == 0


def test_the_reference_follows_a_later_recipe_unless_the_caller_has_converted_it(saved, tmp_path):
    make = partial(trainer_for, "DPO", saved=saved, folder=tmp_path, mixin=False, max_steps=1)
    trainer = make(ours(saved), extra={"ref_model": theirs(saved)})
    moedist.set_recipe(trainer.model, "mxfp4")
    assert gap(trainer) == 0
    assert gap(make(ours(saved), extra={"ref_model": ours(saved, "bf16")})) > 1e-3
    assert not recipes(make(ours(saved), extra={"ref_model": tiny("mixtral")}).ref_model)
    assert not recipes(make(theirs(saved)).ref_model)
    distiller = transformers.Trainer(ours(saved), transformers.TrainingArguments(tmp_path, use_cpu=not GPU))
    distiller.ref_model = theirs(saved)
    assert not recipes(distiller.ref_model)


def test_a_reference_that_transformers_misreads_is_refused_and_the_mixin_copies_the_policy(saved, tmp_path):
    moedist.hf.save_pretrained(ours(saved), tmp_path / "export", "modelopt")
    make = partial(trainer_for, "GRPO", saved=saved, folder=tmp_path, max_steps=1)
    misread = {"model_init_kwargs": {"ignore_mismatched_sizes": True}}
    with pytest.raises(ValueError, match=r"cannot get the policy's recipe.*TrainerMixin"):
        make(ours(tmp_path / "export"), mixin=False, **misread)
    assert gap(make(ours(tmp_path / "export"))) == 0


@pytest.mark.filterwarnings("error:this TRL may have taken")
def test_cached_log_probabilities_of_another_recipe_are_not_used(saved, tmp_path):
    datasets.Dataset.from_list(ROWS["DPO"]).save_to_disk(tmp_path / "rows")
    for model in (theirs(saved), ours(saved), ours(saved, "mxfp4")):
        settings = {"rows": datasets.load_from_disk(tmp_path / "rows"), "precompute_ref_log_probs": True}
        assert gap(trainer_for("DPO", model, saved, tmp_path, mixin=False, max_steps=1, **settings)) < 1e-6
    older = trainer_for("DPO", model, saved, tmp_path, mixin=False, max_steps=1, **settings)
    delattr(older, moedist.hf.compat.REFERENCE_HASH)
    with pytest.warns(UserWarning, match="install TRL 1.21"):
        older.train()


def test_the_mixin_computes_one_expert_gradient_a_step(saved, tmp_path):
    next(moedist.expert_parameters(model := ours(saved))).register_hook((seen := []).append)
    trainer_for("GRPO", model, saved, tmp_path, max_steps=1, **IN_TWO).train()
    assert len(seen) == 1 and "generate" not in vars(model)
    with generating_together(model):
        model.generate = wrapper = partial(model.generate)  # as the trainer does under FSDP
    assert model.generate is wrapper


class CallsTools(trl.GRPOTrainer):
    """Stands in for completions that call tools twice on the second rank, and never on the first."""

    def _generate(self, prompts):
        self._tool_call_loop()
        return super()._generate(prompts)

    def _tool_call_loop(self):
        self.model.eval()
        for _ in range(2 * dist.get_rank()):
            self.rounds.append(self.model.generate(**PROMPT.to(BEST_DEVICE), **GREEDY))
        self.model.train()


PROMPT = transformers.BatchEncoding({"input_ids": torch.tensor([[20, 36]])})
GREEDY = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}


def _sharded(mesh, saved, folder):
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    as_under_torchrun()
    make, results = partial(trainer_for, saved=saved, folder=folder), {}

    def sharded(*args, **options):
        return moedist.hf.from_pretrained(saved, *args, mesh=mesh, **options)

    for method in ROWS:
        results[method] = outcome(make(method, sharded("bf16"), **IN_TWO))
        saving = {"folder": folder / method, "save_strategy": "steps", "save_steps": 1, "bf16": True}
        saving |= {"use_adaptive_entropy": True, "entropy_target": 100.0} if method == "GRPO" else {}
        straight, resumed = (make(method, sharded(), **saving) for _ in range(2))
        straight.train()
        results[f"{method} gap"] = 0 if method == "SFT" else gap(straight)
        resumed.train(resume_from_checkpoint=str(folder / method / "checkpoint-1"))
        results[f"{method} resumed"] = [
            {name: whole(each).detach() for name, each in trainer.model.named_parameters()}
            | {"entropy": torch.tensor(getattr(trainer, "entropy_coef", 0.0))}
            for trainer in (straight, resumed)
        ]
    # One process would sample other completions, so DDP with whole experts stands in for it.
    stock, lengths = make("GRPO", model := theirs(saved), mixin=False, **IN_TWO), []

    def generate(**given):
        lengths.append((ids := type(model).generate(model, **given)).shape[1])
        return ids

    model.generate = generate
    results["stock GRPO"], results["lengths"] = outcome(stock), lengths

    on_disk = datasets.load_from_disk(folder / "rows")  # where all ranks find TRL's cache
    late = make("DPO", saved, model_init_kwargs={"experts_implementation": "moedist"}, max_steps=1)
    moedist.shard_experts(late.model, mesh)
    synced = make("DPO", sharded(), extra={"ref_model": theirs(saved)}, sync_ref_model=True, ref_model_sync_steps=1,
                  ref_model_mixup_alpha=1.0)  # fmt: skip
    results["gaps"] = {
        "sharded after the constructor": gap(late),
        "a given reference": gap(synced),
        "after a sync": synced.state.log_history[1]["rewards/chosen"],
        "precomputed": gap(make("DPO", sharded(), rows=on_disk, precompute_ref_log_probs=True, max_steps=1)),
        "only adapters": gap(make("GRPO", moedist.add_adapters(sharded(frozen=True), 4), max_steps=1)),
    }
    tools = make("GRPO", sharded("bf16"), mixin=type("T", (moedist.hf.TrainerMixin, CallsTools), {}), max_steps=1)
    results["rounds"] = tools.rounds = []
    tools.train()

    (model := sharded()).register_forward_pre_hook(lambda *_: pytest.fail("it has started"))
    backwards = type("T", (trl.SFTTrainer, moedist.hf.TrainerMixin), {})
    for method, kind, strategy in (("SFT", backwards, "steps"), ("GRPO", False, "no")):
        with pytest.raises(ValueError, match=r"cannot (save|generate) .* sharded experts.*TrainerMixin, ThatClass"):
            make(method, model, mixin=kind, save_strategy=strategy).train()
    with pytest.raises(ValueError, match="continuous_batching cannot go with sharded experts"):
        make("GRPO", model, use_transformers_continuous_batching=True)
    return results


def test_sharded_experts_train_as_in_one_process_resume_and_have_an_exact_reference(saved, tmp_path):
    wants = {
        method: outcome(trainer_for(method, theirs(saved), saved, tmp_path, mixin=False, batch=4, **IN_TWO))
        for method in ("SFT", "DPO")
    }
    datasets.Dataset.from_list(ROWS["DPO"]).save_to_disk(tmp_path / "rows")
    ranks = on_ranks(2, _sharded, saved, tmp_path)
    assert ranks[0]["lengths"] != ranks[1]["lengths"] and ranks[0]["GRPO resumed"][0]["entropy"] > 0
    for results in ranks:
        for method, want in (wants | {"GRPO": results["stock GRPO"]}).items():
            assert_close(results[method], want)
            assert_same(*results[f"{method} resumed"])
            assert results[f"{method} gap"] == 0
        assert results["gaps"] == dict.fromkeys(results["gaps"], 0)
    alone = theirs(saved).generate(**PROMPT.to(BEST_DEVICE), **GREEDY).tolist()
    assert [[each.tolist() for each in results["rounds"]] for results in ranks] == [[], [alone] * 2]
    final = dict(theirs(tmp_path / "DPO" / "checkpoint-2").named_parameters())
    assert_same(final, {name: each for name, each in ranks[0]["DPO resumed"][0].items() if name != "entropy"})


def test_the_page_s_script_starts_without_divergence_and_saves(saved, tmp_path):
    script = (ROOT / "docs" / "frameworks.md").read_text().split("## TRL")[1].split("```python")[1].split("```")[0]
    script = re.sub(r'"ibm-granite/.*?"', repr(saved), script).replace('"run', f'"{tmp_path}/run')
    script = script.replace("max_steps=4, max_completion_length=16", "max_steps=2, max_completion_length=4")
    quiet = "import huggingface_hub.constants\nhuggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True\n"
    (tmp_path / "script.py").write_text(ON_ONE_GPU * GPU + quiet + script)
    first, *_, last = re.findall(r"'kl': '?([^,']+)", printed_by(2, tmp_path / "script.py"))
    assert float(first) == 0 < float(last)
    start, final = (expert_layers(ours(folder))[0] for folder in (saved, tmp_path / "run" / "final"))
    assert state_of(final).config == state_of(start).config and not final.down_proj.equal(start.down_proj)
