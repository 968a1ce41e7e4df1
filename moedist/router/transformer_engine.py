"""TransformerEngine's router functions, with its argument names, order and results, on this project's kernels."""

import enum

import torch
from torch import Tensor

from moedist.config import RouterConfig
from moedist.router.balance.quantiles import count_required_biases
from moedist.router.maps import bitmap_to_bytemap, bitmap_to_indices
from moedist.router.route import checked_bias, checked_logits, normalized_scores, top_k_of
from moedist.runtime.checks import check_choice, check_integer, check_number, check_tensor


class RoutingMapFormat(enum.IntEnum):
    """The form of a routing map: a bytemap is bool [..., E], and a bitmap uint8 [..., ⌈E/8⌉]."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def _wants_bitmap(given: RoutingMapFormat | int | str) -> bool:
    if isinstance(given, bool) or not isinstance(given, int | str) or given not in (0, 1, "bytemap", "bitmap_u8"):
        raise ValueError(
            f"routing_map_format={given!r} is not supported; use a RoutingMapFormat, 0, 1, 'bytemap' or 'bitmap_u8'"
        )
    return given in (1, "bitmap_u8")


def _routing_map(bitmap: Tensor, logits: Tensor, as_bitmap: bool) -> Tensor:
    bitmap = bitmap.view(*logits.shape[:-1], bitmap.shape[1])
    return bitmap if as_bitmap else bitmap_to_bytemap(bitmap, logits.shape[-1])


def _check_quantile_balancing(
    logits: Tensor, topk: int, config: RouterConfig, bias: Tensor | None, histogram: Tensor | None,
    bounds: Tensor | None, mode: str | None,
) -> None:  # fmt: skip
    for name, value in (("qb_histogram", histogram), ("qb_bin_bounds", bounds), ("qb_histogram_mode", mode)):
        if value is None:
            raise ValueError(f"{name} is None; pass all of qb_histogram, qb_bin_bounds and qb_histogram_mode, or none")
    check_choice("qb_histogram_mode", mode, ("two_kernel", "fused_atomic"))
    experts = logits.shape[-1]
    for met, needed in (
        (config.score_function == "sigmoid", f"score_function='sigmoid', not {config.score_function!r}"),
        (bias is not None, "an expert_bias, which may be all zeros"),
        (config.group_topk is None, f"group_topk=None, not {config.group_topk}"),
        (topk < experts, f"a topk below the {experts} experts, not {topk}"),
    ):
        if not met:
            raise ValueError(f"qb_histogram needs {needed}")
    bins = max(histogram.shape[-1], 1) if isinstance(histogram, Tensor) and histogram.ndim else 1
    check_tensor("qb_histogram", histogram, torch.int32, (experts, bins), logits.device)
    check_tensor("qb_bin_bounds", bounds, torch.float32, (2,), logits.device)


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat | int | str = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `probs`, shaped and typed as the logits and zero off the chosen experts, and the routing map.

    An integer buffer `topk_indices` [..., topk] is filled in ascending order, and returned in place of the map.

    For quantile balancing, the int32 `qb_histogram` [E, bins] gains a count for each token and expert, in the bin of
    the bias at which the token would just choose the expert. The bins span the two float32 `qb_bin_bounds`. Both values
    of `qb_histogram_mode`, "two_kernel" and "fused_atomic", run the same code.
    """
    as_bitmap, grouped = _wants_bitmap(routing_map_format), group_topk not in (None, 0, -1)
    config = RouterConfig(
        score_function=score_function,
        use_pre_softmax=bool(use_pre_softmax) and score_function == "softmax",
        scaling_factor=1.0 if scaling_factor is None else scaling_factor,
        num_groups=num_groups if grouped else None,
        group_topk=group_topk if grouped else None,
    )
    rows = checked_logits(logits, topk, config)
    bias = checked_bias(expert_bias, logits, config)
    if topk_indices is not None:
        dtype = topk_indices.dtype if topk_indices.dtype in (torch.int16, torch.int32) else torch.int64
        shape = (*(rows if topk_indices.ndim == 2 else logits).shape[:-1], topk)
        check_tensor("topk_indices", topk_indices, dtype, shape, logits.device)
    if qb_histogram is not None or qb_bin_bounds is not None or qb_histogram_mode is not None:
        _check_quantile_balancing(rows, topk, config, bias, qb_histogram, qb_bin_bounds, qb_histogram_mode)
        assert bias is not None and qb_histogram is not None and qb_bin_bounds is not None
        count_required_biases(qb_histogram, qb_bin_bounds, rows, bias, topk)
    probs, bitmap = top_k_of(rows, topk, config, bias, dense=True)
    if topk_indices is None:
        return probs.view(logits.shape), _routing_map(bitmap, logits, as_bitmap)
    return probs.view(logits.shape), topk_indices.copy_(bitmap_to_indices(bitmap, topk).view(topk_indices.shape))


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: RoutingMapFormat | int | str = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    """Return the map of the `topk` best scores, with no bias or groups, and float32 scores whose rows sum to 1."""
    as_bitmap, config = _wants_bitmap(routing_map_format), RouterConfig(score_function=score_function)
    rows = checked_logits(logits, topk, config)
    _, bitmap = top_k_of(rows.detach(), topk, config)
    return _routing_map(bitmap, logits, as_bitmap), normalized_scores(rows, score_function).view(logits.shape)


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    deterministic: bool = False,
) -> Tensor:
    """Return coeff · E / (k · N²) · Σₑ nₑ Σₜ probs[t, e], in the dtype of `probs`. With no tokens it is zero.

    `probs` is [..., C] and `tokens_per_expert` [C]. C is E, or a multiple with several sequences side by side. The
    sums always run in a fixed order, so `deterministic` changes nothing.
    """
    check_integer("num_experts", num_experts)
    check_integer("topk", topk)
    check_number("coeff", coeff)
    if not probs.is_floating_point() or probs.ndim == 0 or probs.shape[-1] % num_experts:
        raise ValueError(
            f"probs is {probs.dtype} {tuple(probs.shape)}; "
            f"it must hold floats, with num_experts={num_experts} columns or a multiple"
        )
    counts = tokens_per_expert.detach().float() if isinstance(tokens_per_expert, Tensor) else tokens_per_expert
    check_tensor("tokens_per_expert", counts, torch.float32, probs.shape[-1:], probs.device)
    if isinstance(total_num_tokens, Tensor) and total_num_tokens.numel() == 1:
        tokens: Tensor | float = total_num_tokens.float().reshape(()).clamp_min(1)
    else:
        check_number("total_num_tokens", total_num_tokens, low=0)
        tokens = max(float(total_num_tokens), 1.0)
    sums = probs.reshape(-1, probs.shape[-1]).sum(0, dtype=torch.promote_types(probs.dtype, torch.float32))
    return ((sums * counts).sum() * (coeff * num_experts / topk / tokens**2)).to(probs.dtype)
