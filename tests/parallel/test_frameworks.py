"""Sharded experts in Accelerate, Lightning and transformers' own `Trainer`: one process's result, or an early error."""

import importlib.util
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moedist
from tests.parallel.problems import whole
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, GPU, error, within

pytestmark = pytest.mark.slow
LOSES_EXPERTS = "checkpoints would hold only the first rank's experts"
X, MAX_NORM = torch.randn(8, 5, 32, generator=torch.Generator().manual_seed(0)), 1e-3


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), moedist.MoE(moedist.MoEConfig(32, 32, 4, 2, recipe="bf16"))).to(BEST_DEVICE)


def loss_of(model, x):
    return (model(x.to(BEST_DEVICE)) - x.to(BEST_DEVICE)).square().mean()


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)


def gradients(model):
    return [whole(each.grad).clone() for each in model.parameters()]


def assert_second_step_of_one_process(got):
    """Its clipped gradients depend on the first step, and so on what a checkpoint between the two has kept."""
    optimizer = adam(model := net())
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model, X).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM
        optimizer.step()
    assert max(error(each, want) for each, want in zip(got, gradients(model), strict=True)) < 1e-5


def as_under_torchrun():
    rank, count = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1")
    os.environ.setdefault("LOCAL_RANK", rank)


def _accelerate(mesh, folder):
    import accelerate
    import transformers

    from tests.hf.models import tiny, tokens

    as_under_torchrun()
    accelerator = accelerate.Accelerator(cpu=not GPU, gradient_accumulation_steps=2)
    moedist.shard_experts(model := net(), mesh)
    if GPU:
        wrapped = DistributedDataParallel(accelerator.prepare_model(model, evaluation_mode=True))
    else:
        with pytest.warns(UserWarning, match=r"cannot save sharded experts.*evaluation_mode=True"):
            wrapped = accelerator.prepare(model)
    optimizer, batches = accelerator.prepare(adam(model), torch.utils.data.DataLoader(X, batch_size=2))
    for x in (x for _ in range(2) for x in batches):
        with accelerator.accumulate(wrapped):
            accelerator.backward(loss_of(wrapped, x))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                result = gradients(model)
            optimizer.step()
            optimizer.zero_grad()
    for save in (accelerator.save_state, partial(accelerator.save_model, wrapped)):
        with pytest.raises(ValueError, match=r"only the first rank's experts.*TrainingState"):
            save(folder)
    assert not os.listdir(folder)
    assert accelerator.get_state_dict(wrapped).keys() == model.state_dict().keys()

    moedist.hf.convert(converted := tiny())
    moedist.shard_experts(converted, mesh)
    with pytest.raises(ValueError, match=r"call moedist\.hf\.save_pretrained"):
        converted.save_pretrained(folder)

    def trainer(model, **settings):
        arguments = transformers.TrainingArguments(folder, use_cpu=not GPU, report_to=[], max_steps=1, **settings)
        rows = [{"input_ids": row, "labels": row} for row in tokens().cpu()]
        return transformers.Trainer(model, arguments, train_dataset=rows)

    for each, strategy, resume in ((converted, "steps", None), (model, "steps", None), (converted, "no", folder)):
        with pytest.raises(ValueError, match=r"cannot save or resume.*use moedist\.hf\.Trainer"):
            trainer(each, save_strategy=strategy).train(resume)
    if not GPU:  # where Accelerate refuses DTensors
        moedist.hf.convert(unsharded := tiny(), "bf16")
        moedist.set_recipe(converted, "bf16")
        for each in (converted, unsharded):
            trainer(each, save_strategy="no", optim="sgd", learning_rate=1, max_grad_norm=0.1).train()
        assert within(1e-5, [whole(each) for each in converted.parameters()], unsharded.parameters())
        assert error(unsharded.lm_head.weight, tiny().lm_head.weight) > 1e-3
        if peft := importlib.util.find_spec("peft") and importlib.import_module("peft"):
            trainer(peft.get_peft_model(converted, peft.LoraConfig(target_modules=["q_proj"]))).train()
            dist.barrier()
            assert os.path.exists(f"{folder}/checkpoint-1/adapter_model.safetensors")
    return result


def test_accelerate_trains_as_one_process_and_what_cannot_save_shards_says_so_on_all_ranks(tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("transformers")
    for got in on_ranks(2, _accelerate, str(tmp_path)):
        assert_second_step_of_one_process(got)


def in_fsdp(model, mesh):
    moedist.shard_experts(model, mesh["data_parallel"])
    return fully_shard(model, mesh=mesh["data_parallel"], ignored_params=set(moedist.expert_parameters(model)))


def _lightning(mesh, folder):
    import lightning

    as_under_torchrun()
    os.environ.update(GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.net = net()
            in_fsdp(self.net, self.device_mesh) if self.device_mesh else moedist.shard_experts(self.net, mesh)

        def training_step(self, x):
            return loss_of(self.net, x)

        def configure_optimizers(self):
            return adam(self)

    class Untrained(Module):
        def configure_model(self):
            super().configure_model()
            self.net[1].experts.requires_grad_(False)

    class Clipping(Module):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            if self.device_mesh:
                super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
            else:
                moedist.clip_grad_norm_(self.parameters(), gradient_clip_val)
            self.seen = gradients(self)

    def fit(module, strategy, epochs=2, resume=None, **options):
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": MAX_NORM, "default_root_dir": folder}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=epochs, **options)
        trainer.fit(module, torch.utils.data.DataLoader(X, batch_size=2), ckpt_path=resume)
        return module

    def with_fabric(strategy):
        (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
        for step in range(2):
            if strategy == "ddp" and not step:
                moedist.shard_experts(model := net(), mesh)
                with pytest.warns(UserWarning, match=LOSES_EXPERTS):
                    model, optimizer = fabric.setup(model, adam(model))
                with pytest.raises(ValueError, match=LOSES_EXPERTS):
                    fabric.save(f"{folder}/lost", {"model": model})
                fabric.save(f"{folder}/plain", {"model": net()})
            elif strategy != "ddp":
                optimizer = fabric.setup_optimizers(adam(model := fabric.setup_module(net())))
                if step:
                    fabric.load(f"{folder}/fabric", {"model": model, "optimizer": optimizer})
            optimizer.zero_grad()
            fabric.backward(loss_of(model, X[dist.get_rank() :: 2]))
            moedist.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            if strategy != "ddp" and not step:
                fabric.save(f"{folder}/fabric", {"model": model, "optimizer": optimizer})
        return gradients(model)

    with pytest.raises(ValueError, match=LOSES_EXPERTS):
        fit(Clipping(), "ddp", logger=False)
    with pytest.raises(ValueError, match="override configure_gradient_clipping"):
        fit(Module(), "ddp", logger=False, enable_checkpointing=False)
    trainer = fit(Untrained(), "ddp", 1, logger=False, enable_checkpointing=False).trainer
    with pytest.raises(ValueError, match=LOSES_EXPERTS):
        trainer.save_checkpoint(f"{folder}/lost")
    parallel = partial(lightning.pytorch.strategies.ModelParallelStrategy, 2, 1)
    checkpoint = fit(Clipping(), parallel(), 1, logger=False).trainer.checkpoint_callback.best_model_path
    return [
        fit(Clipping(), "ddp", logger=False, enable_checkpointing=False).seen,
        fit(Clipping(), parallel(), resume=checkpoint, logger=False).seen,
        with_fabric("ddp"),
        with_fabric(lightning.fabric.strategies.ModelParallelStrategy(in_fsdp, 2, 1)),
    ]


@pytest.mark.skipif(GPU, reason="Lightning wants a GPU for each rank")
def test_lightning_trains_and_resumes_as_one_process_or_refuses_before_it_starts(tmp_path):
    pytest.importorskip("lightning")
    for results in on_ranks(2, _lightning, str(tmp_path)):
        for got in results:
            assert_second_step_of_one_process(got)
