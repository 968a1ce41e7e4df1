"""What `MoE.from_block` reads from a transformers MoE block: its routing rule, and its state under our names."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.config import MoEConfig, RouterConfig
from moedist.experts.weights import Mlp, as_stack
from moedist.hf.registry import describe, in_registry

RENAMED = {"router": "gate", "shared_expert": "shared_experts"}


def _groups(gate: Any, width: int) -> dict[str, int]:
    return {"num_groups": gate.num_group, "group_topk": gate.topk_group, "group_score_width": width}


def _mixtral(gate: Any) -> RouterConfig:
    return RouterConfig(gate_bias=getattr(gate, "bias", None) is not None)


def _qwen(gate: Any) -> RouterConfig:
    return RouterConfig(use_pre_softmax=True, normalize=bool(gate.norm_topk_prob))


def _deepseek_v2(gate: Any) -> RouterConfig:
    groups: dict[str, Any] = _groups(gate, 1) if gate.topk_method == "group_limited_greedy" else {}
    return RouterConfig(use_pre_softmax=True, scaling_factor=gate.routed_scaling_factor, **groups)


def _deepseek_v3(gate: Any) -> RouterConfig:
    groups: dict[str, Any] = _groups(gate, 2) if gate.topk_group < gate.num_group else {}
    rule = RouterConfig(score_function="sigmoid", expert_bias=True, **groups)
    return replace(rule, normalize=bool(gate.norm_topk_prob), scaling_factor=gate.routed_scaling_factor)


# The routing rule of each block, by class name, since nothing else says how a block routes.
RULES: dict[str, Callable[[Any], RouterConfig]] = {
    "MixtralSparseMoeBlock": _mixtral,
    "GraniteMoeMoE": _mixtral,
    "GptOssMLP": _mixtral,
    "Qwen2MoeSparseMoeBlock": _qwen,
    "Qwen3MoeSparseMoeBlock": _qwen,
    "Qwen3NextSparseMoeBlock": _qwen,
    "OlmoeSparseMoeBlock": _qwen,
    "DeepseekV2Moe": _deepseek_v2,
    "DeepseekV3MoE": _deepseek_v3,
    "Glm4MoeMoE": _deepseek_v3,
    "NemotronHMoE": _deepseek_v3,
}


def read_block(block: Any, **settings: Any) -> tuple[MoEConfig, dict[str, Tensor]]:
    """Return an `MoEConfig` with these `settings`, and a state dict that requires gradients where the block does."""
    kind = type(block).__name__
    if kind not in RULES or not in_registry(getattr(block, "experts", block)):
        raise ValueError(f"block is a {kind}; use one of transformers 5's {', '.join(RULES)}, or moedist.hf.convert")
    if getattr(block, "jitter_noise", 0):
        raise ValueError(f"the block's jitter_noise={block.jitter_noise} has no counterpart; set it to 0 first")
    state = {_our_name(name): tensor for name, tensor in block.state_dict(keep_vars=True).items()}
    if any(isinstance(tensor, DTensor) for tensor in state.values()):
        raise ValueError("the block is sharded; call from_block before shard_experts and fully_shard")
    gate, shared = block.router if hasattr(block, "router") else block.gate, state.get("shared_experts.up_proj.weight")
    try:
        experts = describe(
            block.experts,
            top_k=gate.top_k,
            router=RULES[kind](gate),
            shared_intermediate_size=0 if shared is None else len(shared),
            shared_expert_gate="shared_expert_gate.weight" in state,
            **settings,
        )
    except ValueError as error:
        raise ValueError(f"cannot take this {kind}: {error}") from None
    if experts.unfused is not None:
        raise ValueError(f"this {kind}'s activation is none of MoEConfig's; moedist.hf.convert takes any")
    names = [f"experts.{name}" for name in experts.names]
    mlp = experts.storage.view(Mlp(*[state[name] for name in names]))
    for name, view in zip(names, (as_stack(mlp.up), *mlp[1:]), strict=False):
        assert view is not None
        state[name] = nn.Parameter(view.detach(), state[name].requires_grad)
    return experts.config, state


def _our_name(name: str) -> str:
    first, _, rest = name.partition(".")
    return f"{RENAMED.get(first, first)}.{rest}"
