"""`Trainer`: a model with its optimizer and data, and what can be done with them at one step."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from moedist.comm import bytes_sent
from moedist.config import LOSSES
from moedist.model.balance import balance_stats
from moedist.parallel import clip_grad_norm_
from moedist.train.checkpoints.checkpoint import Progress
from moedist.train.data.corpus import Corpus, micro_batches
from moedist.train.evaluate import quantization_errors, validate
from moedist.train.models.base_weights import RunState, check_base
from moedist.train.optimizers import configure, learning_rate, make_optimizers
from moedist.train.placement import distribute, make_model
from moedist.train.ranks import Ranks
from moedist.train.settings import Settings
from moedist.train.step import backward_mean_loss
from moedist.train.stops import Diverged
from moedist.train.watching.metrics import Record
from moedist.train.watching.report import describe_recipe


class Trainer:
    """One run's model, optimizer and data. All ranks must call every method."""

    def __init__(self, settings: Settings, corpus: Corpus, progress: Progress, ranks: Ranks):
        self.settings, self.corpus, self.progress, self.ranks = settings, corpus, progress, ranks
        self.model = make_model(settings, corpus.vocab_size, ranks)
        if progress.step:
            check_base(self.model, progress.base_fingerprint, "the run", "model.name")
        progress.base_fingerprint = self.model.base_fingerprint
        self.model.use(settings.recipe_at(progress.step))
        self.loss = distribute(self.model, settings, ranks)
        self.optimizers = make_optimizers(self.model.module, settings.optimizer)
        self.state = RunState(self.model, self.optimizers)
        self._last: Record = {}

    def step(self, signals: list[int]) -> bool:
        """Take a step, and return whether any rank has had a signal. Raises if the loss or gradient is not finite."""
        settings, progress, ranks = self.settings, self.progress, self.ranks
        step, sent = progress.step + 1, bytes_sent()
        if step == settings.switch.step:
            recipe = settings.recipe_at(step)
            self.model.use(recipe)
            ranks.say(f"switching to {describe_recipe(recipe)} at step {step}")
        loss = backward_mean_loss(self.loss, micro_batches(self.corpus.training, settings, ranks, settings.seed, step))
        means = [loss, *([] if (aux_loss := self.model.take_aux_loss()) is None else [aux_loss])]
        norm = clip_grad_norm_(self.model.parameters(), settings.optimizer.max_grad_norm or math.inf)
        own = torch.tensor([bytes_sent() - sent, len(signals)], dtype=torch.float64).to(ranks.device, non_blocking=True)
        sums = ranks.total(torch.cat([own, torch.stack([norm, *means]).double() / ranks.count]))
        wire_bytes, signalled, grad_norm, mean, *aux_losses = sums.tolist()
        self._check(f"the loss at step {step}", mean)
        self._check(f"the gradient's norm at step {step}", grad_norm)

        rate = learning_rate(step, settings.steps, settings.optimizer)
        for optimizer in self.optimizers:
            configure(optimizer, rate, settings.optimizer)
            optimizer.step()
            optimizer.zero_grad()
        self.model.update_balance()
        progress.moved_bias |= bool(self.model.bias_update_rate)
        progress.step = step
        progress.tokens += settings.data.batch_size * settings.data.sequence_length
        progress.wire_bytes += int(wire_bytes)
        progress.losses.append(mean)
        progress.aux_losses += aux_losses
        self._last = {"grad_norm": grad_norm, "lr": rate, "recipe": settings.recipe_at(step).name}
        return bool(signalled)

    def take_record(self) -> Record:
        """Return the metrics of the steps since the last call, and reset them."""
        progress, balance = self.progress, self.settings.model.balance
        layers = balance_stats(self.model.module, reset=True, over_ranks=True).values()
        counts = [layer.tokens_per_expert.tolist() for layer in layers]
        record = {"step": progress.step, "tokens": progress.tokens, "loss": sum(progress.losses) / len(progress.losses)}
        progress.losses.clear()
        figures = self._last | {"wire_bytes": progress.wire_bytes}
        for name in [name for name in LOSSES if any(name in layer.losses for layer in layers)]:
            figures[name] = sum(layer.losses[name].item() for layer in layers if name in layer.losses)
        if progress.aux_losses:
            figures["aux_loss"] = sum(progress.aux_losses) / len(progress.aux_losses)
            progress.aux_losses.clear()
        if balance.capacity_factor is not None:
            figures["dropped"] = sum(layer.dropped.item() for layer in layers) / sum(map(sum, counts))
        if self.ranks.device.type == "cuda":
            figures["peak_memory_bytes"] = max(self.ranks.gather(torch.cuda.max_memory_allocated()))
        worst = torch.stack([layer.worst_load for layer in layers])
        return record | figures | {"worst_load": worst.tolist(), "expert_tokens": counts}

    def validate(self, batches: int) -> Record:
        loss, load = validate(self.model, self._held_out(batches), self.ranks)
        self._check(f"the validation loss after step {self.progress.step}", loss)
        return {"validation_loss": loss, "validation_expert_tokens": load}

    def quantization_error(self) -> Record:
        if not self.settings.recipe_at(self.progress.step).quantized:
            return {}
        errors = quantization_errors(self.model, next(self._held_out(1)), self.ranks)
        self._check(f"the quantization error after step {self.progress.step}", sum(errors))
        return {"quantization_error": errors}

    def _held_out(self, batches: int) -> Iterator[Tensor]:
        """Yield validation micro-batches, which are the same at every step and for every seed."""
        for number in range(batches):
            yield from micro_batches(self.corpus.validation, self.settings, self.ranks, number)

    def _check(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise Diverged(
                f"{what} is {value}, so the run has stopped and saved nothing more; try a lower optimizer.lr"
            )
