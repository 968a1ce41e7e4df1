"""The settings of the optimizer, and of the schedule of its learning rate."""

from dataclasses import dataclass

from moedist.parallel.clip import check_max_norm
from moedist.runtime.checks import check_choice, check_integer, check_number
from moedist.train.settings.fields import Target, check_optional
from moedist.train.settings.model import AnyModelSettings

OPTIMIZERS = ("adamw", "flash_adamw", "muon")
SCHEDULES = ("cosine", "linear", "constant")
# What the trainer sets in an optimizer's groups beside the rate, with the values of the presets.
HYPERPARAMETERS = {"betas": [0.9, 0.95], "weight_decay": 0.1}


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Target):
    """A `_target_` takes the place of AdamW."""

    name: str = "adamw"
    lr: float
    betas: list[float]
    weight_decay: float
    max_grad_norm: float | None
    warmup_steps: int
    schedule: str
    final_lr_fraction: float
    decay_steps: int | None = None
    muon_momentum: float = 0.95

    def __post_init__(self) -> None:
        check_choice("optimizer.name", self.name, OPTIMIZERS)
        self._check_own()
        check_number("optimizer.muon_momentum", self.muon_momentum, low=0, high=0.999999)
        if self.name != "muon" and self.muon_momentum != OptimizerSettings.muon_momentum:
            raise ValueError(f"optimizer.muon_momentum={self.muon_momentum} needs optimizer=muon")
        for name in ("lr", "weight_decay", "final_lr_fraction"):
            check_number(f"optimizer.{name}", getattr(self, name), low=0)
        if self.max_grad_norm is not None:
            check_max_norm("optimizer.max_grad_norm", self.max_grad_norm)
        check_integer("optimizer.warmup_steps", self.warmup_steps, low=0)
        check_choice("optimizer.schedule", self.schedule, SCHEDULES)
        check_optional("optimizer.", self, "decay_steps")
        if self.decay_steps and self.schedule == "constant":
            raise ValueError(f"optimizer.decay_steps={self.decay_steps} needs optimizer.schedule=cosine or linear")
        if len(self.betas) != 2 and not self._target_:
            raise ValueError(f"optimizer.betas={self.betas!r} must be two numbers, such as [0.9,0.95]")
        for beta in self.betas:
            check_number("optimizer.betas", beta, low=0, high=0.999999)

    def _check_own(self) -> None:
        self.check_target("optimizer")
        if self._target_ and self.name != "adamw":
            raise ValueError(f"optimizer._target_={self._target_} cannot go with optimizer={self.name}; give only one")
        if taken := sorted({"lr", *HYPERPARAMETERS} & (self.args or {}).keys()):
            raise ValueError(f"optimizer.args.{taken[0]} would be replaced at each step; set optimizer.{taken[0]}")

    def check_model(self, model: AnyModelSettings) -> None:
        if self.name == "muon" and not model.trains_experts:
            raise ValueError(
                "optimizer=muon is for the experts' matrices, which model.frozen and model.adapter_rank leave "
                "untrained; use optimizer=adamw"
            )

    @property
    def bf16_experts(self) -> bool:
        """Whether trained experts and their gradients are bf16, since the optimizer keeps the weights' lower bits."""
        return self.name == "flash_adamw"
