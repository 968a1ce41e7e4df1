"""Runs of torchtitan's own trainer on its debug models, in new processes."""

import contextlib
import functools
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import FirstFitPackingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.activation_remat import DefaultActivationRematConfig, FullActivationRematConfig
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import UlyssesVarlenInnerAttention
from torchtitan.models.common.aux_loss import AuxLoss
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel, deepseek_v3_debugmodel_mtp
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

import moedist

OVERRIDE = "moedist.titan.experts"
# Each debug model, and how many of its first layers are kept. DeepSeek's first has no experts.
MODELS = {"qwen3": (qwen3_moe_debug, 1), "deepseek": (deepseek_v3_debugmodel, 3)}
MODELS["deepseek-mtp"] = deepseek_v3_debugmodel_mtp, 2
REMAT = {"default": DefaultActivationRematConfig, "full": FullActivationRematConfig, "none": lambda: None}
LENGTH, TOKENS = 32, 64  # of a sequence, and of a rank's micro-batch


@dataclass(frozen=True)
class Case:
    """A debug model, with a degree for each kind of parallelism. FSDP takes the ranks that are left.

    padded: whether each document is whole, with padding after it.
    """

    model: str
    ranks: int = 2
    ep: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    replicas: int = 1
    sp: bool = True
    dtype: str = "float32"
    remat: str = "default"
    micro_batches: int = 1
    padded: bool = False
    typechecked: bool = False
    steps: int = 3

    def __str__(self) -> str:
        plain = vars(Case(self.model, 0))
        return " ".join([self.model, *(f"{key}={value}" for key, value in vars(self).items() if value != plain[key])])

    def config(self, **options: Any) -> Any:
        """The trainer's config. With `options`, those of the override, it has moedist's experts."""
        config = self.unseeded()
        config.checkpointer = CheckpointManager.Config(initial_load_path=seed_checkpoint(self.model), load_only=True)
        config.override.imports = [(OVERRIDE, options)] if options else []
        return config

    def unseeded(self) -> Any:
        parallelism = ParallelismConfig(
            expert_parallel_degree=self.ep, tensor_parallel_degree=self.tp, context_parallel_degree=self.cp,
            pipeline_parallel_degree=self.pp, num_pp_microbatches=self.pp, enable_sequence_parallel=self.sp,
            data_parallel_replicate_degree=self.replicas,
        )  # fmt: skip
        recipe, layers = MODELS[self.model]
        with mock.patch("torchtitan.trainer.validate_model_training_config"):  # the trainer does so again
            config = recipe(LENGTH, parallelism=parallelism)
        del config.model.layers[layers:]
        if self.cp > 1:
            ContextParallelTransform(inner_attention_map={VarlenInnerAttention: UlyssesVarlenInnerAttention}).transform(
                config.model
            )
        if self.padded:
            config.dataloader.dataset = FirstFitPackingConfig(dataset=config.dataloader.dataset.dataset)
        if self.typechecked:
            config.debug.spmd_typechecking, config.model.local_compile_regions = True, []
        training, streams = config.training, self.ranks // (self.tp * self.cp)
        training.steps, training.mixed_precision_param = self.steps, self.dtype
        training.num_tokens_per_microbatch_per_dp_rank = TOKENS
        training.num_tokens_per_train_step = TOKENS * streams * self.micro_batches
        config.activation_remat, config.debug.seed = REMAT[self.remat](), 0
        return config


@dataclass
class Result:
    """A run's metrics by step, its first step's gradients before clipping, and its last biases.

    The tensors are those of all ranks, by rank and name. The bytes are those of the first rank.
    """

    metrics: dict[str, list[float]] = field(default_factory=lambda: {"loss": [], "norm": [], "aux loss": []})
    gradients: dict[str, Tensor] = field(default_factory=dict)
    biases: dict[str, Tensor] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    bytes_sent: int = 0


def _trained(trainer: Any, rank: int) -> Result:
    result, engine, step = Result(bytes_sent=-moedist.comm.bytes_sent()), trainer.engine, trainer.engine.optim_step

    def keep_gradients() -> Tensor:
        for part in engine.model_parts if not result.gradients else ():
            result.gradients |= {f"{rank} {name}": p.grad.to_local().clone() for name, p in part.named_parameters()}
        return step()

    def log(_: int, loss: float, __: float, norm: float, extra_metrics: dict[str, float]) -> None:
        result.metrics["loss"].append(loss)
        result.metrics["norm"].append(norm)
        result.metrics["aux loss"] += [value for name, value in extra_metrics.items() if "loss" in name]

    engine.optim_step, trainer.metrics_processor.log = keep_gradients, log
    if trainer.config.training.mixed_precision_param == "float32":  # torchtitan's experts would still round to bf16
        mock.patch.object(Tensor, "bfloat16", lambda tensor: tensor).start()
    trainer.train()
    state = {f"{rank} {name}": value for part in engine.model_parts for name, value in part.state_dict().items()}
    result.names, result.biases = list(state), {name: state[name].clone() for name in state if "expert_bias" in name}
    result.bytes_sent += moedist.comm.bytes_sent()
    return result


def _on_rank(rank: int, ranks: int, configs: tuple[Any, ...], folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    results = []
    for config in configs:
        AuxLoss._group_counts.clear()  # it counts the layers of every model that the process has built
        with contextlib.closing(config.build()) as trainer:
            if config.create_seed_checkpoint:
                trainer.engine.save_checkpoint(last_step=True)
            results.append(Result() if config.create_seed_checkpoint else _trained(trainer, rank))
        # DTensor's caches hold these meshes, and FSDP would refuse them beside new ones.
        mock.patch.object(ParallelismContext, "from_config", return_value=trainer.engine.parallelism_context).start()
    torch.save(results, folder / str(rank))
    dist.barrier()
    dist.destroy_process_group()


def train(ranks: int, *configs: Any) -> list[Result]:
    """Runs with the same parallelism. The ranks are forked, since importing torchtitan takes longer than a run."""
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.start_processes(_on_rank, (ranks, configs, Path(name)), ranks, start_method="fork")
        by_rank = [torch.load(Path(name, str(rank)), weights_only=False) for rank in range(ranks)]
    for first, *others in zip(*by_rank, strict=True):
        for other in others:
            first.metrics, first.names = other.metrics, first.names + other.names  # a last stage has the loss
            first.gradients, first.biases = first.gradients | other.gradients, first.biases | other.biases
    return by_rank[0]


@functools.cache
def seed_checkpoint(model: str) -> str:
    """Initial weights, written with torchtitan's own experts.

    Without them every CPU rank would draw the same shard, and a token sent to the wrong one would go unnoticed.
    """
    config = Case(model, 1).unseeded()
    config.create_seed_checkpoint, config.dump_folder = True, f"seeds/{model}"
    config.checkpointer = CheckpointManager.Config()
    train(1, config)
    return str(Path(config.dump_folder, "checkpoint", "step-0").resolve())
