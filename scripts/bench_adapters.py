"""Time LoRA on frozen 4-bit experts: one layer beside compiled bf16 ops, and whole models beside PEFT."""

import argparse
import gc
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.bench.adapted import MODELS, layer_steps, our_model, peft_model, training_step
from harness.bench.contenders import BASELINE
from harness.bench.problem import SHAPES, Problem, Shape
from harness.bench.timing import hardware, step_times

ERROR_LIMIT = 0.15  # e4m3 activations put about 0.07 on the gradients


def time_layer(shape: Shape, rank: int, recipe: str) -> None:
    print(f"{shape}, rank {rank}")
    steps, want = layer_steps(Problem.random(shape), rank, [recipe, None])
    times = step_times(steps)
    for name, time in times.items():
        error = max(
            ((a - b).float().norm() / b.float().norm()).item() for a, b in zip(steps[name](), want, strict=True)
        )
        print(f"  {name:12}{times[BASELINE].wall / time.wall:5.2f}×  {time}  error {error:.3f}", flush=True)
        if name != BASELINE and not error < ERROR_LIMIT:  # the baseline's bf16 logits choose some other experts
            sys.exit(f"these times do not count: every relative error must be under {ERROR_LIMIT}")


def time_model(name: str, build: Callable[[], Any], ids: torch.Tensor) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    try:
        step = training_step(build(), ids)
        torch.cuda.reset_peak_memory_stats()
        first, time, last = step(), step_times({name: step}, turns=1, samples=2)[name], step()
    except torch.OutOfMemoryError:
        print(f"  {name:12}out of memory; compare with fewer --layers", flush=True)
        return
    rate, peak = 1e3 * ids.numel() / time.wall, torch.cuda.max_memory_allocated() / 2**30
    print(f"  {name:12}{rate:7.0f} tokens/s  {time}  peak {peak:5.1f} GiB  loss {first:.3f} to {last:.3f}", flush=True)
    if not last < first:
        sys.exit("these times do not count: the loss on one repeated batch must fall")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b", help="of the layer")
    parser.add_argument("--model", choices=MODELS, help="time this whole model, and no layer")
    parser.add_argument("--layers", type=int, help="only so many of the model's")
    parser.add_argument("--without-peft", action="store_true", help="for a model that does not fit in bf16")
    parser.add_argument("--tokens", nargs="+", type=int, help="by default 4096, and for a layer 16384 too")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--recipe", choices=["nvfp4_w4a8", "bf16"], default="nvfp4_w4a8")
    args = parser.parse_args()
    print(hardware())
    torch.manual_seed(0)
    if args.model is None:
        for tokens in args.tokens or [4096, 16384]:
            time_layer(SHAPES[args.shape]._replace(tokens=tokens), args.rank, args.recipe)
        return

    import transformers

    kind, fields = MODELS[args.model]
    config = transformers.AutoConfig.for_model(
        kind, **fields | ({"num_hidden_layers": args.layers} if args.layers else {})
    )
    for tokens in args.tokens or [4096]:
        print(f"{args.model}, {config.num_hidden_layers} layers, {tokens} tokens, rank {args.rank}")
        ids = torch.randint(config.vocab_size, (1, tokens), device="cuda")
        time_model(args.recipe, partial(our_model, config, args.rank, args.recipe, "cuda"), ids)
        if not args.without_peft:
            time_model("PEFT, bf16", partial(peft_model, config, args.rank, "cuda"), ids)


if __name__ == "__main__":
    main()
