"""The trainer's settings. These dataclasses, with the layer's own, are the schema of its configuration."""

import os
from dataclasses import dataclass, field, replace

from moedist.config import MoEConfig
from moedist.recipe import RECIPES, Recipe
from moedist.runtime.checks import check_choice, check_integer, check_multiple, check_number
from moedist.train.settings.fields import VERBATIM, absolute, check_optional
from moedist.train.settings.model import AnyModelSettings, HfModelSettings
from moedist.train.settings.optimizer import OptimizerSettings

DATA_FORMATS = ("text", "jsonl", "parquet", "npy", "bin")
BYTES = "bytes"  # as a tokenizer's name
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
# The prefixes of the keys that cannot change a run's weights.
BOOKKEEPING = (
    "log_every", "validate_every", "quantization_error_every", "tensorboard", "wandb", "checkpoint.", "data.cache",
    "parallel.timeout_seconds",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """What a run reads. Paths are made absolute, so that a run can be resumed from any directory."""

    sequence_length: int
    batch_size: int
    validation_batches: int
    path: list[str] | None = field(default=None, metadata=VERBATIM)
    validation_path: list[str] | None = field(default=None, metadata=VERBATIM)
    validation_fraction: float = 0.05
    tokenizer: str | None = field(default=None, metadata=VERBATIM)
    text_key: str = field(default="text", metadata=VERBATIM)
    encoding: str | None = field(default=None, metadata=VERBATIM)
    skip_empty: bool = False
    token_dtype: str | None = None
    vocab_size: int | None = None
    cache: str | None = field(default=None, metadata=VERBATIM)
    format: str | None = None

    def __post_init__(self) -> None:
        for name in ("sequence_length", "batch_size", "validation_batches"):
            check_integer(f"data.{name}", getattr(self, name))
        check_optional("data.", self, "vocab_size")
        check_number("data.validation_fraction", self.validation_fraction, low=0, high=1)
        check_choice("data.skip_empty", self.skip_empty, (False, True))
        check_choice("data.format", self.format, (None, *DATA_FORMATS))
        check_choice("data.token_dtype", self.token_dtype, (None, *TOKEN_DTYPES))
        for name in ("path", "validation_path"):
            if (paths := getattr(self, name)) is not None:
                if not paths or not all(paths):
                    raise ValueError(f"data.{name}={paths!r} is empty; give a file, a folder or a pattern, or null")
                object.__setattr__(self, name, [absolute(path, may_be_pattern=True) for path in paths])
        if self.cache is not None:
            object.__setattr__(self, "cache", absolute(self.cache))
        if self.tokenizer and os.path.exists(absolute(self.tokenizer)):
            object.__setattr__(self, "tokenizer", absolute(self.tokenizer))
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"data.encoding={self.encoding!r} is unknown; use one such as utf-8 or cp1252") from None

    @property
    def source(self) -> str:
        return ", ".join(self.path or ["Python's standard library"])


@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    shard_experts: bool = True
    replicas: int = 1
    fsdp: bool = False
    device: str = "auto"
    timeout_seconds: float = 600.0

    def __post_init__(self) -> None:
        check_choice("parallel.shard_experts", self.shard_experts, (True, False))
        check_integer("parallel.replicas", self.replicas)
        check_choice("parallel.fsdp", self.fsdp, (False, True))
        check_choice("parallel.device", self.device, ("auto", "cuda", "cpu"))
        check_number("parallel.timeout_seconds", self.timeout_seconds, low=1)
        if self.replicas > 1 and not self.shard_experts:
            raise ValueError(f"parallel.replicas={self.replicas} needs parallel.shard_experts=true")


@dataclass(frozen=True, kw_only=True)
class SwitchSettings:
    """A change of recipe during a run. `step` is the first step that uses the new `recipe`."""

    step: int | None = None
    recipe: str | None = None
    four_over_six: bool | None = None

    def __post_init__(self) -> None:
        check_optional("switch.", self, "step")
        check_choice("switch.recipe", self.recipe, (None, *RECIPES))
        if (self.step is None) != (self.recipe is None):
            raise ValueError(f"switch.step={self.step} and switch.recipe={self.recipe}; give both or neither")
        check_choice("switch.four_over_six", self.four_over_six, (None, False, True))
        if self.four_over_six is not None and self.step is None:
            raise ValueError(f"switch.four_over_six={self.four_over_six} needs switch.step; without one, use null")


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    enabled: bool = True
    every: int | None = 1000
    keep: int | None = 2

    def __post_init__(self) -> None:
        check_choice("checkpoint.enabled", self.enabled, (False, True))
        check_optional("checkpoint.", self, "every", "keep")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: AnyModelSettings
    data: DataSettings
    parallel: ParallelSettings
    optimizer: OptimizerSettings
    switch: SwitchSettings
    checkpoint: CheckpointSettings
    steps: int = 200
    accumulation_steps: int = 1
    seed: int = 0
    deterministic: bool = True
    compile: bool = False
    activation_checkpointing: bool = False
    log_every: int = 20
    validate_every: int | None = 500
    quantization_error_every: int | None = 500
    tensorboard: bool = False
    wandb: bool = False
    resume: str | None = field(default=None, metadata=VERBATIM)

    def __post_init__(self) -> None:
        for name in ("steps", "accumulation_steps", "log_every"):
            check_integer(name, getattr(self, name))
        check_integer("seed", self.seed, low=0, high=2**63 - 1)
        check_optional("", self, "validate_every", "quantization_error_every")
        for name in ("deterministic", "compile", "activation_checkpointing", "tensorboard", "wandb"):
            check_choice(name, getattr(self, name), (False, True))
        if self.resume is not None:
            object.__setattr__(self, "resume", absolute(self.resume))
        self.optimizer.check_model(self.model)
        if self.switch.step:
            check_integer("switch.step", self.switch.step, high=self.steps)
            replace(self.model, recipe=self.recipe_at(self.switch.step))  # the model must suit that recipe too

    def recipe_at(self, step: int) -> Recipe:
        """Return the recipe at `step`. A switch changes its name, and keeps its other fields as far as they apply."""
        first = self.model.recipe
        assert isinstance(first, Recipe)
        if not self.switch.step or not self.switch.recipe or step < self.switch.step:
            return first
        second = first.renamed(self.switch.recipe)
        return second if self.switch.four_over_six is None else replace(second, four_over_six=self.switch.four_over_six)

    @property
    def data_to_read(self) -> DataSettings:
        """`data` with the tokenizer in use, which for a transformers model is by default its own. None is bytes."""
        name = self.data.tokenizer or (self.model.name if isinstance(self.model, HfModelSettings) else None)
        return replace(self.data, tokenizer=None if name == BYTES else name)

    def check_ranks(self, ranks: int) -> None:
        reason = f"to be split over {ranks} ranks with accumulation_steps={self.accumulation_steps}"
        check_multiple("data.batch_size", self.data.batch_size, ranks * self.accumulation_steps, reason)
        replicas = self.parallel.replicas
        if ranks % replicas:
            raise ValueError(f"parallel.replicas={replicas} must divide the {ranks} ranks")
        if self.parallel.shard_experts and isinstance(self.model, MoEConfig):  # otherwise only its config tells
            holders = ranks // replicas
            check_multiple("model.num_experts", self.model.num_experts, holders, f"to be sharded over {holders} ranks")
