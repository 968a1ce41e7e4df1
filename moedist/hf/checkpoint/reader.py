"""`Checkpoint`: a folder's weights, under the names and shapes that they would have unquantized."""

import math
from collections.abc import Callable, Collection

import torch
from transformers.core_model_loading import dot_natural_key

from moedist.hf.checkpoint.labels import READABLE, Label
from moedist.hf.checkpoint.names import paths_to
from moedist.hf.checkpoint.parts import ACTIVATION_SCALE, ANY_SCALE, CODE_DTYPES, Parts, parts_around, usual_name
from moedist.hf.checkpoint.recognition import quantized_weight
from moedist.hf.checkpoint.tensor_files import FLOATS, FP8, Files
from moedist.hf.checkpoint.weights import Weight


def stored_dtype(files: Files) -> torch.dtype:
    """Return a checkpoint's dtype, which is taken from its largest unquantized tensor."""
    floats = [name for name in files.names() if files.dtype(name) in FLOATS]
    largest = max(floats, key=lambda name: math.prod(files.shape(name)), default=None)
    return torch.float32 if largest is None else FLOATS[files.dtype(largest)]


class Checkpoint:
    """Each stored tensor is a part of one of `weights`, or a static scale of activations, which is left out.

    target_of: gives the parameter that the model loads a tensor of this name into, if any.
    """

    def __init__(self, files: Files, label: Label, target_of: Callable[[str], str | None]):
        self.files, self.label = files, label
        names = sorted(files.names(), key=dot_natural_key)  # the order in which transformers renames and stacks them
        free = {name for name in names if target_of(name) is None}
        self._check_readable(names)
        around = {name: parts_around(files, name) for name in names if files.dtype(name) in CODE_DTYPES}
        beside = {name for _, parts in around.values() for name in parts.names()[1:]}
        weights, self._bare = [], set[str]()
        for name, parts in (each for codes, each in around.items() if codes not in beside):
            if parts.scales is not None and parts.scales not in free:
                if target_of(parts.scales) == target_of(parts.codes):  # one of transformers' converters decodes it
                    continue
                parts = parts._replace(scales=None)  # it is a parameter of its own
            if parts.scales is None and (parts.names() == [name] or parts.codes not in free):
                self._bare.add(parts.codes)
            else:
                weights.append(quantized_weight(files, name, parts, label.schemes_for(name)))
        done = {name for weight in weights for name in weight.parts.names()}
        done |= {name for name in free if ACTIVATION_SCALE.search(name)}
        if label.simulated:
            floats = (name for name in names if files.dtype(name) in FLOATS and name.endswith(".weight"))
            done |= {part for name in floats for part in parts_around(files, name)[1].names()[1:] if part in free}
        weights += [Weight(files, name, Parts(name), files.shape(name)) for name in names if name not in done]
        self.weights: dict[str, Weight] = {}
        for weight in sorted(weights, key=lambda weight: dot_natural_key(weight.name)):
            if (first := self.weights.setdefault(weight.name, weight)) is not weight:
                raise stored_twice(first, weight)

    def _check_readable(self, names: list[str]) -> None:
        if all(scheme.readable for scheme in self.label.schemes):
            return
        for name in (name for name in names if self.files.dtype(name) not in (*FLOATS, "I64", "BOOL")):
            if unknown := [scheme for scheme in self.label.schemes_for(name) if not scheme.readable]:
                raise ValueError(
                    f"{self.files.describe(name)}, quantized as {unknown[0]}; moedist reads {READABLE}. Load the "
                    "checkpoint that this one was made from, or dequantize it with the library that made it"
                )

    def check_has_values(self, weight: Weight) -> None:
        """Raise if a weight that must hold real numbers is codes without their scales."""
        name = weight.parts.codes
        if name in self._bare and (self.label.schemes or self.files.dtype(name) not in FP8):  # FP8 may be a plain cast
            parts = parts_around(self.files, name)[1]
            raise ValueError(
                f"{self.files.describe(name)}, and its {usual_name(self.files, name, parts, 'scales')} is missing; "
                f"load a whole copy of the checkpoint. moedist reads {READABLE}"
            )

    def check_scales_are_consumed(self, unused: Collection[str]) -> None:
        """Raise if one of the `unused` weights is a scale in a layer that the model does use."""
        used = [name for name in self.weights if name not in unused]
        owners = {name.rpartition(".")[0] for name in used}
        layers = {name.removesuffix(".weight") for name in used}
        for name in unused:
            owner = name.rpartition(".")[0]
            inside = owner in owners or not layers.isdisjoint(paths_to(owner))  # such as a layer's input_quantizer
            if inside and ANY_SCALE.search(name) and not self.weights[name].format:
                raise ValueError(
                    f"{self.files.describe(name)}, and is a scale that no weight takes; moedist reads {READABLE}. "
                    "Delete it if the weights beside it hold their full values, or else load the checkpoint that "
                    "this one was made from"
                )


def stored_twice(first: Weight, second: Weight) -> ValueError:
    return ValueError(
        f"{first.parts.codes} and {second.parts.codes} in {first.files.folder} stand for the same weight; "
        "delete the one that is stale"
    )
