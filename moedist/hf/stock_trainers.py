"""What any `Trainer` of transformers or TRL does differently for a model with our experts.

`patches.py` puts these functions around its methods.
"""

from collections.abc import Callable
from typing import Any

import transformers

from moedist.hf import adapter_training
from moedist.hf.reference import matched
from moedist.parallel.frameworks import TRAINER_ADVICE, mesh_of


def train(trainer: Any, call: Callable[[], Any], _: dict[str, Any]) -> Any:
    """Refuse what would fail at the first save, and see to the reference model."""
    if type(trainer).save_model is transformers.Trainer.save_model and mesh_of(trainer.model) is not None:
        raise ValueError(f"{type(trainer).__name__} cannot train and save sharded experts; {TRAINER_ADVICE}")
    matched(trainer.model, getattr(trainer, "ref_model", None))  # the policy may have changed since the constructor
    adapter_training.check_start(trainer)
    return call()


def load_optimizer(trainer: Any, call: Callable[[], Any], given: dict[str, Any]) -> None:
    """`TrainerMixin` takes the place of the stock method, beneath the overrides of all subclasses."""
    if not (hasattr(trainer, "_load_sharded_optimizer") and trainer._load_sharded_optimizer(given["checkpoint"])):
        call()
