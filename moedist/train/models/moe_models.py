"""The models that are made of `MoE` layers: the built-in one and a user's own, either with a user's own gate."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moedist.config import MoEConfig
from moedist.experts.state import expert_layers
from moedist.layer import MoE
from moedist.model.routers import named_blocks
from moedist.model.routing_bias import NAMES, biases_of
from moedist.parallel import shard_experts
from moedist.router.gate import has_gate
from moedist.runtime.checks import check_integer
from moedist.train.model import LanguageModel
from moedist.train.models.causal_lm import CausalLM
from moedist.train.settings.model import CustomModelSettings, LayerSettings, ModelSettings
from moedist.train.targets import make_target, takes


class BuiltIn(CausalLM):
    def forward(self, ids: Tensor) -> Tensor:
        return self.module.logits(ids)

    def loss(self, batch: Tensor) -> Tensor:
        return self.module(batch)

    def wrap_blocks(self, compiled: bool, checkpointed: bool) -> None:
        self.module.checkpointed = checkpointed
        for block in self.blocks if compiled else ():
            block.compile()


class Custom(CausalLM):
    vocab_size: int

    def forward(self, ids: Tensor) -> Tensor:
        logits = super().forward(ids)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape or logits.shape[-1] < self.vocab_size:
            found = f"the shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ValueError(
                f"the forward of model._target_ gave {found} for ids {list(ids.shape)}; it must give a tensor of "
                f"logits {[*ids.shape, self.vocab_size]}"
            )
        return logits


def make_built_in(
    settings: ModelSettings, vocab_size: int, device: torch.device, mesh: DeviceMesh | None, bf16_experts: bool
) -> BuiltIn:
    with torch.device("meta"):
        module = LanguageModel(settings, vocab_size)
    _shard(module, mesh, bf16_experts)
    for part in module.to_empty(device=device).modules():
        if reset := getattr(part, "reset_parameters", None):
            reset()
    return BuiltIn(module, module.moes, _bf16_layers(settings, list(module.moes)), _set_gates(settings, module, device))


def make_custom(
    settings: CustomModelSettings, vocab_size: int, device: torch.device, mesh: DeviceMesh | None, bf16_experts: bool
) -> Custom:
    with device:
        module = make_target("model", settings, nn.Module, settings.layer, vocab_size)
    moes = [each for each in module.modules() if isinstance(each, MoE)]
    if not any(_has_the_keys(moe.config, settings.layer) for moe in moes):
        raise ValueError(
            f"model._target_={settings._target_} has no moedist.MoE with the config that it was given, so the keys "
            "of model and balance would be ignored; pass that config to its layers"
        )
    _shard(module, mesh, bf16_experts)
    _fill_meta_modules(module, device)
    inside = {part for moe in moes for part in moe.modules()}
    layers = [each for each in module.modules() if each in moes or each in set(expert_layers(module)) - inside]
    model = Custom(module.to(device), layers, _bf16_layers(settings, layers), _set_gates(settings, module, device))
    model.vocab_size = vocab_size
    return model


def _has_the_keys(config: MoEConfig, given: MoEConfig) -> bool:
    return config == replace(given, recipe=config.recipe)


def _shard(module: nn.Module, mesh: DeviceMesh | None, bf16_experts: bool) -> None:
    for experts in expert_layers(module) if bf16_experts else ():  # on the meta device they never exist in float32
        experts.bfloat16()
    if mesh is not None:
        shard_experts(module, mesh)


def _fill_meta_modules(module: nn.Module, device: torch.device) -> None:
    """Allocate and draw the modules that were made on the meta device, and leave all others as they are."""
    for name, part in module.named_modules():
        if any(each.is_meta for each in (*part.parameters(False), *part.buffers(False))):
            if not (reset := getattr(part, "reset_parameters", None)):
                raise ValueError(
                    f"the model's {name or type(part).__name__} is on the meta device and has no reset_parameters; "
                    "give it one, or make it with values"
                )
            part.to_empty(device=device, recurse=False)
            reset()


def _bf16_layers(settings: LayerSettings, layers: list[nn.Module]) -> list[nn.Module]:
    for number in settings.bf16_layers:
        check_integer("model.bf16_layers", number, -len(layers), len(layers) - 1)
    return [layers[number] for number in settings.bf16_layers]


def _set_gates(settings: LayerSettings, module: nn.Module, device: torch.device) -> float:
    """Put any gate of the user's in each layer, and return the rate at which the trainer must move such gates' bias."""
    moes, balance = [each for each in module.modules() if isinstance(each, MoE)], settings.balance
    for moe in moes if settings.gate._target_ else ():
        with device:
            moe.gate = make_target("model.gate", settings.gate, nn.Module, moe.config).to(device)  # type: ignore[assignment]
    for moe in (moe for moe in moes if not has_gate(moe)):
        if not takes(moe.gate.forward, ("x", "mask"), {"replay": None}):
            raise ValueError(f"the gate {type(moe.gate).__name__} must have a forward(x, mask, *, replay)")
        own = moe.config.balance
        if keys := [*own.losses, *(["capacity_factor"] if own.capacity_factor else [])]:
            raise ValueError(
                f"balance.{keys[0]}={getattr(own, keys[0])} is applied by moedist's gate, and the gate "
                f"{type(moe.gate).__name__} takes its place; use balance=none or balance=bias"
            )
    if not balance.bias_update_rate or not (blocks := named_blocks(module)):
        return 0.0
    try:
        biases_of(blocks)
    except ValueError:
        raise ValueError(
            f"balance.bias_update_rate={balance.bias_update_rate} needs the gate to have a float32 buffer of "
            f"{settings.num_experts} values named {' or '.join(NAMES)}; add one, or use balance=none"
        ) from None
    return balance.bias_update_rate
