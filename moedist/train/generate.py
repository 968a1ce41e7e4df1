"""Continue a text with a run's model: `python -m moedist.train.generate RUN "a prompt"`."""

import argparse
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moedist.model.reuse import reuse_weights
from moedist.train.data.tokenizers import BYTES as BYTE_TOKENIZER
from moedist.train.loading import Saved
from moedist.train.models.causal_lm import CausalLM, autocast
from moedist.train.run_arguments import add_run_arguments, align_special_tokens, document_end, transformers_tokenizer
from moedist.train.settings.model import HfModelSettings


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m moedist.train.generate", description="Continue a text with a model.")
    add_run_arguments(parser)
    parser.add_argument("prompt", nargs="?", default="", help="by default none, which starts a new document")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate (default: 100)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)")
    parser.add_argument("--top-k", type=int, help="sample among this many of the likeliest tokens only")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chat", action="store_true", help="send the prompt through the tokenizer's chat template")
    return parser


def _check(args: argparse.Namespace) -> None:
    for flag, value in (("--tokens", args.tokens), ("--top-k", args.top_k)):
        if value is not None and value < 1:
            raise ValueError(f"{flag} {value} must be at least 1")
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature {args.temperature} must be 0 or more")
    if args.top_k and not args.temperature:
        raise ValueError("--top-k is for sampling, and --temperature 0 takes the likeliest token; give only one")


def _encode(args: argparse.Namespace, tokenizer: Any, pretrained: bool) -> list[int]:
    """A model that was trained from the start here has seen no special token but the one that ends a document."""
    if args.chat:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError("--chat needs a tokenizer with a chat template, and this run's has none; leave it out")
        turn = [{"role": "user", "content": args.prompt}]
        return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]
    if tokenizer is None:
        return list(args.prompt.encode(errors="surrogateescape"))
    return tokenizer(args.prompt, add_special_tokens=pretrained)["input_ids"]


def _choose(logits: Tensor, args: argparse.Namespace) -> Tensor:
    if not args.temperature:
        return logits.argmax()
    best, ids = logits.float().topk(min(args.top_k or len(logits), len(logits)))
    return ids[torch.multinomial(((best - best[0]) / args.temperature).softmax(-1), 1)[0]]


def _without_cache(
    model: CausalLM, ids: Tensor, args: argparse.Namespace, size: int, end: int | None, window: int
) -> Tensor:
    """Run the last `window` tokens anew for each one, since a model has seen no longer sequence."""
    for _ in range(args.tokens):
        token = _choose(model(ids[None, -window:])[0, -1, :size], args)
        if token.item() == end:
            break
        ids = torch.cat([ids, token[None]])
    return ids


def _with_transformers(model: Any, ids: Tensor, args: argparse.Namespace, size: int) -> Tensor:
    """The flags alone decide how tokens are drawn. The model's generation config gives only the end tokens."""
    from transformers import GenerationConfig

    own = model.generation_config.eos_token_id
    ends = own if isinstance(own, list) else [own] * (own is not None)
    sampling = (
        {"do_sample": True, "temperature": args.temperature, "top_k": args.top_k or 0} if args.temperature else {}
    )
    model.generation_config = GenerationConfig(
        max_new_tokens=args.tokens, eos_token_id=ends or None, pad_token_id=ends[0] if ends else None,
        suppress_tokens=list(range(size, model.config.get_text_config().vocab_size)) or None, **sampling,
    )  # fmt: skip
    with autocast(ids):
        made = model.generate(input_ids=ids[None], attention_mask=torch.ones_like(ids[None]))[0]
    return made[:-1] if made[-1].item() in ends else made


def generate(args: argparse.Namespace) -> str:
    """Return the prompt with its continuation, or with `--chat` the answer alone."""
    _check(args)
    saved = Saved.find(args.run, args.base)
    settings, tokenizer = saved.settings, transformers_tokenizer(saved, args.tokenizer)
    hf = settings.model if isinstance(settings.model, HfModelSettings) else None
    size = BYTE_TOKENIZER.size if tokenizer is None else max(tokenizer.get_vocab().values()) + 1
    prompt, end = _encode(args, tokenizer, bool(hf and hf.pretrained)), document_end(tokenizer)
    if not prompt and end is None:
        raise ValueError("the tokenizer has no end token from which to start a document; give a prompt")
    model = saved.load(args.device)
    ids = torch.tensor(prompt or [end], device=next(model.parameters()).device)
    torch.manual_seed(args.seed)
    with torch.no_grad(), reuse_weights(model):
        if hf:
            align_special_tokens(model, saved, tokenizer)
            made = _with_transformers(model.module, ids, args, size)
        else:
            made = _without_cache(model, ids, args, size, end, settings.data.sequence_length)
    shown = made[len(ids) if args.chat or not prompt else 0 :].tolist()
    return (
        bytes(shown).decode(errors="replace")
        if tokenizer is None
        else tokenizer.decode(shown, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    )


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        print(generate(_parser().parse_intermixed_args(arguments)))
    except (ValueError, OSError) as error:
        sys.exit(f"moedist.train.generate: {error}")


if __name__ == "__main__":
    main()
