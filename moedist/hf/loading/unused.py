"""The tensors of a model's checkpoint that the model does not use, such as multi-token prediction's."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moedist.hf.checkpoint.weights import Weight
from moedist.hf.loading.routes import Routes, other_route

ATTRIBUTE = "_moedist_unused"
# The fields by which configs announce layers for multi-token prediction.
PREDICTION_FIELDS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "use_mtp",
)
logger = logging.getLogger("moedist.hf")


class UnusedTensors(Mapping[str, Tensor]):
    """Tensors by their names in the checkpoint. Each is read, and decoded if it was quantized, when it is asked for."""

    def __init__(self, weights: dict[str, Weight], dtype: torch.dtype = torch.float32):
        self._weights, self._dtype = weights, dtype

    def __getitem__(self, name: str) -> Tensor:
        weight = self._weights[name]
        if not weight.format:
            return weight.read().clone(memory_format=torch.contiguous_format)
        if len(weight.shape) != 3:
            return weight.read().to(self._dtype).contiguous()
        stack = torch.empty(weight.shape, dtype=self._dtype)
        for index, matrix in enumerate(stack.split(1)):
            matrix.copy_(weight.read(slice(index, index + 1)))
        return stack

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def unused_tensors(model: Any) -> UnusedTensors:
    """Return what a save must write beside the model's own tensors: unquantized, contiguous and on the CPU.

    Take one at a time, since a prediction layer has as many experts as any other.
    """
    return vars(model).get(ATTRIBUTE, UnusedTensors({}))


def keep_unused(
    model: Any, unused: dict[str, Weight], saved_model: Callable[[], Any], key_mapping: Any, dtype: torch.dtype
) -> None:
    """Attach the `unused` weights to the model. They stay in their files, which are mapped into memory.

    What the model that the checkpoint was saved from did use, such as a head or a vision tower, is left out: the new
    model's config does not describe it.
    """
    if not unused:
        return
    routes = Routes(saved_model(), key_mapping)
    owners = {name: routes.of(name) or other_route(name, routes) for name in unused}
    if gone := [name for name in unused if owners[name]]:
        logger.warning(
            "This %s has no place for %d of the checkpoint's tensors, such as %s, and a save will not hold them.",
            type(model).__name__, len(gone), gone[0],
        )  # fmt: skip
    if kept := [weight for name, weight in unused.items() if not owners[name]]:
        files = kept[0].files.only(name for weight in kept for name in weight.parts.names())
        vars(model)[ATTRIBUTE] = UnusedTensors({weight.name: replace(weight, files=files) for weight in kept}, dtype)


def without_absent_layers(model: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Make a saved `config` announce multi-token prediction only if a save holds its layers."""
    carried = any(not name.endswith("inv_freq") for name in unused_tensors(model))
    if carried or any("mtp" in name for name, _ in model.named_parameters()):
        return config
    changed: set[str] = set()

    def cleared(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: cleared(name, each) for name, each in value.items()}
        if key in PREDICTION_FIELDS and value:
            changed.add(key)
            return type(value)()
        return value

    config = cleared("", config)
    if changed:
        logger.warning(
            "The model has no weights for multi-token prediction (MTP), so the saved config has %s = 0. To keep a "
            "checkpoint's, load it with moedist.hf.from_pretrained.", " and ".join(sorted(changed)),
        )  # fmt: skip
    return config
