"""Time whole optimizer steps: float32 weights under autocast, several micro-batches, clipping and fused AdamW.

The baseline is torch.compile + torch._grouped_mm. It casts its weights to bf16 once a step, and has the same optimizer.
"""

import argparse
import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import yaml
from torch import Tensor, nn

import moedist
from harness.bench.contenders import BASELINE, RECIPES, WITHOUT_REUSE, compiled_baseline
from harness.bench.masters import StockMoE
from harness.bench.problem import SHAPES
from harness.bench.timing import ROUNDS, hardware, step_times
from moedist.train.model import LanguageModel
from moedist.train.settings import ModelSettings
from moedist.train.settings.presets import CONFIGS

Block = Callable[[], AbstractContextManager[Any]]
Step = Callable[[], object]
SEQUENCE_LENGTH, VOCABULARY = 2048, 256


@contextlib.contextmanager
def cast_once(model: nn.Module) -> Iterator[None]:
    layers = [module for module in model.modules() if isinstance(module, StockMoE)]
    for layer in layers:
        layer.cast()
    yield
    for layer in layers:
        layer.copies = []


def optimizer_step(block: Block, passes: list[Step], optimizer: torch.optim.Optimizer, wait: bool = False) -> None:
    """Run one whole step. With `wait` the host reads the gradient's norm before the update, as the trainer does."""
    with block():
        for forward_and_backward in passes:
            forward_and_backward()
    norm = moedist.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    if wait and not norm.isfinite():
        raise RuntimeError("the gradient is not finite")
    optimizer.step()
    optimizer.zero_grad()


def with_recipe(model: nn.Module, name: str, block: Block) -> Block:
    def enter() -> AbstractContextManager[Any]:
        if any(layer.config.recipe != RECIPES[name] for layer in layers):
            moedist.set_recipe(model, RECIPES[name])
        return block()

    layers = [module for module in model.modules() if isinstance(module, moedist.MoE)]
    return enter


def layer_steps(shape: str, tokens: int, args: argparse.Namespace) -> dict[str, Step]:
    layer = moedist.MoE(moedist.MoEConfig(*SHAPES[shape][1:]), "cuda")
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-6, fused=True)
    batches = torch.randn(args.micro_batches, 2, tokens, layer.config.hidden_size, device="cuda", dtype=torch.bfloat16)

    def run(module: nn.Module, x: Tensor, dy: Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            y = module(x.detach().requires_grad_())
        y.backward(dy)

    def step(module: nn.Module, block: Block) -> Step:
        return partial(optimizer_step, block, [partial(run, module, *batch) for batch in batches], optimizer)

    stock = StockMoE(layer, compiled_baseline())
    steps = {BASELINE: step(stock, partial(cast_once, stock))}
    for name in args.layers:
        steps[name] = step(layer, with_recipe(layer, name, partial(moedist.accumulate, layer, args.micro_batches)))
        steps[f"{name}, reuse_weights"] = step(layer, with_recipe(layer, name, partial(moedist.reuse_weights, layer)))
    return steps


def model_steps(preset: str, tokens: int, args: argparse.Namespace) -> dict[str, Step]:
    """Build the trainer's step with `compile=true`, on random bytes and with the baseline's routing rule."""
    sizes = yaml.safe_load((CONFIGS / "model" / f"{preset}.yaml").read_text()) | {"num_layers": args.num_layers}
    settings = ModelSettings(**sizes | {"router": moedist.RouterConfig()})
    with torch.device("cuda"):
        ours = LanguageModel(settings, VOCABULARY)
    with torch.device("meta"):
        stock = LanguageModel(settings, VOCABULARY)
    stock.load_state_dict(ours.state_dict(keep_vars=True), assign=True)
    for block, layer in zip(stock.blocks, ours.moes, strict=True):
        block.moe = StockMoE(layer)
    for block in (*stock.blocks, *ours.blocks):
        block.compile()
    optimizer = torch.optim.AdamW(ours.parameters(), lr=1e-6, fused=True)
    length = min(tokens, SEQUENCE_LENGTH)
    batches = torch.randint(VOCABULARY, (args.micro_batches, tokens // length, length + 1), device="cuda")

    def run(model: nn.Module, batch: Tensor) -> None:
        (model(batch) / args.micro_batches).backward()

    def step(model: nn.Module, block: Block) -> Step:
        return partial(optimizer_step, block, [partial(run, model, batch) for batch in batches], optimizer, wait=True)

    accumulating = partial(moedist.accumulate, ours, args.micro_batches)
    steps = {name: step(ours, with_recipe(ours, name, accumulating)) for name in args.layers}
    return {BASELINE: step(stock, partial(cast_once, stock))} | steps


def report(steps: Mapping[str, Step], tokens: int, turns: int) -> None:
    """Time the steps and print a line for each. The peak includes the weights and the optimizer's state."""
    times = step_times(steps, turns=turns, samples=3)
    for name, time in times.items():
        torch.cuda.reset_peak_memory_stats()
        steps[name]()
        rate, peak = 1e3 * tokens / time.wall, torch.cuda.max_memory_allocated() / 2**30
        speed = times[BASELINE].wall / time.wall
        print(f"  {name:22}{speed:5.2f}×  {time}  {rate:9,.0f} tokens/s  peak {peak:5.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["qwen3-30b"], help="of single layers")
    parser.add_argument("--models", nargs="*", choices=["olmoe", "qwen3-30b-a3b"], default=[], help="trainer presets")
    parser.add_argument("--num-layers", type=int, default=4, help="of each model")
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096, 16384], help="of one micro-batch")
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--layers", nargs="+", choices=WITHOUT_REUSE, default=["nvfp4"])
    parser.add_argument("--turns", type=int, default=ROUNDS, help="more even out a host whose speed varies")
    args = parser.parse_args()
    print(hardware())
    for make, names in ((layer_steps, args.shapes), (model_steps, args.models)):
        for name in names:
            for tokens in args.tokens:
                print(f"{name}, {args.micro_batches} × {tokens} tokens")
                torch.manual_seed(0)
                torch.compiler.reset()
                gc.collect()  # or the last model would count in this one's peak
                report(make(name, tokens, args), args.micro_batches * tokens, args.turns)


if __name__ == "__main__":
    main()
