"""The names under which a save writes a model's tensors, which are those of its own checkpoints."""

import itertools
import re
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

PER_EXPERT = re.compile(r"(?P<prefix>.*experts)\.(?P<number>\d+)\.(?P<kind>\w+)\.weight")
PARAMETER = re.compile(r".*experts\.(gate_up|up|down)_proj")
USUAL_KINDS = ("gate_proj", "up_proj", "down_proj")
KINDS = (USUAL_KINDS, ("w1", "w3", "w2"))


@dataclass(frozen=True)
class Linears:
    """Expert e has the layers `{prefix}.{e}.{kind}` [out, in], for the kinds of its gate, up and down matrix.

    first: what is added to e, where another module's experts come first in the same list.
    """

    prefix: str
    kinds: tuple[str, ...] = USUAL_KINDS
    first: int = 0

    def of(self, parameter: str, expert: int) -> list[str]:
        """Name the linear layers that make up this expert's part of a parameter."""
        kinds = {"gate_up_proj": self.kinds[:2], "up_proj": self.kinds[1:2], "down_proj": self.kinds[2:]}[parameter]
        return [f"{self.prefix}.{self.first + expert}.{kind}" for kind in kinds]


def paths_to(name: str) -> list[str]:
    """List a dotted name's ancestors and itself. For "a.b.c", these are "a", "a.b" and "a.b.c"."""
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def _linears(name: str) -> Linears | None:
    if match := PER_EXPERT.fullmatch(name):
        for kinds in (kinds for kinds in KINDS if match["kind"] in kinds):
            return Linears(match["prefix"], kinds, int(match["number"]))
    return None


def original_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and convert `tensors` to the form in which the model's own checkpoints hold them.

    A conversion may need parameters that are not given, as ERNIE-VL's needs a layer's text and vision experts. It gets
    stand-ins for those, on a device of their own, and what it makes of them is left out.
    """
    partners = _partners(model, tensors)
    if not partners:
        return revert_weight_conversion(model, tensors)
    stand_ins = {name: torch.empty(attrgetter(name)(model).shape, device="meta") for name in partners}  # may be frozen
    given = {
        name: torch.zeros((), device="cpu").expand(value.shape) if value.is_meta else value
        for name, value in tensors.items()
    }
    made = revert_weight_conversion(model, given | stand_ins)
    return {name: value for name, value in made.items() if not value.is_meta}


def _partners(model: Any, tensors: dict[str, Tensor]) -> set[str]:
    """Name the other expert parameters that the checkpoints' converters make together with these."""
    found = set()
    for converter in get_model_conversion_mapping(model):
        targets = converter.target_patterns
        for name, target in itertools.product(tensors, targets if len(targets) > 1 else ()):
            if name.endswith(f".{target}"):
                found |= {name.removesuffix(target) + each for each in targets}
    return {name for name in found - tensors.keys() if PARAMETER.fullmatch(name)}


def linears_to_write(model: Any, name: str, module: Any) -> Linears:
    """Name the per-expert layers of an export: as the model's checkpoints do if they have any, or else as usual."""
    names = original_names(model, {f"{name}.down_proj": torch.empty(module.down_proj.shape, device="meta")})
    return _linears(next(iter(names))) or Linears(name)
