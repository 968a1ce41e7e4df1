"""Telling Accelerate and Lightning that they cannot save or clip sharded experts, on all ranks and before they train.

Both take a model under DDP for the same on all ranks, and save it from the first. Neither is imported here.
"""

import functools
import sys
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moedist.experts.state import expert_layers
from moedist.runtime import compat

TRAINER_ADVICE = (
    "use moedist.hf.Trainer, or for another trainer's class write `class Trainer(moedist.hf.TrainerMixin, ThatClass)`"
)
SAVING_ADVICE = "save moedist.TrainingState with torch.distributed.checkpoint, or call moedist.hf.save_pretrained"


def mesh_of(model: nn.Module) -> DeviceMesh | None:
    """The mesh over which `shard_experts` has sharded the model, or None. Experts that FSDP manages do not count."""
    held = (next(layer.parameters()) for layer in expert_layers(model) if not compat.is_managed_by_fsdp(layer))
    return next((each.device_mesh for each in held if isinstance(each, DTensor)), None)


def install() -> None:
    if accelerate := sys.modules.get("accelerate"):
        _guard_accelerator(accelerate.Accelerator)


@functools.cache
def _guard_accelerator(accelerator: Any) -> None:
    prepare, state_dict = accelerator.prepare_model, accelerator.get_state_dict

    @functools.wraps(prepare)
    def prepare_model(self: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not evaluation_mode and _replicates(self, model):
            raise ValueError(
                "Accelerate cannot prepare or save a model with sharded experts. In a loop of your own, call "
                "accelerator.prepare_model(model, evaluation_mode=True), put DistributedDataParallel around the "
                f"result, and {SAVING_ADVICE}. In place of transformers' Trainer, {TRAINER_ADVICE}"
            )
        return prepare(self, model, device_placement, evaluation_mode)

    @functools.wraps(state_dict)
    def get_state_dict(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """All ranks come here first in `save_state` and `save_model`."""
        if _replicates(self, model):
            raise ValueError(f"Accelerate would save only the first rank's experts; on all ranks, {SAVING_ADVICE}")
        return state_dict(self, model, *args, **kwargs)

    accelerator.prepare_model, accelerator.get_state_dict = prepare_model, get_state_dict


def _replicates(accelerator: Any, model: nn.Module) -> bool:
    return accelerator.distributed_type.startswith("MULTI_") and mesh_of(model) is not None


def check_under_ddp(model: Any) -> None:
    """Call this when DDP takes a model with sharded experts."""
    install()  # Accelerate may have been imported since `shard_experts`
    if not any(kind.__name__ == "LightningModule" for kind in type(model).__mro__):
        return
    trainer = compat.lightning_trainer(model)
    if trainer is None:
        return
    if trainer.checkpoint_callbacks:
        raise ValueError(
            "under DDP, Lightning's checkpoints would hold only the first rank's experts; use its "
            f"ModelParallelStrategy, or pass enable_checkpointing=False and no ModelCheckpoint, and {SAVING_ADVICE}"
        )
    if trainer.gradient_clip_val and type(model).configure_gradient_clipping.__module__.endswith("core.module"):
        raise ValueError(
            f"gradient_clip_val={trainer.gradient_clip_val} cannot clip sharded and plain gradients together; "
            "override configure_gradient_clipping, and call moedist.clip_grad_norm_ there"
        )
