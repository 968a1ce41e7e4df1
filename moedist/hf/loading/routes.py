"""`Routes`: the parameter that transformers would load each of a checkpoint's tensors into."""

import re
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moedist.hf.checkpoint.names import KINDS
from moedist.runtime.wrappers import plain_name

# Quantizers that know only linear layers write one for each expert, even where the model's own checkpoints have stacks.
LINEAR = re.compile(r"(?P<prefix>.*)\.\d+\.(?P<kind>\w+)\.(?P<end>weight|bias)")
ROLES = {kind: role for kinds in KINDS for kind, role in zip(kinds, ("gate", "up", "down"), strict=True)}
ROLES |= {"gate_up_proj": "gate_up"}


class Route(NamedTuple):
    """Where a tensor goes.

    target: the parameter, or the first of them if the `converter` makes several.
    pattern: which of the converter's inputs the tensor is.
    alias: the name to give transformers, if it would not find the target by the stored one.
    """

    target: str
    converter: Any = None
    pattern: str = ""
    alias: str | None = None


class Routes:
    """Finds the parameter that each stored name belongs to.

    Ask for a checkpoint's names in their sorted order first, since a renaming may depend on an earlier one.
    """

    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None):
        conversions = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._prefix = model.base_model_prefix
        self.state = {plain_name(name): value for name, value in model.state_dict().items()}
        self._known: dict[str, Route | None] = {}

    def of(self, name: str) -> Route | None:
        if name not in self._known:
            self._known[name] = self._find(name)
        return self._known[name]

    def target_of(self, name: str) -> str | None:
        return route.target if (route := self.of(name)) else None

    def _find(self, name: str) -> Route | None:
        target, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self.state)
        if target not in self.state and name in self.state:
            target, pattern = rename_source_key(name, [], [], self._prefix, self.state)
        if target not in self.state:  # a renaming may take the prefix for a layer, as DeepSeek-V4's does in model.norm
            alias = name.removeprefix(f"{self._prefix}.")
            return Route(alias, alias=alias) if alias in self.state else None
        return Route(target) if pattern is None else Route(target, self._by_pattern[pattern], pattern)


def other_route(name: str, routes: Routes) -> Route | None:
    """Route the experts' layouts that transformers does not know: a linear layer for each, or a stack as a layer."""
    match = LINEAR.fullmatch(name)
    if match is None or match["kind"] not in ROLES:
        stack, _, end = name.rpartition(".")
        return routes.of(stack + {"weight": "", "bias": "_bias"}[end]) if end in ("weight", "bias") else None
    down = routes.of(f"{match['prefix']}.down_proj")
    if down is None:
        return None
    owner, role = down.target.removesuffix(".down_proj"), ROLES[match["kind"]]
    parameter = "down_proj" if role == "down" else "up_proj" if f"{owner}.up_proj" in routes.state else "gate_up_proj"
    return Route(f"{owner}.{parameter}{'_bias' if match['end'] == 'bias' else ''}", None, f"*.{role}")
