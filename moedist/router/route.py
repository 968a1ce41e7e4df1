"""`route`: logits to a differentiable `Routing`."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from moedist.config import SCORE_FUNCTIONS, RouterConfig
from moedist.router import ops
from moedist.router.maps import check_bits
from moedist.router.routing import Routing
from moedist.runtime.checks import FLOAT_DTYPES, check_choice, check_tensor
from moedist.runtime.sizes import cdiv

DEFAULT_RULE = RouterConfig()
_NORMALIZED = {function: RouterConfig(score_function=function, normalize=True) for function in SCORE_FUNCTIONS}


def route(
    logits: Tensor,
    top_k: int,
    config: RouterConfig | None = None,
    *,
    expert_bias: Tensor | None = None,
    replay: Tensor | None = None,
) -> Routing:
    """Choose `top_k` experts for each row of `logits` [..., E]. Leading dimensions are flattened into T.

    The arithmetic is float32. Ties go to the lowest index, and NaN ranks above everything, so a row always has
    exactly `top_k` bits. `expert_bias` [E] is added to the scores for the choice alone. `replay` is a bitmap that
    takes the place of the choice; the weights still come from the logits.
    """
    if not torch.compiler.is_compiling() and has_torch_function((logits,)):  # so that `Imposing` sees this call
        return handle_torch_function(route, (logits,), logits, top_k, config, expert_bias=expert_bias, replay=replay)
    config = DEFAULT_RULE if config is None else config
    rows = checked_logits(logits, top_k, config)
    if replay is not None:
        # A copy, because autograd cannot keep a tensor that was made in inference mode.
        bitmap = checked_replay(replay, logits, logits.shape[-1], top_k).clone(memory_format=torch.contiguous_format)
        return Routing(bitmap, ops.weigh(rows, top_k, config._text, bitmap), rows.shape[1])
    weights, bitmap = top_k_of(rows, top_k, config, checked_bias(expert_bias, logits, config))
    return Routing(bitmap, weights, rows.shape[1])


def top_k_of(
    logits: Tensor, top_k: int, config: RouterConfig, bias: Tensor | None = None, dense: bool = False
) -> tuple[Tensor, Tensor]:
    """Run the top-k on arguments that have been checked, and return the weights and the bitmap."""
    return ops.top_k(logits, top_k, config._text, bias, dense)


def normalized_scores(logits: Tensor, function: str) -> Tensor:
    """The scores of all experts as float32 [T, E], scaled so that each row sums to 1."""
    return ops.weigh(logits, 1, _NORMALIZED[function]._text, None)


def checked_logits(logits: Tensor, top_k: int, config: RouterConfig) -> Tensor:
    """Check the logits and the rule, and give the logits as contiguous [T, E]."""
    if not isinstance(config, RouterConfig):
        raise ValueError(f"config={config!r} must be a moedist.RouterConfig")
    if not isinstance(logits, Tensor) or logits.ndim == 0:
        raise ValueError(f"logits={logits!r} must be a tensor of the shape [..., num_experts]")
    check_choice("logits.dtype", logits.dtype, FLOAT_DTYPES)
    config.check(int(logits.shape[-1]), top_k)
    return logits.reshape(-1, logits.shape[-1]).contiguous()


def checked_bias(bias: Tensor | None, logits: Tensor, config: RouterConfig) -> Tensor | None:
    if bias is None:
        if config.expert_bias:
            raise ValueError("config has expert_bias=True; pass the bias itself as expert_bias=")
        return None
    config.check_takes_bias()
    if isinstance(bias, Tensor) and bias.dtype in FLOAT_DTYPES:
        bias = bias.detach().float().contiguous()
    check_tensor("expert_bias", bias, torch.float32, logits.shape[-1:], logits.device)
    return bias


def checked_replay(bitmap: Tensor, rows: Tensor, num_experts: int, top_k: int) -> Tensor:
    """Check a bitmap that is flat or has the leading dimensions of `rows` [..., ·], and give it as [T, ⌈E/8⌉]."""
    width = cdiv(num_experts, 8)
    flat = isinstance(bitmap, Tensor) and bitmap.ndim == 2
    leading = (rows.numel() // rows.shape[-1],) if flat else rows.shape[:-1]
    check_tensor("the bitmap to replay", bitmap, torch.uint8, (*leading, width), rows.device)
    check_bits("the bitmap to replay", bitmap, num_experts, top_k)
    return bitmap.reshape(-1, width)
