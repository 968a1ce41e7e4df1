"""What transformers' `Trainer` and its subclasses, such as TRL's, need for a converted model, sharded or not.

The stock one leaves DDP to accelerate, which refuses DTensors on GPUs, and saves from rank 0 alone. It also resumes
without mapping a checkpoint's names to the model's, and so loses the experts of most models.
"""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer import SCHEDULER_NAME

from moedist.experts.shared import all_expert_layers
from moedist.experts.state import check_not_frozen, expert_layers, state_of, stored_tensors
from moedist.hf import patches
from moedist.hf.adapters.loading import load_adapters
from moedist.hf.adapters.parts import has_own_adapters
from moedist.hf.adapters.saving import save_adapters
from moedist.hf.adapters.training import saves_adapters
from moedist.hf.checkpoint.staging import replacing
from moedist.hf.conversion import ConvertedState
from moedist.hf.export.plain_layout import correct_config
from moedist.hf.load import load_into
from moedist.hf.loading.unused import unused_tensors
from moedist.hf.save import save_pretrained
from moedist.hf.trainers.generation import generating_together, serve_peers
from moedist.hf.trainers.reference import copying_policy, is_from_trl
from moedist.model.accumulation import summing
from moedist.parallel import clip_grad_norm_, expert_parameters, no_sync
from moedist.parallel.frameworks import mesh_of
from moedist.parallel.optimizer_states import OptimizerStates
from moedist.runtime.wrappers import unwrapped

OPTIMIZER_FOLDER = "optimizer"
# A `training_step` of these packages reads no gradients.
KNOWN_STEPS = ("moedist", "transformers", "trl")

patches.install(trainer=True)

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class _WithoutDdp(nn.Module):
    """Stands in for DDP if only sharded experts are trained, since accelerate would put DDP around a bare model."""

    def __init__(self, module: nn.Module):
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return no_sync(self.module)

    def __getattr__(self, name: str) -> Any:
        """accelerate does not know this wrapper, so a trainer that asks for the bare model gets it too."""
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)


class _StoredOptimizer:
    """One optimizer's state, in the form that `torch.distributed.checkpoint` saves and loads."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer):
        self._states = OptimizerStates([model], [optimizer], flashoptim_format=True)

    def state_dict(self) -> dict[str, Any]:
        optimizers, record = self._states.state_dict()
        return {"optimizers": optimizers, "unstepped": (record,)}  # a tuple is stored as one value

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states.load_state_dict(state["optimizers"], state["unstepped"])


class TrainerMixin(_Base):
    """Fits a subclass of transformers' `Trainer` to converted models. With shards, all ranks must see one `output_dir`.

        class DPOTrainer(moedist.hf.TrainerMixin, trl.DPOTrainer):
            pass

    A step's micro-batches run inside `moedist.accumulate`, unless `accumulate` is False. By default they do not if a
    subclass or a callback has code that may read the gradients between them.
    """

    model: Any

    def __init__(self, *args: Any, accumulate: bool | None = None, **kwargs: Any):
        self._accumulates_experts = accumulate
        self._experts_step: contextlib.ExitStack | None = None
        with copying_policy(self):
            super().__init__(*args, **kwargs)
        if self._sharded:
            self._check_options()

    def _check_options(self) -> None:
        unsupported = {
            "fsdp": self.is_fsdp_enabled,
            "deepspeed": self.is_deepspeed_enabled,
            "fp16": self.args.fp16,
            "optim='adafactor'": self.args.optim == "adafactor" and self.optimizer is None,
        }
        # vLLM would be sent one rank's experts, and continuous batching runs no fixed number of forwards.
        for name in ("use_vllm", "use_transformers_continuous_batching"):
            unsupported[name] = getattr(self.args, name, False)
        if names := [name for name, used in unsupported.items() if used]:
            raise ValueError(f"{names[0]} cannot go with sharded experts in a Trainer; leave it off")
        if getattr(self, "tools", None) and is_from_trl(type(self), before=TrainerMixin):
            raise ValueError(f"with tools, moedist.hf.TrainerMixin must be the first base of {type(self).__name__}")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if mesh_of(self.model) is not None:  # they may have been sharded since the constructor
            self._check_options()
        if self._whole_model and self.args.save_strategy != "no":
            check_not_frozen(
                self.model, "checkpoints cannot hold it, so call moedist.add_adapters or use save_strategy='no'"
            )
        try:
            with generating_together(self.model):
                return super().train(*args, **kwargs)
        finally:
            if self._experts_step is not None:  # the run has stopped in the middle of a step
                self.model.zero_grad()
                self._end_experts_step()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with generating_together(self.model):
            return super().evaluation_loop(*args, **kwargs)

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Wait for the other ranks, since in GRPO each generates for as long as its own completions call tools."""
        result = super()._tool_call_loop(*args, **kwargs)  # type: ignore[misc]
        serve_peers(self.model)
        return result

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        last = self.accelerator.sync_gradients
        if self._experts_step is None and not last and self._can_postpone_gradients:
            # Operands of experts that are not trained would take memory that no gradient gives back.
            layers = all_expert_layers(self.model).items()
            trained = {
                layer: state
                for layer, state in layers
                if not state.frozen and any(each.requires_grad for each in stored_tensors(layer))
            }
            self._experts_step = contextlib.ExitStack()
            self._experts_step.enter_context(summing(model, trained, self.current_gradient_accumulation_steps))
        loss = super().training_step(model, *args, **kwargs)
        if last:
            self._end_experts_step()
        return loss

    def _end_experts_step(self) -> None:
        step, self._experts_step = self._experts_step, None
        if step is not None:
            step.close()

    @property
    def _can_postpone_gradients(self) -> bool:
        """Whether the weight gradients may wait for a step's last micro-batch, since nothing reads them sooner."""
        each_batch = self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        in_backward = "lomo" in self.args.optim or self.args.optim.endswith("layerwise")
        idle = transformers.TrainerCallback.on_substep_end
        steps = [vars(each)["training_step"] for each in (self, *type(self).__mro__) if "training_step" in vars(each)]
        watched = any(getattr(step, "__module__", "").partition(".")[0] not in KNOWN_STEPS for step in steps) or any(
            getattr(type(callback), "on_substep_end", None) is not idle for callback in self.callback_handler.callbacks
        )
        wanted = not watched if self._accumulates_experts is None else self._accumulates_experts
        return wanted and not (each_batch or in_backward or self.is_deepspeed_enabled or self.args.n_gpu > 1)

    @property
    def _sharded(self) -> bool:
        return any(isinstance(parameter, DTensor) for parameter in expert_parameters(self.model))

    @property
    def _adapters_only(self) -> bool:
        return saves_adapters(self)

    @property
    def _whole_model(self) -> bool:
        """Whether a checkpoint is a converted model's weights, and not adapters or another library's shards."""
        adapters = getattr(self.model, "peft_config", None) or has_own_adapters(self.model)
        others = adapters or self.is_fsdp_enabled or self.is_deepspeed_enabled
        return not others and any(isinstance(state_of(layer), ConvertedState) for layer in expert_layers(self.model))

    @property
    def _saves_with_transformers(self) -> bool:
        """Whether the stock `save_model` writes a config and all weights. A subclass's `_save` may write anything."""
        stock = getattr(self._save, "__func__", None) is transformers.Trainer._save
        return stock and isinstance(unwrapped(self.model), transformers.PreTrainedModel)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if not self._sharded or not training or isinstance(model, (DistributedDataParallel, _WithoutDdp)):
            return super()._wrap_model(model, training, dataloader)
        prepared = self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)  # autocast
        if all(isinstance(each, DTensor) for each in model.parameters() if each.requires_grad):
            return _WithoutDdp(prepared)
        handler = self.accelerator.ddp_handler
        return DistributedDataParallel(prepared, **(handler.to_kwargs() if handler else {}))

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        if not self._sharded:
            return super()._clip_grad_norm(model)
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if self._sharded and grad_norm is None:
            grad_norm = clip_grad_norm_(model.parameters(), float("inf"))
        return super()._get_grad_norm(model, grad_norm)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._whole_model and not self._adapters_only:
            return super().save_model(output_dir, _internal_call)
        folder = Path(output_dir or str(self.args.output_dir))
        with_unused = self._whole_model and unused_tensors(self.model) and self.is_world_process_zero()
        if self._sharded or with_unused or (self._adapters_only and self.is_world_process_zero()):
            (save_adapters if self._adapters_only else save_pretrained)(self.model, folder)
            if self.args.should_save:
                torch.save(self.args, folder / transformers.trainer.TRAINING_ARGS_NAME)
                processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
        elif self._whole_model and self.args.should_save and self._saves_with_transformers:
            with replacing(folder) as staging:
                super().save_model(str(staging), _internal_call=True)
                correct_config(self.model, staging)
        else:
            super().save_model(output_dir, _internal_call=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._load_own(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_own(str(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _load_own(self, checkpoint: str) -> bool:
        """Load a checkpoint of the kinds that `save_model` writes itself, and return whether it is one."""
        if own := self._adapters_only or self._whole_model:
            (load_adapters if self._adapters_only else load_into)(self.model, Path(checkpoint))
        return own

    def _optimizer_states(self) -> dict[str, Any]:
        optimizer: Any = self.optimizer
        return {"optimizer": _StoredOptimizer(self.model, getattr(optimizer, "optimizer", optimizer))}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._sharded:
            return super()._save_optimizer_and_scheduler(output_dir)
        dcp.save(self._optimizer_states(), checkpoint_id=Path(output_dir, OPTIMIZER_FOLDER))
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_sharded_optimizer(self, checkpoint: str | None) -> bool:
        """Load a sharded optimizer's state, and return whether there is one to load.

        This is no override of the stock method, because that would skip what TRL's GRPO adds to it.
        """
        if not self._sharded or checkpoint is None:
            return False
        if not Path(checkpoint, OPTIMIZER_FOLDER).is_dir():
            raise ValueError(
                f"{checkpoint} has no state of a sharded optimizer; resume from a checkpoint that this Trainer wrote "
                "with sharded experts and without save_only_model, or start anew with moedist.hf.from_pretrained"
            )
        dcp.load(self._optimizer_states(), checkpoint_id=Path(checkpoint, OPTIMIZER_FOLDER))
        assert self.lr_scheduler is not None
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        return True


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' `Trainer` with the `TrainerMixin`."""
