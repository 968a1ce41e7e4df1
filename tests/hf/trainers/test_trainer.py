"""transformers' `Trainer` on a converted model, and ours on a sharded one."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock

import moedist
from tests.hf.models import tiny, tokens, transformers
from tests.hf.test_checkpoints import assert_same
from tests.hf.test_convert import assert_close
from tests.parallel.problems import grid, whole
from tests.ranks import on_ranks
from tests.sides import GPU

pytest.importorskip("accelerate")
LOCK = pytest.importorskip("moedist.hf.checkpoint.staging").LOCK
ROWS = [{"input_ids": row, "labels": row} for row in tokens(rows=8, device="cpu")]


def train(kind, model, folder, batch, resume=None, **settings):
    settings = {"max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "logging_steps": 1} | settings
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "no", "max_grad_norm": 0.5} | settings
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=batch, use_cpu=not GPU, report_to=[], disable_tqdm=True, **settings
    )
    trainer = kind(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)
    trainer.train(resume_from_checkpoint=resume)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    curves = {name: torch.tensor([entry[name] for entry in logs]) for name in ("loss", "grad_norm")}
    return curves | {name: whole(value).detach() for name, value in model.named_parameters()}


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def test_the_stock_trainer(tmp_path):
    model = tiny("qwen3_moe")
    moedist.hf.convert(model, "bf16")
    want = train(transformers.Trainer, tiny("qwen3_moe"), tmp_path, 4)
    assert_close(train(transformers.Trainer, model, tmp_path, 4), want)

    moedist.hf.convert(model := tiny("qwen3_moe"))
    settings = {"bf16": True, "gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 4}
    losses = train(transformers.Trainer, model, tmp_path, 4, **settings)["loss"]
    assert losses[-1] < 0.8 * losses[0]
    assert_same(type(model).from_pretrained(tmp_path / "checkpoint-4").state_dict(), model.state_dict())


class StopsWithinAStep(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2


@pytest.mark.parametrize("stops", [False, True])
def test_ours_computes_one_expert_gradient_a_step_also_for_an_epoch_s_short_last_one(stops, tmp_path):
    def with_callbacks(kind):
        return partial(kind, callbacks=[StopsWithinAStep()] * stops)

    want = train(with_callbacks(transformers.Trainer), tiny("gpt_oss"), tmp_path, 1, gradient_accumulation_steps=3)
    moedist.hf.convert(model := tiny("gpt_oss"), "bf16")
    next(moedist.expert_parameters(model)).register_hook((seen := []).append)
    assert_close(
        train(
            with_callbacks(partial(moedist.hf.Trainer, accumulate=stops or None)),
            model,
            tmp_path,
            1,
            gradient_accumulation_steps=3,
        ),
        want,
    )
    assert len(seen) == (2 if stops else 4)
    assert all(parameter.grad is None for parameter in model.parameters())


class OwnStep(moedist.hf.Trainer):
    def training_step(self, *args):
        return super().training_step(*args)


@pytest.mark.parametrize(
    "kind",
    [partial(moedist.hf.Trainer, accumulate=False), partial(moedist.hf.Trainer, callbacks=[StopsWithinAStep]), OwnStep],
)
def test_ours_gives_each_micro_batch_s_gradient_where_it_may_be_read(kind, tmp_path):
    moedist.hf.convert(model := tiny("mixtral"))
    next(moedist.expert_parameters(model)).register_hook((seen := []).append)
    train(kind, model, tmp_path, 4, max_steps=1)
    assert len(seen) == 2


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_ours_resumes_with_the_experts_whose_names_differ_on_disk(family, tmp_path):
    runs = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        moedist.hf.convert(model := tiny(family))
        runs.append(train(moedist.hf.Trainer, model, tmp_path, 4, resume, save_strategy="steps", save_steps=2))
    assert_same(*runs)


def test_ours_waits_for_the_folder_s_lock_and_replaces_the_whole_checkpoint(tmp_path):
    moedist.hf.convert(model := tiny("qwen3_moe"))
    moedist.hf.save_pretrained(model, tmp_path, "modelopt")
    trainer = moedist.hf.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=not GPU, report_to=[]))
    with ThreadPoolExecutor() as threads:
        with FileLock(tmp_path / LOCK):
            saving = threads.submit(trainer.save_model)
            with pytest.raises(TimeoutError):
                saving.result(0.5)
        saving.result()
    files = {"config.json", "generation_config.json", "model.safetensors", "training_args.bin", LOCK}
    assert {path.name for path in tmp_path.iterdir()} == files
    assert_same(moedist.hf.from_pretrained(tmp_path, device=model.device).state_dict(), model.state_dict())


def _sharded(mesh, folder, lora):
    rank, count = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1")
    os.environ.setdefault("LOCAL_RANK", rank)

    def run(recipe="bf16", **settings):
        model = tiny("gpt_oss" if recipe == "bf16" else "mixtral")
        moedist.hf.convert(model, recipe)
        moedist.shard_experts(model, mesh if count == "2" else grid())
        model = with_lora(model) if lora else model
        return train(moedist.hf.Trainer, model, folder, 4 // int(count), **settings)

    with pytest.raises(ValueError, match="adafactor' cannot go with sharded experts"):
        run(optim="adafactor")
    saving = {"recipe": "nvfp4", "save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    saving |= {"bf16": True, "gradient_checkpointing": True, "load_best_model_at_end": True}
    return run(), run(**saving), run(resume=str(folder / "checkpoint-2"), **saving)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "lora"), [(2, False), (4, False), (2, True)])
def test_sharded_experts_train_as_in_one_process_and_resume(count, lora, tmp_path):
    model = with_lora(tiny("gpt_oss")) if lora else tiny("gpt_oss")
    want = train(transformers.Trainer, model, tmp_path, 4)
    for exact, straight, resumed in on_ranks(count, _sharded, tmp_path, lora):
        assert_close(exact, want)
        if count == 2:
            assert_same(resumed, straight)
        assert_close(resumed, straight, 1e-6)  # a new DDP has other buckets, and sums four ranks in another order
    if not lora:
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
        assert_same(dict(saved.named_parameters()), {n: v for n, v in resumed.items() if "." in n})
