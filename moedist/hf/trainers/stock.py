"""What any `Trainer` of transformers or TRL does differently for a model with our experts.

`hf/patches.py` puts these functions around its methods.
"""

import warnings
from collections.abc import Callable
from typing import Any

import transformers

from moedist.experts.state import expert_layers
from moedist.hf import compat
from moedist.hf.adapters import training as adapter_training
from moedist.hf.trainers.reference import is_from_trl, match_reference
from moedist.parallel import frameworks


def train(trainer: Any, call: Callable[[], Any], given: dict[str, Any]) -> Any:
    """Refuse what would fail after the first step, and give the reference model the policy's recipes."""
    if type(trainer).save_model is transformers.Trainer.save_model and not trainer.is_fsdp_enabled:
        _check_shards(trainer, bool(given.get("resume_from_checkpoint")))
    if is_from_trl(type(trainer)):  # the policy may have changed since the constructor
        match_reference(trainer.model, getattr(trainer, "ref_model", None))
        _check_cache(trainer)
    adapter_training.check_start(trainer)
    return call()


def _check_cache(trainer: Any) -> None:
    """Warn if TRL is so old that the recipe cannot be added to the hash of its cached log-probabilities."""
    caches = getattr(trainer.args, "precompute_ref_log_probs", False)
    if caches and expert_layers(trainer.model) and compat.REFERENCE_HASH not in vars(trainer):
        warnings.warn(
            "this TRL may have taken the reference's log-probabilities from the cache of a run with another recipe; "
            "install TRL 1.21 or later, or leave out precompute_ref_log_probs",
            stacklevel=2,
        )


def _check_shards(trainer: Any, resumes: bool) -> None:
    """Raise if a trainer without `TrainerMixin` would save, resume or generate with shards. It can train them."""
    model, name = trainer.model, type(trainer).__name__
    if frameworks.mesh_of(model) is None:
        return
    frameworks.install()
    stores_shards = frameworks.trains_shards(model) or not getattr(model, "peft_config", None)
    if stores_shards and (resumes or trainer.args.save_strategy != "no"):
        raise ValueError(f"{name} cannot save or resume sharded experts; {frameworks.TRAINER_ADVICE}")
    if hasattr(trainer.args, "num_generations"):  # as in GRPO, whose ranks would stop at different tokens
        raise ValueError(f"{name} cannot generate with sharded experts; {frameworks.TRAINER_ADVICE}")


def load_optimizer(trainer: Any, call: Callable[[], Any], given: dict[str, Any]) -> None:
    """Let `TrainerMixin` load a sharded optimizer in the stock method's place, beneath all subclasses' overrides."""
    if not (hasattr(trainer, "_load_sharded_optimizer") and trainer._load_sharded_optimizer(given["checkpoint"])):
        call()
