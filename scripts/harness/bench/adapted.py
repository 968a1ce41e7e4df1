"""Layers and whole models with adapters, ours and the baselines', on random weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import moedist
from harness.bench.contenders import BASELINE, compiled_baseline, our_layer, stock_layer
from harness.bench.problem import Problem
from moedist.experts.state import state_of
from moedist.w4a16.weight import FrozenWeight

Step = Callable[[], tuple[Tensor, ...]]
# Each one's type in transformers and the fields of its published config that differ from that type's defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-30b": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}),
    "gpt-oss-120b": ("gpt_oss", {}),
}


def layer_steps(problem: Problem, rank: int, recipes: list[str | None]) -> tuple[dict[str, Step], tuple[Tensor, ...]]:
    """Build steps on the same values, which give y and the gradients of x and the adapters, and the right result."""
    layer = moedist.add_adapters(moedist.freeze(our_layer(moedist.Recipe(name="bf16"), problem)), rank)
    names = state_of(layer.experts).adapter_names
    for name in names[1::2]:
        nn.init.normal_(getattr(layer.experts, name), std=0.02)

    def step(forward: Callable[[Tensor], Tensor], adapters: list[Tensor]) -> tuple[Tensor, ...]:
        y = forward(problem.x)
        return y.detach(), *torch.autograd.grad(y, [problem.x, *adapters], problem.dy)

    narrow = [getattr(layer.experts, name).detach().bfloat16().requires_grad_() for name in names]
    matrices = [each.dequantize(torch.bfloat16) for each in layer.modules() if isinstance(each, FrozenWeight)]
    options: dict[str, Any] = {
        "gate": layer.gate.weight,
        "gate_up": matrices[0],
        "down": matrices[1],
        "top_k": problem.shape.top_k,
    }
    compiled = compiled_baseline()
    steps: dict[str, Step] = {BASELINE: partial(step, partial(compiled, **options, adapters=narrow), narrow)}
    for recipe in recipes:
        own = moedist.freeze(copy.deepcopy(layer), recipe)
        steps[recipe or "no recipe"] = partial(step, own, [getattr(own.experts, name) for name in names])
    return steps, step(partial(stock_layer, **options, exact_gate=True, adapters=narrow), narrow)


def _outline(config: Any) -> Any:
    import accelerate
    import transformers

    with accelerate.init_empty_weights():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@torch.no_grad()
def _filled(model: nn.Module, device: str) -> nn.Module:
    """Give a model on the meta device random weights. Frozen weights of one shape are copies of each other."""
    drawn: dict[torch.Size, FrozenWeight] = {}
    for module in model.modules():
        if isinstance(module, FrozenWeight):
            module.to_empty(device=device)
            first = drawn.setdefault(module.shape, module)
            if first is module:
                first = FrozenWeight.of(torch.randn(module.shape, device=device, dtype=torch.bfloat16).mul_(0.02))
            for target, source in zip(module.parameters(), first.parameters(), strict=True):
                target.copy_(source)
            continue
        for name, outline in list(module.named_parameters(recurse=False)):
            value = torch.empty_like(outline, device=device)
            value = value.fill_(1) if "Norm" in type(module).__name__ else value.normal_(std=0.02)
            module.register_parameter(name, nn.Parameter(value))
    return model.to(device)


def our_model(config: Any, rank: int, recipe: str, device: str) -> Any:
    moedist.hf.convert(model := _outline(config))
    return moedist.add_adapters(_filled(moedist.freeze(model, recipe), device), rank)


def peft_model(config: Any, rank: int, device: str) -> Any:
    """transformers' own bf16 experts, with PEFT's adapters on the same matrices."""
    import peft

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=[], target_parameters=targets)
    return peft.get_peft_model(_filled(_outline(config), device), lora)


def training_step(model: Any, ids: Tensor, lr: float = 1e-4) -> Callable[[], Tensor]:
    """A whole step with checkpointing and AdamW, which gives its loss."""
    model.train().gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr, fused=True)

    def step() -> Tensor:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
