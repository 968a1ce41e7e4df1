"""Time a step of the nvfp4 layer on one GPU with each routing, balancing and block option, beside a step with none."""

import argparse
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.bench.problem import SHAPES, Shape
from harness.bench.timing import as_graph, hardware, milliseconds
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


def step(layer: MoE, x: Tensor, dy: Tensor) -> None:
    torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    shape = SHAPES[parser.parse_args().shape]
    print(hardware(), shape, f"{'':32}{'eager':>18}{'CUDA graph':>18}", sep="\n")
    torch.manual_seed(0)
    x, dy = torch.randn(2, shape.tokens, shape.hidden, device="cuda", dtype=torch.bfloat16)
    layers = {name: MoE(MoEConfig(*shape[1:], **given), "cuda", x.dtype) for name, given in options(shape).items()}
    steps = {name: partial(step, layer, x.detach().requires_grad_(), dy) for name, layer in layers.items()}
    tables = milliseconds(steps), milliseconds({name: as_graph(run) for name, run in steps.items()})
    for name in steps:
        print(f"{name:32}", *(f"{ms[name]:8.2f} ms{ms[name] / ms['none']:6.2f}×" for ms in tables), sep="")


if __name__ == "__main__":
    main()
