"""Convert, save, reload, export and resume a tiny model of every family in transformers' experts registry, on a CPU.

It also checks the statistics and the replay of routings. A family passes, or is refused for a reason that
docs/transformers.md gives. Anything else makes the exit status 1.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import moedist
from harness.families import VOCABULARY, families, tiny_model
from harness.replays import routing_outcome
from moedist.hf.checkpoint.tensor_files import Files
from moedist.hf.conversion import experts_modules
from moedist.quant import quantize

DOCUMENTED = ("normalizes each expert's output",)


def require_same(got: dict[str, Tensor], want: dict[str, Tensor], what: str) -> None:
    wrong = got.keys() ^ want.keys() or [name for name in want if not torch.equal(got[name], want[name])]
    if wrong:
        raise AssertionError(f"{what} differs in {min(wrong)} and {len(wrong) - 1} more")


def stored(folder: Path) -> dict[str, Tensor]:
    files = Files(folder)
    return {name: files.read(name) for name in files.names()}


def logits(model: Any, ids: Tensor) -> Tensor:
    torch.manual_seed(0)  # a diffusion model draws its canvas
    return model(input_ids=ids).logits


def check_checkpoints(model: Any, folder: Path) -> None:
    """Our save is transformers' own, and loads as the model that was saved."""
    model.save_pretrained(folder / "theirs")
    moedist.hf.save_pretrained(model, folder / "ours")
    require_same(stored(folder / "ours"), stored(folder / "theirs"), "the save")
    loaded = moedist.hf.from_pretrained(folder / "ours")
    require_same(loaded.state_dict(), model.state_dict(), "the loaded model")
    if type(loaded) is not type(model) or len(list(loaded.parameters())) != len(list(model.parameters())):
        raise AssertionError("the loaded model has another class, or other ties")


def check_export(model: Any, folder: Path) -> None:
    """An export reads back as the weights that the public quantizer gives."""
    moedist.set_recipe(model, "nvfp4")
    moedist.hf.save_pretrained(model, folder, "compressed-tensors")
    want = model.state_dict()
    for owner, module in experts_modules(model).items():
        for name in (f"{owner}.{name}" for name, value in module.named_parameters() if value.ndim == 3):
            rounded = quantize(want[name].mT if module.is_transposed else want[name], "nvfp4", outer="group")
            want[name] = rounded.dequantize().mT if module.is_transposed else rounded.dequantize()
    require_same(moedist.hf.from_pretrained(folder).state_dict(), want, "the export")


class Trainer(moedist.hf.Trainer):
    """One loss for every kind of head."""

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return logits(model, inputs["input_ids"]).logsumexp(-1).mean()


def check_resuming(family: str, ids: Tensor, folder: Path) -> None:
    """A run that resumes after its first step ends with the weights of one that went on."""
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True, disable_tqdm=True,
        remove_unused_columns=False,
    )  # fmt: skip
    ends, rows = [], [{"input_ids": row} for row in ids]
    for checkpoint in (None, str(folder / "checkpoint-1")):
        moedist.hf.convert(model := tiny_model(family), "bf16")
        with contextlib.redirect_stdout(io.StringIO()):
            Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        ends.append(model.state_dict())
    require_same(ends[1], ends[0], "the resumed run")


def outcome(family: str) -> str:
    """Return "passes" and whether it replays, or "refused" and the reason. Raises if the family does neither."""
    model = tiny_model(family)
    ids = torch.randint(3, VOCABULARY, (2, 8))
    try:
        moedist.hf.convert(converted := tiny_model(family), "bf16")
    except ValueError as error:
        if not any(reason in str(error) for reason in DOCUMENTED):
            raise
        return f"refused: {error}"
    with torch.no_grad():
        got, want = logits(converted, ids), logits(model, ids)
    if not (distance := (got - want).norm() / want.norm()) < 1e-5:
        raise AssertionError(f"the converted model's logits are off by {distance:.2g}")
    with tempfile.TemporaryDirectory() as folder:
        check_checkpoints(converted, Path(folder))
        check_export(converted, Path(folder, "export"))
        check_resuming(family, ids, Path(folder, "run"))
    moedist.hf.convert(model, "bf16")
    return f"passes: {routing_outcome(model, ids, logits)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="by default all")
    chosen = parser.parse_args().families or families()
    if unknown := sorted({*chosen} - {*families()}):
        parser.error(f"{unknown[0]} is not in the registry of transformers {transformers.__version__}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for family in chosen:
        try:
            result = outcome(family)
        except Exception as error:
            traceback.print_exc()
            result = f"fails: {type(error).__name__}: {error}"
        counts[result.partition(":")[0]] += 1
        counts["replays"] += result == "passes: replays"
        print(f"{family:24}{result}", flush=True)
    print(
        f"Of {len(chosen)} families in transformers {transformers.__version__}, {counts['passes']} pass, "
        f"{counts['refused']} are refused and {counts['fails']} fail. Routings replay in {counts['replays']}."
    )
    sys.exit(int(counts["fails"] > 0))


if __name__ == "__main__":
    main()
