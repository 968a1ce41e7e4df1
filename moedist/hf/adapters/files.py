"""PEFT's files for LoRA: their names, the options of their config, and how they store a stack of experts.

A stack's A is [E · r, in], expert by expert, and its B is [out, r · E], where the experts alternate. PEFT wraps an
experts module once for each matrix that it adapts, the up matrix innermost, and the names show those wrappers.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from moedist.experts.adapters import LowRank
from moedist.model.other_libraries import PEFT_WRAPPED
from moedist.runtime.checks import check_integer, check_number

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE, PICKLED_WEIGHTS_FILE = "adapter_model.safetensors", "adapter_model.bin"
PREFIX, PARTS = "base_model.model.", ("lora_A.weight", "lora_B.weight")  # how a stored tensor's name starts and ends
DEFAULTS = {"r": 8, "lora_alpha": 8}
# Options that we follow, that concern only PEFT's own layers, or that change no result. Any other must be off.
KNOWN_OPTIONS = {
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    "trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "lora_dropout",
    "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size",
}  # fmt: skip
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, may change the base weights


def check_options(config: Mapping[str, Any], where: str) -> None:
    """Raise unless the config is one of plain LoRA, which is all that PEFT applies to experts."""
    odd = [key for key, value in config.items() if value and key not in KNOWN_OPTIONS]
    odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in PLAIN_STARTS)
    if odd := odd if config.get("peft_type") == "LORA" else ["peft_type"]:
        raise ValueError(
            f"{where} has {odd[0]}={config.get(odd[0])!r}, which cannot go with the experts' adapters in one file; "
            "use plain LoRA"
        )


def check_targets(config: Mapping[str, Any], where: str) -> None:
    """Raise unless the fields that we read have their types."""
    for key in ("target_parameters", "target_modules", "rank_pattern", "alpha_pattern"):
        value = config.get(key) or ()
        kinds = dict if key.endswith("pattern") else (list, str) if key == "target_modules" else list
        if value and not (isinstance(value, kinds) and all(isinstance(each, str) for each in value)):
            raise ValueError(f"{where} has {key}={value!r}, which PEFT does not write; load an undamaged copy")
        try:
            for pattern in [value] if isinstance(value, str) else value if isinstance(value, dict) else ():
                re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{where} has {key}={value!r}, which is no regular expression: {error}") from None


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != PEFT_WRAPPED)


def is_target(name: str, targets: Iterable[str] | str | None) -> bool:
    """Tell whether a config's targets, which are a list of endings or one regular expression, include `name`."""
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(f".{name}".endswith(f".{target}") for target in targets or ())


def rank_and_scale(config: Mapping[str, Any], name: str) -> tuple[int, float]:
    """Return the rank and the scale that the config gives `name`. The first pattern that fits counts."""

    def setting(key: str, patterns: str) -> Any:
        fitting = (
            value for each, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({each})$", name)
        )
        return next(fitting, config.get(key, DEFAULTS[key]))

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    check_integer(f"the rank of {name}", rank)
    check_number(f"the alpha of {name}", alpha)
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def with_ranks(config: Mapping[str, Any], wanted: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """Return the config, with a pattern added for each name that would not get its `wanted` rank and alpha."""
    ranks: dict[str, float] = {}
    alphas: dict[str, float] = {}
    for name, (rank, alpha) in wanted.items():
        if rank_and_scale(config, name) != (rank, alpha / rank):
            ranks[name], alphas[name] = rank, alpha / math.sqrt(rank) if config.get("use_rslora") else alpha
    patterns = {"rank_pattern": ranks, "alpha_pattern": alphas}
    return dict(config) | {key: ours | (config.get(key) or {}) | ours for key, ours in patterns.items()}


def stems(path: str, count: int) -> list[str]:
    """List how the tensors' names start, if PEFT has adapted that many matrices of the experts module at `path`."""
    return [joined(path, *[PEFT_WRAPPED] * depth) for depth in reversed(range(count))]


def as_stored(a: Tensor, b: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Turn a `LowRank`'s A and B into PEFT's shapes. With `interleaved`, the module's gate and up outputs alternate."""
    b = b.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if interleaved else b
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def as_term(a: Tensor, b: Tensor, experts: int, scale: float, interleaved: bool) -> LowRank:
    """Undo `as_stored`, in a way that autograd can differentiate."""
    b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    b = b.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if interleaved else b
    return LowRank(a.unflatten(0, (experts, -1)), b, scale)
