"""Time a step of the nvfp4 layer on one GPU with each routing, balancing and block option, beside a step with none."""

import argparse
from functools import partial
from typing import Any

import torch

from harness.bench.contenders import layer_step
from harness.bench.problem import SHAPES, Shape
from harness.bench.timing import hardware, step_times
from moedist import BalanceConfig, MoE, MoEConfig, RouterConfig


def options(shape: Shape) -> dict[str, dict[str, Any]]:
    grouped = RouterConfig(score_function="sigmoid", num_groups=8, group_topk=min(4, shape.top_k), expert_bias=True)
    return {
        "none": {},
        "grouped sigmoid, bias updates": {"router": grouped, "balance": BalanceConfig(bias_update_rate=1e-3)},
        "auxiliary loss": {"balance": BalanceConfig(aux_loss=0.01)},
        "auxiliary loss and z-loss": {"balance": BalanceConfig(aux_loss=0.01, z_loss=1e-3)},
        "capacity factor 1": {"balance": BalanceConfig(capacity_factor=1.0)},
        "geglu": {"activation": "geglu"},
        "gpt_oss with biases": {"activation": "gpt_oss", "mlp_bias": True},
        "one shared expert": {"shared_intermediate_size": shape.width},
    }


def measure(shape: Shape) -> None:
    print(shape)
    torch.manual_seed(0)
    x, dy = torch.randn(2, shape.tokens, shape.hidden, device="cuda", dtype=torch.bfloat16)
    layers = {name: MoE(MoEConfig(*shape[1:], **given), "cuda", x.dtype) for name, given in options(shape).items()}
    steps = {name: partial(layer_step, layer, x.detach().requires_grad_(), dy) for name, layer in layers.items()}
    times = step_times(steps)
    for name, time in times.items():
        print(f"  {name:32}{time.wall / times['none'].wall:5.2f}×  {time}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096, 16384])
    args = parser.parse_args()
    print(hardware())
    for tokens in args.tokens:
        measure(SHAPES[args.shape]._replace(tokens=tokens))


if __name__ == "__main__":
    main()
