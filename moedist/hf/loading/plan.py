"""`Plan`: what becomes of each tensor of a checkpoint in one model, and the loading of all but the experts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.hf import compat
from moedist.hf.checkpoint.labels import Label
from moedist.hf.checkpoint.names import original_names
from moedist.hf.checkpoint.reader import Checkpoint
from moedist.hf.checkpoint.tensor_files import FLOATS, Files
from moedist.hf.checkpoint.weights import Weight
from moedist.hf.conversion import experts_modules
from moedist.hf.loading.routes import Route, Routes
from moedist.hf.loading.sources import find_sources
from moedist.hf.selection import deferring


def outline_of(model_class: Any, config: Any) -> Any:
    """Build the model on the meta device."""
    with torch.device("meta"), deferring():
        return model_class(copy.deepcopy(config))


def allocate_experts(model: nn.Module, device: torch.device | str) -> None:
    """Give the experts new, empty parameters on `device`. Those that are tied stay so."""
    made: dict[Tensor, nn.Parameter] = {}
    for module in nn.ModuleList(experts_modules(model).values()).modules():  # frozen weights are submodules
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in made:
                empty = torch.empty_like(old, device=device, memory_format=torch.contiguous_format)
                made[old] = (nn.Parameter if isinstance(old, DTensor) else type(old))(empty, old.requires_grad)
            module.register_parameter(name, made[old])


class Plan:
    """Sorts a checkpoint's weights into the experts' `sources`, `dense` and `unused`, without reading any."""

    def __init__(
        self, files: Files, label: Label, model_class: Any, config: Any, key_mapping: dict[str, str] | None = None
    ):
        self._files, self._config, self._key_mapping = files, config, key_mapping
        self._outline = outline_of(model_class, config)
        modules, self._routes = experts_modules(self._outline), Routes(self._outline, key_mapping)
        self._checkpoint = Checkpoint(files, label, self._routes.target_of)
        self.sources = find_sources(self._outline, modules, self._checkpoint, self._routes)
        taken = {weight.name for source in self.sources.values() for weight in source.weights}
        self.dense: dict[str, Weight] = {}
        self.unused: dict[str, Weight] = {}
        for name, weight in self._checkpoint.weights.items():
            route = self._routes.of(name)
            if name not in taken:
                (self.dense if route else self.unused)[name] = weight
            if route and self._routes.state[route.target].dtype in FLOATS.values():
                self._checkpoint.check_has_values(weight)
        self._checkpoint.check_scales_are_consumed(self.unused)

    def unquantized_layers(self) -> list[str]:
        """Name the expert layers that the checkpoint holds unquantized, if it holds others quantized."""
        downs = {name: source for name, source in self.sources.items() if name.endswith(".down_proj")}
        plain = [name for name, source in downs.items() if not source.is_quantized(name)]
        ties = {self._outline.get_parameter(name) for name in plain} if len(plain) < len(downs) else set()
        return [name for name, module in experts_modules(self._outline).items() if module.down_proj in ties]

    @deferring()
    def without_experts(self, dtype: torch.dtype, saved_model: Callable[[], Any], resized: bool = False) -> Any:
        """Let transformers load all but the experts, to the CPU. Returns the model, with meta experts.

        saved_model: gives the model that the checkpoint was saved from. A head that it lacks is drawn anew.
        resized: whether parameters whose shape the config has changed are drawn anew too.
        """
        state: dict[str, Any] = dict.fromkeys(self.unused, torch.empty(0))  # for transformers' report
        for name, weight in self.dense.items():
            route = self._routes.of(name)
            state[route.alias if route and route.alias else name] = weight if weight.format else weight.read()
        try:
            model, found = type(self._outline).from_pretrained(
                None, config=self._config, state_dict=state | self._placeholders(dtype), dtype=dtype,
                key_mapping=self._key_mapping, output_loading_info=True, ignore_mismatched_sizes=True,
            )  # fmt: skip
        except RuntimeError:
            self._check_dense_conversions()
            raise
        compat.forget_used_conversions(model)  # the list lacks the experts' renamings
        body = {id(value) for value in model.base_model.state_dict(keep_vars=True).values()}
        for name in sorted(found["missing_keys"]):
            is_head = id(model.get_parameter_or_buffer(name)) not in body
            if not is_head or name in saved_model().state_dict():
                raise self._files.missing(self._stored_name(name))
        for name, shape, wanted in [] if resized else sorted(found["mismatched_keys"]):
            raise ValueError(
                f"{self._stored_name(name)} in {self._files.folder} has the shape {tuple(shape)}; by the config it "
                f"must have {tuple(wanted)}. Use its own config, or ignore_mismatched_sizes=True to draw it anew"
            )
        allocate_experts(model, "meta")
        return model

    def _placeholders(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Make a stand-in for each expert parameter, which is one number expanded to its shape.

        If tied parameters are both stored, transformers keeps the tie only if they are equal. So these differ if
        the stored ones do.
        """
        first: dict[Tensor, str] = {}
        placeholders = {}
        for number, name in enumerate(self.sources):
            parameter = self._outline.get_parameter(name)
            other = first.setdefault(parameter, name)
            value = 0 if other == name or self._are_equal(name, other) else 1 + number % 128
            placeholders[name] = torch.full((), value, dtype=dtype).expand(parameter.shape)
        return placeholders

    def _are_equal(self, first: str, second: str) -> bool:
        one, other = (self.sources[name].read(range(self.sources[name].experts)) for name in (first, second))
        return all(torch.equal(a[first].float(), b[second].float()) for a, b in zip(one, other, strict=True))

    def _check_dense_conversions(self) -> None:
        """Repeat transformers' conversions on meta tensors, to name the tensors of one that fails."""
        inputs: dict[str, list[tuple[Route, Weight]]] = {}
        for name, weight in self.dense.items():
            if (route := self._routes.of(name)) and route.converter:
                inputs.setdefault(route.target, []).append((route, weight))
        for target, some in inputs.items():
            converter = copy.deepcopy(some[0][0].converter)
            for route, weight in some:
                converter.add_tensor(target, weight.name, route.pattern, weight.meta())
            try:
                converter.convert(target, model=self._outline, config=self._config)
            except (RuntimeError, ValueError, LookupError) as error:
                stored = " and ".join(self._files.describe(weight.parts.codes) for _, weight in some[:3])
                raise ValueError(
                    f"{stored}, from which transformers cannot make {target} ({error}); load a whole copy of the "
                    "checkpoint, with its own config"
                ) from None

    def _stored_name(self, name: str) -> str:
        for weight in self.dense.values():
            if (route := self._routes.of(weight.name)) and route.target == name:
                return weight.parts.codes
        return next(iter(original_names(self._outline, {name: self._routes.state[name]})))
