"""The layers that are timed. Each maps (x, gate, gate_up, down, top_k) to y, router included."""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import moedist
from harness.bench.problem import Problem
from moedist.runtime.replay import cache

Forward = Callable[[], Tensor]
BASELINE = "compiled"
RECIPES = {
    "nvfp4": moedist.Recipe.named("nvfp4"),
    "nvfp4-reuse": moedist.Recipe.named("nvfp4"),
    "nvfp4-8bit": moedist.Recipe.named("nvfp4", preactivation_bits=8),
    "fp8grad": moedist.Recipe(name="nvfp4_fp8grad"),
    "mxfp4": moedist.Recipe(name="mxfp4"),
    "fp8": moedist.Recipe(name="fp8"),
    "w4a8": moedist.Recipe(name="nvfp4_w4a8"),
    "mxfp4-w4a8": moedist.Recipe(name="mxfp4_w4a8"),
    "nvfp4-4over6": moedist.Recipe(four_over_six=True),
    "w4a8-4over6": moedist.Recipe(name="nvfp4_w4a8", four_over_six=True),
    "nvidia": moedist.Recipe(name="nvfp4_nvidia"),
    "requantize": moedist.Recipe(requantize=True),
    "bf16": moedist.Recipe.named("bf16"),
    "nvfp4-bf16mm": moedist.Recipe.named("nvfp4", matmul="bf16"),
}
WITHOUT_REUSE = [name for name in RECIPES if "reuse" not in name]


def _route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    top, index = logits.float().topk(top_k)
    return index, top.softmax(-1).bfloat16()


def _swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def _grouped_linear(rows: Tensor, ends: Tensor, weight: Tensor, *adapter: Tensor) -> Tensor:
    out = torch._grouped_mm(rows, weight.mT, ends)
    return out + _grouped_linear(_grouped_linear(rows, ends, adapter[0]), ends, adapter[1]) if adapter else out


def stock_layer(
    x: Tensor, gate: Tensor, gate_up: Tensor, down: Tensor, top_k: int, exact_gate: bool = False,
    adapters: Sequence[Tensor] = (),
) -> Tensor:  # fmt: skip
    """The fastest layer of stock ops that we know: sorted pairs, `torch._grouped_mm`, no atomics in the forward.

    `adapters` are A and B of a low-rank term for each of the two matrices.
    """
    index, weights = _route(F.linear(x.float(), gate.float()) if exact_gate else F.linear(x, gate), top_k)
    experts, order = index.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(gate), device=x.device), right=True).int()
    h = _swiglu(_grouped_linear(x[order // top_k], ends, gate_up, *adapters[:2])) * weights.flatten()[order, None]
    position = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return _grouped_linear(h, ends, down, *adapters[2:])[position].view(len(x), top_k, -1).sum(1)


def compiled_baseline() -> Callable[..., Tensor]:
    """Return the layer that all speeds are compared with: `stock_layer`, compiled whole and for fixed shapes."""
    return torch.compile(stock_layer, dynamic=False, fullgraph=True)


def _transformers(x: Tensor, gate: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Tensor:
    forward = importlib.import_module("transformers.integrations.moe").grouped_mm_experts_forward
    flags = {"has_gate": True, "has_bias": False, "is_transposed": False}
    module = SimpleNamespace(num_experts=len(gate), gate_up_proj=gate_up, down_proj=down, _apply_gate=_swiglu, **flags)
    return forward(module, x, *_route(F.linear(x, gate), top_k))


def _liger(x: Tensor, gate: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Tensor:
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    index, weights = _route(F.linear(x, gate), top_k)
    return function.apply(x, gate_up, down, index.int(), weights)


def _sonic(x: Tensor, gate: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Tensor:
    layer = importlib.import_module("sonicmoe").moe_TC_softmax_topk_layer
    weights = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    return layer(x, gate, *weights, top_k, torch.cuda.current_stream().cuda_stream, concat_layout=True)[0]


PEERS = {
    "transformers": ("transformers", _transformers),
    "liger": ("liger_kernel", _liger),
    "sonicmoe": ("sonicmoe", _sonic),
}


def installed_peers() -> list[str]:
    return [name for name, (package, _) in PEERS.items() if importlib.util.find_spec(package)]


def our_layer(recipe: moedist.Recipe, problem: Problem) -> moedist.MoE:
    layer = moedist.MoE(moedist.MoEConfig(*problem.shape[1:], recipe=recipe), device="meta")
    layer.gate.weight, layer.experts.gate_up_proj, layer.experts.down_proj = problem.gate, problem.gate_up, problem.down
    return layer


def with_reuse(name: str, layer: moedist.MoE, scope: ExitStack) -> moedist.MoE:
    if name.endswith("reuse"):
        scope.enter_context(moedist.reuse_weights(layer))
    return layer


def without_replay() -> AbstractContextManager[Any]:
    return mock.patch.object(cache, "REPLAY_DEVICES", set())


def problem_step(forward: Forward, problem: Problem) -> tuple[Tensor, ...]:
    y = forward()
    return y.detach(), *torch.autograd.grad(y, problem.inputs, problem.dy)


def layer_step(layer: moedist.MoE, x: Tensor, dy: Tensor) -> None:
    torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)


def contender(name: str, problem: Problem, scope: ExitStack) -> Forward:
    """Build the named layer's forward, which can be called for as long as `scope` is open."""
    if name in RECIPES:
        return partial(with_reuse(name, our_layer(RECIPES[name], problem), scope), problem.x)
    function = compiled_baseline() if name == BASELINE else PEERS[name][1]
    return partial(function, *problem.inputs, problem.shape.top_k)
