"""Where a checkpoint keeps the experts: in one tensor like the module's, or in a linear layer for each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from moedist.hf.registry import stored_names

PER_EXPERT = re.compile(r"(?P<prefix>.*experts)\.\d+\.(?P<kind>\w+)\.weight")
OUR_KINDS = ("gate_proj", "up_proj", "down_proj")
KINDS = (OUR_KINDS, ("w1", "w3", "w2"))


@dataclass(frozen=True)
class Linears:
    """Expert e has the layers `{prefix}.{e}.{kind}` [out, in], for the kinds of its gate, up and down matrix."""

    prefix: str
    kinds: tuple[str, ...] = OUR_KINDS

    def of(self, parameter: str, expert: int) -> list[str]:
        """The layers that make up this expert's part of a parameter."""
        kinds = {"gate_up_proj": self.kinds[:2], "up_proj": self.kinds[1:2], "down_proj": self.kinds[2:]}[parameter]
        return [f"{self.prefix}.{expert}.{kind}" for kind in kinds]


def _linears(name: str) -> Linears | None:
    match = PER_EXPERT.fullmatch(name)
    return next((Linears(match["prefix"], kinds) for kinds in KINDS if match["kind"] in kinds), None) if match else None


def original_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and convert `tensors` to the form in which the model's own checkpoints hold them."""
    return revert_weight_conversion(model, tensors)


def linears_to_write(model: Any, name: str, module: Any) -> Linears:
    """Name the per-expert layers of an export: as the model's checkpoints do if they have any, or else as usual."""
    names = original_names(model, {f"{name}.down_proj": torch.empty(module.down_proj.shape, device="meta")})
    return _linears(next(iter(names))) or Linears(name)


def find_experts(model: Any, modules: dict[str, Any], names: Iterable[str]) -> dict[str, str | Linears]:
    """Map each parameter of `modules` to where it is among a checkpoint's `names`. Those not found are left out."""
    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    wanted = {f"{name}.{parameter}" for name, module in modules.items() for parameter in stored_names(module)}

    def in_model(name: str, converters: list[Any]) -> str:
        renamed = rename_source_key(name, renamings, converters, model.base_model_prefix, state)[0]
        return renamed if renamed in state else name

    found: dict[str, str | Linears] = {}
    for source in {_linears(name) or name for name in names}:
        if isinstance(source, Linears):
            owner = in_model(f"{source.prefix}.down_proj", []).removesuffix(".down_proj")
            if owner in modules:
                found |= {f"{owner}.{matrix}": source for matrix in stored_names(modules[owner])[:2]}
        elif (target := in_model(source, [])) in wanted:
            found[target] = source
        elif in_model(source, converters) in wanted:
            raise ValueError(
                f"moedist cannot read the experts from {source}; load this model with transformers, and convert it"
            )
    return found


def is_part_of(name: str, sources: set[str | Linears]) -> bool:
    return (_linears(name) or name) in sources
