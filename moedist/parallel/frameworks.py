"""Telling Accelerate and Lightning that they cannot save or clip sharded experts, on all ranks and before they train.

Both take a model under DDP for the same on all ranks, and save it from the first. Neither is imported here.
"""

import functools
import sys
import warnings
from typing import Any, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moedist.experts.state import expert_layers
from moedist.runtime import compat

LIGHTNING_PACKAGES = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
TRAINER_ADVICE = (
    "use moedist.hf.Trainer, or for another trainer's class write `class Trainer(moedist.hf.TrainerMixin, ThatClass)`"
)
SAVING_ADVICE = "save moedist.TrainingState with torch.distributed.checkpoint, or call moedist.hf.save_pretrained"
LIGHTNING_LOSES_EXPERTS = (
    "under DDP, Lightning's checkpoints would hold only the first rank's experts; use its ModelParallelStrategy, or "
    f"on all ranks {SAVING_ADVICE}"
)


def mesh_of(model: nn.Module) -> DeviceMesh | None:
    """Return the mesh over which `shard_experts` has sharded the model, or None. Experts under FSDP do not count."""
    held = (next(layer.parameters()) for layer in expert_layers(model) if not compat.is_managed_by_fsdp(layer))
    return next((each.device_mesh for each in held if isinstance(each, DTensor)), None)


def trains_shards(model: nn.Module) -> bool:
    return any(isinstance(each, DTensor) and each.requires_grad for each in model.parameters())


def install() -> None:
    if accelerate := sys.modules.get("accelerate"):
        _guard_accelerator(accelerate.Accelerator)
    for package in LIGHTNING_PACKAGES:
        if strategies := sys.modules.get(f"{package}.strategies"):
            _guard_lightning(strategies.DDPStrategy)


@functools.cache
def _guard_accelerator(accelerator: Any) -> None:
    prepare, state, one_model = accelerator.prepare_model, accelerator.save_state, accelerator.save_model

    @functools.wraps(prepare)
    def prepare_model(self: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not evaluation_mode and _replicates(self, model):
            warnings.warn(
                f"Accelerate and transformers' own Trainer cannot save sharded experts; on all ranks, {SAVING_ADVICE}. "
                "On GPUs they refuse the model too. In a loop of your own, put DistributedDataParallel around "
                f"accelerator.prepare_model(model, evaluation_mode=True). In place of the Trainer, {TRAINER_ADVICE}",
                stacklevel=2,
            )
        return prepare(self, model, device_placement, evaluation_mode)

    @functools.wraps(state)
    def save_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        _check_savable(self, compat.prepared_models(self))
        return state(self, *args, **kwargs)

    @functools.wraps(one_model)
    def save_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        _check_savable(self, [model])
        return one_model(self, model, *args, **kwargs)

    accelerator.prepare_model, accelerator.save_state, accelerator.save_model = prepare_model, save_state, save_model


def _check_savable(accelerator: Any, models: list[nn.Module]) -> None:
    if any(_replicates(accelerator, model) for model in models):
        raise ValueError(f"Accelerate would save only the first rank's experts; on all ranks, {SAVING_ADVICE}")


def _replicates(accelerator: Any, model: nn.Module) -> bool:
    return accelerator.distributed_type.startswith("MULTI_") and mesh_of(model) is not None


@functools.cache
def _guard_lightning(strategy: Any) -> None:
    save, setup = strategy.save_checkpoint, getattr(strategy, "setup_module", None)  # only Fabric's has the latter

    @functools.wraps(save)
    def save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A filter may leave out the experts.
        stored = () if kwargs.get("filter") else compat.tree_leaves((args, kwargs))
        if self.world_size > 1 and any(map(_is_sharded, stored)):
            raise ValueError(LIGHTNING_LOSES_EXPERTS)
        return save(self, *args, **kwargs)

    def setup_module(self: Any, module: nn.Module) -> Any:
        if self.world_size > 1 and _is_sharded(module):
            warnings.warn(LIGHTNING_LOSES_EXPERTS, stacklevel=3)
        return cast(Any, setup)(self, module)

    strategy.save_checkpoint = save_checkpoint
    if setup is not None:
        strategy.setup_module = setup_module


def _is_sharded(value: object) -> bool:
    if isinstance(value, DTensor):
        return any(placement.is_shard() for placement in value.placements)
    return isinstance(value, nn.Module) and mesh_of(value) is not None


def check_under_ddp(model: Any) -> None:
    """Raise if Lightning would save or clip the shards wrongly. Call this when DDP takes a model that has some."""
    install()  # either library may have been imported since `shard_experts`
    if not any(kind.__name__ == "LightningModule" for kind in type(model).__mro__):
        return
    trainer = compat.lightning_trainer(model)
    if trainer is None:
        return
    if trainer.checkpoint_callbacks and not _overrides(model, "on_save_checkpoint"):
        raise ValueError(f"{LIGHTNING_LOSES_EXPERTS}, with enable_checkpointing=False and no ModelCheckpoint")
    if trainer.gradient_clip_val and trains_shards(model) and not _overrides(model, "configure_gradient_clipping"):
        raise ValueError(
            f"gradient_clip_val={trainer.gradient_clip_val} cannot clip sharded and plain gradients together; "
            "override configure_gradient_clipping, and call moedist.clip_grad_norm_ there"
        )


def _overrides(model: Any, hook: str) -> bool:
    return getattr(type(model), hook).__module__.partition(".")[0] not in ("lightning", "pytorch_lightning")
