"""`load_model`: a run's model on one process, whatever the ranks that trained it."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from moedist.train.checkpoints import checkpoint
from moedist.train.checkpoints.checkpoint import Progress
from moedist.train.models.base_weights import RunState, check_base
from moedist.train.models.causal_lm import CausalLM
from moedist.train.placement import check_model, make_model
from moedist.train.ranks import Ranks
from moedist.train.settings import Settings
from moedist.train.settings.model import HfModelSettings
from moedist.train.settings.settings_file import read_settings

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Saved:
    """A checkpoint that has passed its checksums."""

    path: Path
    settings: Settings
    progress: Progress

    @classmethod
    def find(cls, path: PathLike, base: PathLike | None = None) -> "Saved":
        """Take this checkpoint, or this run's newest. `base` replaces `model.name`."""
        folder = Path(path).expanduser()
        if not checkpoint.is_checkpoint(folder):
            if not (found := checkpoint.checkpoints_of(folder)):
                problem = "holds no checkpoint" if folder.is_dir() else "is not a directory"
                raise ValueError(f"{folder} {problem}; name a run's directory, or a folder in its checkpoints/")
            folder = found[-1]
        checkpoint.verify(folder)
        settings = read_settings(folder)
        if base is not None:
            if not isinstance(settings.model, HfModelSettings):
                raise ValueError(f"{folder} is not of model=hf, and so has no base model; leave out base")
            settings = replace(settings, model=replace(settings.model, name=os.fspath(base)))
        return cls(folder, settings, checkpoint.read_progress(folder))

    def load(self, device: torch.device | str | None = None) -> CausalLM:
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if place.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device={device!r}, but torch sees no GPU; use 'cpu'")
        alone = Ranks(0, 1, place)
        check_model(replace(self.settings, parallel=replace(self.settings.parallel, replicas=1)), alone)
        with torch.random.fork_rng(range(torch.cuda.device_count())):  # building the model sets the run's seed
            model = make_model(self.settings, self.progress.vocab_size, alone)
        check_base(model, self.progress.base_fingerprint, self.path, "the base")
        weights = RunState(model, []).weights()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage is deprecated")
                dcp.load(state := {"run": {"model": weights}}, checkpoint_id=self.path, no_dist=True)
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise ValueError(f"{self.path} does not fit the model that its settings give now: {cause}") from None
        model.module.load_state_dict(state["run"]["model"], strict=False)  # for extra state, which is not a tensor
        model.use(self.settings.recipe_at(self.progress.step))
        return model.eval()


def load_model(path: PathLike, *, device: torch.device | str | None = None, base: PathLike | None = None) -> CausalLM:
    """Load the model of a checkpoint, or of a run's newest, on this process alone and with the recipe then in use.

    The result is in evaluation mode, and maps token ids [B, L] to logits [B, L, V]. Its `module` is the built-in
    `LanguageModel`, the converted transformers model, or the user's own.

    device: by default a GPU if there is one.
    base: where the base model of a `model=hf` run is now, if it has moved.
    """
    return Saved.find(path, base).load(device)
