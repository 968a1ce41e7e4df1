"""Write a `model=hf` run as a transformers checkpoint or as adapters: `python -m moedist.train.export RUN FOLDER`."""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import moedist
from moedist.experts.state import state_of
from moedist.model.routing_bias import NAMES as BIAS_NAMES
from moedist.recipe import NAMES as RECIPES
from moedist.train.checkpoints.checkpoint import FOLDER as CHECKPOINTS
from moedist.train.data.corpus import Corpus, micro_batches
from moedist.train.loading import Saved
from moedist.train.models.causal_lm import CausalLM
from moedist.train.ranks import Ranks
from moedist.train.run_arguments import add_run_arguments, align_special_tokens, transformers_tokenizer
from moedist.train.settings.model import HfModelSettings

FORMATS = ("compressed-tensors", "modelopt", "gpt-oss")  # those of `moedist.hf.save_pretrained`
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
AS_FLAGS = "This command takes a format as --format, where None is plain, and a recipe as --recipe."


def _parser() -> argparse.ArgumentParser:
    about = "Write a run of model=hf as a transformers checkpoint, with its tokenizer."
    parser = argparse.ArgumentParser("python -m moedist.train.export", description=about)
    add_run_arguments(parser)
    parser.add_argument("output", type=Path, help="a folder that is new or empty")
    parser.add_argument("--format", choices=("plain", *FORMATS), default="plain", help="plain is unquantized (default)")
    parser.add_argument("--recipe", choices=RECIPES, help="write the experts in this recipe's format, not the run's")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="of unquantized weights; by default the run's")
    parser.add_argument("--calibrate", type=int, metavar="N", help="W4A4, with input scales from N held-out batches")
    parser.add_argument("--adapters", choices=("merge", "peft"), help="into the weights (default), or alone for PEFT")
    return parser


def _checked(args: argparse.Namespace, saved: Saved) -> HfModelSettings:
    """Refuse all that can be seen before the model is loaded."""
    model = saved.settings.model
    if not isinstance(model, HfModelSettings):
        raise ValueError(
            f"{saved.path} is not of model=hf, so transformers has no class for it; load it with "
            "moedist.train.load_model, and save its state_dict"
        )
    if args.output.is_file() or any(not each.name.startswith(".") for each in args.output.glob("*")):
        raise ValueError(f"{args.output} is not an empty folder; name a new one, or delete that")
    source = saved.path.resolve()
    if args.output.resolve().is_relative_to(kept := source.parent if source.parent.name == CHECKPOINTS else source):
        raise ValueError(
            f"{args.output} is within {kept}, which the trainer reads and prunes; name a folder outside it"
        )
    if args.adapters and not model.adapter_rank:
        raise ValueError(f"--adapters {args.adapters} is for a run with model.adapter_rank; leave it out")
    if args.calibrate is not None and (args.calibrate < 1 or args.format not in FORMATS[:2]):
        raise ValueError(
            f"--calibrate {args.calibrate} must be at least 1, and needs --format {' or '.join(FORMATS[:2])}"
        )
    if args.adapters == "peft":
        given = {"format": args.format != "plain", "recipe": args.recipe, "dtype": args.dtype}
        if flags := [name for name, value in given.items() if value]:
            raise ValueError(f"--{flags[0]} is for weights, and --adapters peft writes none; give only one of them")
    return model


def _save_adapters(model: CausalLM, settings: HfModelSettings, saved: Saved, output: Path) -> None:
    """PEFT applies them to the base model as it is stored, so its routing biases must not have moved."""
    if saved.progress.moved_bias:
        raise ValueError("the run has moved the routers' biases, which PEFT's format cannot hold; use --adapters merge")
    moedist.hf.save_adapters(model.module, output)
    if settings.config:
        print(f"the run changed the base model's config, so load that with {settings.config}")


def _calibration(model: CausalLM, saved: Saved, batches: int) -> Any:
    corpus, alone = Corpus.load(saved.settings.data_to_read), Ranks(0, 1, next(model.parameters()).device)
    with moedist.hf.calibrate(model.module) as ranges, torch.no_grad():
        for number in range(batches):
            for row in torch.cat(list(micro_batches(corpus.validation, saved.settings, alone, number))):
                model(row[None, :-1])  # one at a time, since the run's batch may have needed many GPUs
    return ranges


def _cast(model: CausalLM, dtype: torch.dtype, args: argparse.Namespace) -> None:
    """Cast what will be written unquantized. Adapters, and matrices that are still to be quantized, keep their bits."""
    kept = set()
    for layer in model.layers:
        state = state_of(layer)
        quantized = args.format != "plain" and (args.recipe or state.recipe.quantized)
        names = [*(state.names[:2] if quantized else ()), *state.adapter_names]
        kept |= {getattr(layer, name) for name in names}
    for name, parameter in model.module.named_parameters():
        if parameter.is_floating_point() and parameter not in kept and not name.endswith(BIAS_NAMES):
            parameter.data = parameter.data.to(dtype)


def _copy_processor(model: CausalLM, base: str, output: Path) -> None:
    """A model with a vision tower needs the base's image processor to be served, even for text."""
    from transformers.utils import cached_file

    config = model.module.config
    for name in PROCESSOR_FILES if config.get_text_config() is not config else ():
        try:
            source = cached_file(base, name)
        except OSError:  # the base has no such file
            continue
        shutil.copyfile(str(source), output / name)


def export(args: argparse.Namespace) -> None:
    saved = Saved.find(args.run, args.base)
    settings, tokenizer = _checked(args, saved), transformers_tokenizer(saved, args.tokenizer)
    model = saved.load(args.device)
    if args.adapters == "peft":
        _save_adapters(model, settings, saved, args.output)
    else:
        format, merges = None if args.format == "plain" else args.format, bool(settings.adapter_rank)
        calibration = _calibration(model, saved, args.calibrate) if args.calibrate else None
        if args.dtype:
            _cast(model, getattr(torch, args.dtype), args)
        align_special_tokens(model, saved, tokenizer)
        recipe = args.recipe or ("bf16" if settings.frozen and not format else None)
        options: dict[str, Any] = {"calibration": calibration, "merge_adapters": merges, "recipe": recipe}
        try:
            report = moedist.hf.save_pretrained(model.module, args.output, format, **options)
        except ValueError as error:
            raise ValueError(f"{error}\n{AS_FLAGS}") from None
        if report:
            print(report)
        if settings.pretrained:
            _copy_processor(model, str(settings.name), args.output)
    if tokenizer is not None:
        tokenizer.save_pretrained(args.output)
    print(
        f"wrote step {saved.progress.step} to {args.output}"
        + ", without a tokenizer, since it reads bytes" * (not tokenizer)
    )


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        export(_parser().parse_args(arguments))
    except (ValueError, OSError) as error:
        sys.exit(f"moedist.train.export: {error}")


if __name__ == "__main__":
    main()
