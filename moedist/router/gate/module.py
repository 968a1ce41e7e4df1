"""The gate: tokens to float32 logits to a balanced `Routing`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moedist.config import MoEConfig
from moedist.router.balance.balancer import Balancer
from moedist.router.gate.function import apply_gate
from moedist.router.replay.tape import Tape
from moedist.router.route import checked_replay
from moedist.router.routing import Routing
from moedist.runtime.checks import check_tensor, check_tokens
from moedist.runtime.recomputation import ModuleState, may_be_repeated
from moedist.runtime.shards import draw_like_linear_
from moedist.runtime.token_split import check_plain
from moedist.runtime.wrappers import plain_path


class Gate(nn.Module):
    """Holds `weight` [E, H], and if the rule has them, `bias` and the buffer `e_score_correction_bias`, both [E].

    The buffer stays float32 when the module is cast, because its steps would vanish in bf16.
    """

    e_score_correction_bias: Tensor | None

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        self.config = config
        experts, rule = config.num_experts, config.router
        self.weight = nn.Parameter(torch.empty(experts, config.hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(experts)) if rule.gate_bias else None
        correction = self.weight.new_empty(experts, dtype=torch.float32) if rule.expert_bias else None
        self.register_buffer("e_score_correction_bias", correction)
        self.balancer = Balancer(config, self.weight.device)
        self.tape = Tape()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        draw_like_linear_(self.weight)
        for bias in (self.bias, self.e_score_correction_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, replay: Tensor | None = None) -> Routing:
        """Route the tokens x [..., H], with `mask` and `replay` as in `MoE`. Leading dimensions are flattened."""
        config, weight, tape = self.config, self.weight, self.tape
        experts, top_k, rule = config.num_experts, config.top_k, config.router
        check_plain(x, weight)
        check_tokens(x, config.hidden_size, weight)
        if mask is not None:
            check_tensor("mask", mask, torch.bool, x.shape[:-1], x.device)
            mask = mask.reshape(-1)
        state = self._for_recomputation(replay is None) if may_be_repeated() else None
        if state is not None:
            state.check(self)
        replay = tape.imposed if replay is None else replay
        correction = self.correction() if replay is None else None
        if replay is not None:
            replay = checked_replay(replay, x, experts, top_k)

        weights, bitmap, logits = apply_gate(x, weight, self.bias, mask, correction, replay, top_k, rule._text)
        if tape.recorded is not None:
            tape.record(bitmap.view(*x.shape[:-1], bitmap.shape[1]))
        if state is not None:
            bitmap = state.check_in_graph(self, bitmap)
        plain = replay is None and not rule.expert_bias and not rule.group_limit(top_k)
        return self.balancer(Routing(bitmap, weights, experts), logits, mask, x.shape[:-1], plain)

    def _for_recomputation(self, takes_imposed: bool) -> ModuleState:
        """What must be the same when a checkpoint repeats a forward of this gate."""
        imposed = self.tape.imposed if takes_imposed else None
        values = {"routing bias": self.e_score_correction_bias, "bitmap from replay_routing": imposed}
        mode = "train" if self.training else "eval"
        return ModuleState({"balancing group": self.balancer.group_name or "", "training mode": mode}, values)

    def correction(self) -> Tensor | None:
        """`e_score_correction_bias`, checked: some wrappers replace a buffer behind the module's back."""
        bias = self.e_score_correction_bias
        if bias is not None:
            check_tensor("e_score_correction_bias", bias, torch.float32, self.weight.shape[:1], self.weight.device)
        return bias

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.e_score_correction_bias
        super()._apply(fn, recurse)
        after = self.e_score_correction_bias
        if before is not None and after is not None and after.dtype != torch.float32:
            self.e_score_correction_bias = before.to(after.device, torch.float32)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.e_score_correction_bias is not None:  # with assign=True it has the stored dtype
            self.e_score_correction_bias = self.e_score_correction_bias.float()

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.config.hidden_size}, num_experts={self.config.num_experts}, top_k={self.config.top_k}"
        )


def has_gate(module: nn.Module) -> bool:
    return any(isinstance(each, Gate) for each in module.modules())


def named_gates(model: nn.Module) -> dict[str, Gate]:
    """Each gate in `model`, by the name of its layer, which DDP, compiling and checkpointing leave alone."""
    return {
        ".".join(plain_path(model, name.split(".")[:-1])): module
        for name, module in model.named_modules()
        if isinstance(module, Gate)
    }
