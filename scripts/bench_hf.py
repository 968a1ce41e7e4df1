"""Time forward and backward through whole decoder layers of Qwen3-30B-A3B, with transformers' experts and with ours."""

import argparse
import copy
import sys
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import moedist
from harness.bench.timing import hardware, step_times

SIZES = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
SIZES |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
STOCK = "transformers"
# The limit on the relative error of all that `step` returns. NVFP4 puts 0.28 on one layer's gradients, and changes some
# later routing.
ERROR_LIMIT = 0.5


def step(model: Any, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    """Compute all gradients, and return the output, the input's gradient and that of a few experts."""
    y = model(inputs_embeds=x, use_cache=False).last_hidden_state
    inputs = dict.fromkeys([x, model.layers[0].mlp.experts.gate_up_proj, *model.layers.parameters()])
    dx, d_experts, *_ = torch.autograd.grad(y, list(inputs), dy)
    return y.detach(), dx, d_experts[:8].clone()


def measure(models: dict[str, Any], x: Tensor, dy: Tensor) -> None:
    steps = {name: partial(step, model, x.requires_grad_(), dy) for name, model in models.items()}

    errors, peaks, want = {}, {}, steps[STOCK]()
    for name, run in steps.items():
        errors[name] = max(((a - b).norm() / b.norm()).item() for a, b in zip(run(), want, strict=True))
        torch.cuda.reset_peak_memory_stats()
        run()
        peaks[name] = torch.cuda.max_memory_allocated() / 2**30
    times = step_times(steps, 400, 5)
    for name, time in times.items():
        speedup = times[STOCK].wall / time.wall
        print(f"  {name:14}{speedup:5.2f}×  {time}  peak {peaks[name]:5.1f} GiB  error {errors[name]:.3f}")
    if not all(error < ERROR_LIMIT for error in errors.values()):
        sys.exit(f"these times do not count: every relative error must be under {ERROR_LIMIT}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--length", nargs="+", type=int, default=[2048])
    parser.add_argument("--recipes", nargs="+", default=["nvfp4", "bf16"])
    args = parser.parse_args()
    print(f"{hardware()}, transformers {transformers.__version__}")

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe", **SIZES, num_hidden_layers=args.layers, vocab_size=128)
    with torch.device("cuda"):
        stock = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    print(f"experts: {stock.config._experts_implementation}, attention: {stock.config._attn_implementation}")
    models = {STOCK: stock}
    for recipe in args.recipes:  # the copies share their parameters
        models[recipe] = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
        moedist.hf.convert(models[recipe], recipe)
    for length in args.length:
        print(f"{args.layers} layers, {args.sequences} × {length} tokens")
        measure(
            models, *torch.randn(2, args.sequences, length, config.hidden_size, dtype=torch.bfloat16, device="cuda")
        )


if __name__ == "__main__":
    main()
