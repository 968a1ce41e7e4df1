"""`Source`: the stored tensors that make up an expert parameter, and how one expert's part of it is read.

transformers' own converters do the stacking, joining and transposing. They are given one expert's tensors at a time,
so that a rank reads only its own, and holds little beside the result.
"""

import copy
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import Interleave, Transpose

from moedist.hf.checkpoint.names import original_names
from moedist.hf.checkpoint.reader import Checkpoint, stored_twice
from moedist.hf.checkpoint.tensor_files import FLOATS
from moedist.hf.checkpoint.weights import Device, Fp4Weight, Weight
from moedist.hf.loading.routes import Route, Routes, other_route
from moedist.hf.registry import stored_names

NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")


class Piece(NamedTuple):
    """What a conversion reads of one stored weight: some matrices of a stack, or all of it."""

    pattern: str
    weight: Weight
    rows: slice | None


@dataclass(eq=False)
class Source:
    """The tensors that one conversion turns into expert parameters of `module`.

    inputs: for each of the converter's patterns, one stack or a tensor for each expert.
    operations: the converter's, with its transposes decided. Without any, the inputs are stacked and joined here.
    targets: the parameters that it makes. There are two where two modules' experts share one numbered list.
    piecewise: whether the converter can make one expert at a time, as every one can that treats all experts alike.
    """

    model: Any
    module: Any
    route: Route
    inputs: dict[str, list[Weight]] = field(default_factory=dict)
    operations: list[Any] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    piecewise: bool = True

    @property
    def weights(self) -> list[Weight]:
        return [weight for some in self.inputs.values() for weight in some]

    @property
    def experts(self) -> int:
        return self.module.down_proj.shape[0]

    def is_quantized(self, target: str) -> bool:
        """Tell whether any of the tensors that make up this one of `targets` is quantized."""
        weights = self.weights
        if all(map(self.is_list, self.inputs)):
            start = self.targets.index(target) * self.experts
            weights = [weight for some in self.inputs.values() for weight in some[start : start + self.experts]]
        return any(weight.files.dtype(weight.parts.codes) not in FLOATS for weight in weights)

    def weights_of(self, target: str, expert: int) -> list[Weight]:
        """List the stored weights that hold this expert's part of one of `targets`."""
        if not all(map(self.is_list, self.inputs)):
            return [piece.weight for piece in self.pieces(expert)]
        return [weights[self.targets.index(target) * self.experts + expert] for weights in self.inputs.values()]

    def pieces(self, expert: int | None) -> list[Piece]:
        """List what is read to make this expert, in the order of reading. Unless `piecewise`, that is everything."""
        pieces = []
        for pattern, weights in self.inputs.items():
            if expert is None or not self.piecewise:
                pieces += [Piece(pattern, each, None) for each in weights]
            elif self.is_list(pattern):
                pieces += [Piece(pattern, each, None) for each in weights[expert :: self.experts]]
            else:
                rows = slice(expert, expert + 1)
                pieces += [Piece(pattern, one, rows if one.shape[:1] == (self.experts,) else None) for one in weights]
        return pieces

    def read(self, experts: range, device: Device = "cpu") -> Iterator[dict[str, Tensor]]:
        """Give each of these experts' parts of the targets, decoded to float32 if they are quantized."""
        return map(self.reader(device), experts)

    def reader(self, device: Device) -> Callable[[int], dict[str, Tensor]]:
        """Return a function that reads one expert. Unless `piecewise`, it holds all from its first call on."""
        convert = functools.partial(self.convert, lambda weight, rows: weight.read(rows, device))
        whole = functools.cache(convert)

        def read(expert: int) -> dict[str, Tensor]:
            made, index = (convert(expert), 0) if self.piecewise else (whole(None), expert)
            return {name: value[index] for name, value in made.items()}

        return read

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Find the shape of each parameter that the source makes, without reading."""
        made = self.convert(lambda weight, rows: weight.meta()[rows or ...], 0 if self.piecewise else None)
        count = self.experts if self.piecewise else 1
        return {name: (count * value.shape[0], *value.shape[1:]) for name, value in made.items()}

    def is_list(self, pattern: str) -> bool:
        """Tell whether an input has a numbered tensor for each expert."""
        return "*" in pattern and len(self.inputs[pattern][0].shape) < self.model.get_parameter(self.route.target).ndim

    def convert(self, read: Callable[[Weight, slice | None], Tensor], expert: int | None) -> dict[str, Tensor]:
        """Make the targets of one expert, or of all, from what `read` gives for each of the `pieces`."""
        tensors: dict[str, list[Tensor]] = {}
        for pattern, weight, rows in self.pieces(expert):
            tensors.setdefault(pattern, []).append(read(weight, rows))
        target, converter = self.route[:2]
        if self.operations:
            converter = copy.copy(converter)
            converter.operations, converter.collected_tensors = self.operations, tensors
            made = converter.convert(target, model=self.model, config=self.model.config)
            made = {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
        elif "*" in self.route.pattern:
            made = {target: self._joined([torch.stack(tensors.pop(key)) for key in sorted(tensors)])}
        else:
            made = {target: tensors.popitem()[1][0]}
        if self.module.is_transposed and self._reads_as_linear():
            return {name: value.mT if value.ndim == 3 else value for name, value in made.items()}
        return made

    def _joined(self, stacks: list[Tensor]) -> Tensor:
        if len(stacks) == 1:
            return stacks[0]
        return torch.stack(stacks, 1 if self.module.is_concatenated else 2).flatten(1, 2)

    def _reads_as_linear(self) -> bool:
        """Tell whether the inputs are [out, in] and no operation knows that the module wants [in, out]."""
        ours = self.route.converter is None and "*" in self.route.pattern
        return ours or _is_fp4_stack(self.weights[0])


def _is_fp4_stack(weight: Weight) -> bool:
    return isinstance(weight, Fp4Weight) and len(weight.shape) == 3


def find_sources(model: Any, modules: dict[str, Any], checkpoint: Checkpoint, routes: Routes) -> dict[str, Source]:
    """Find and check the source of each parameter of `modules`. Every rank checks all experts, so all raise alike.

    Of parameters that are tied, only one needs to have a source.
    """
    wanted = {f"{owner}.{name}": module for owner, module in modules.items() for name in stored_names(module)}
    found: dict[str, Source] = {}
    for weight in checkpoint.weights.values():
        route = routes.of(weight.name) or other_route(weight.name, routes)
        if route is not None and route.target in wanted:
            checkpoint.check_has_values(weight)
            source = found.setdefault(route.target, Source(model, wanted[route.target], route))
            layouts = {(each.converter, bool(each.pattern)) for each in (source.route, route)}
            if len(layouts) > 1 or (route.pattern in source.inputs and "*" not in route.pattern):
                raise stored_twice(source.weights[0], weight)
            source.inputs.setdefault(route.pattern, []).append(weight)
    turned = {source.module for source in found.values() if _is_stored_transposed(source)}
    for source in found.values():
        _choose_operations(source, source.module in turned)
        _check_lists(source)
        _check_shapes(source, wanted)
    sources = {target: source for source in found.values() for target in source.targets}
    stored = {model.get_parameter(name) for name in sources}
    for name in (name for name in wanted if model.get_parameter(name) not in stored):
        raise checkpoint.files.missing(next(iter(original_names(model, {name: routes.state[name]}))))
    return sources


def _optional_transposes(source: Source) -> list[Any]:
    operations = getattr(source.route.converter, "operations", [])
    return [each for each in operations if isinstance(each, Transpose) and each.check_dims]


def _is_stored_transposed(source: Source) -> bool:
    shape, stored = source.model.get_parameter(source.route.target).shape, source.weights[0].shape
    return bool(_optional_transposes(source)) and stored != shape and stored == (shape[0], *shape[:0:-1])


def _choose_operations(source: Source, turned: bool) -> None:
    """Where transformers transposes a stack only if its shape is wrong, go by all of the module's stacks instead.

    It would misread a square one. A stack in 4 bits shows by its blocks which way it lies, and needs no transpose.
    """
    optional, fp4 = _optional_transposes(source), _is_fp4_stack(source.weights[0])
    for each in getattr(source.route.converter, "operations", []):
        if not isinstance(each, Transpose) or not (fp4 or each in optional):
            source.operations.append(each)
        elif turned and not fp4:
            source.operations.append(Transpose(each.dim0, each.dim1))
    if not source.module.is_concatenated or any(isinstance(each, Interleave) for each in source.operations):
        for weights in source.inputs.values():
            weights[:] = [replace(each, interleaved=True) if isinstance(each, Fp4Weight) else each for each in weights]


def _check_lists(source: Source) -> None:
    """Raise unless each list has every expert once, all in one shape. transformers would stack whatever is there."""
    count = source.experts * len(getattr(source.route.converter, "target_patterns", [None]))
    for weights in (source.inputs[pattern] for pattern in filter(source.is_list, source.inputs)):
        files, numbered = weights[0].files, dict[int, Weight]()
        for weight in weights:
            number = int(NUMBER.sub(r"\2", weight.name))
            if number >= count:
                raise ValueError(
                    f"{files.describe(weight.parts.codes)}, but the config has only {count} experts there; "
                    "use the config that was saved with these weights"
                )
            if numbered.setdefault(number, weight) is not weight:
                raise stored_twice(numbered[number], weight)
        for number in (number for number in range(count) if number not in numbered):
            raise files.missing(NUMBER.sub(rf"\g<1>{number}\3", weights[0].parts.codes))
        weights[:] = [numbered[number] for number in range(count)]
        for start in range(0, count, source.experts):
            _check_alike(weights[start : start + source.experts])


def _check_alike(weights: list[Weight]) -> None:
    usual = Counter(weight.shape for weight in weights).most_common(1)[0][0]
    for weight in (weight for weight in weights if weight.shape != usual):
        raise ValueError(
            f"{weight.parts.codes} in {weight.files.folder} has the shape {weight.shape}; it must have {usual}, as "
            "the other experts do"
        )


def _check_shapes(source: Source, wanted: dict[str, Any]) -> None:
    """Run the conversion on meta tensors, which finds the source's targets and whether it can go expert by expert."""
    stacks = [each for pattern, weights in source.inputs.items() if not source.is_list(pattern) for each in weights]
    sliced = all(each.shape[:1] in ((), (1,), (source.experts,)) for each in stacks)
    sliced = sliced and (not stacks or any(each.shape[:1] == (source.experts,) for each in stacks))
    outcome = ""
    for piecewise in (True, False) if sliced else (False,):
        source.piecewise = piecewise
        try:
            shapes = source.shapes()
        except (RuntimeError, ValueError, IndexError) as error:
            outcome = f"cannot be joined ({error})"
            continue
        if all(name in wanted and source.model.get_parameter(name).shape == shapes[name] for name in shapes):
            source.targets = list(shapes)
            return
        outcome = f"gives the shape {next(iter(shapes.values()))}"
    target, first = source.route.target, [weights[0] for weights in source.inputs.values()]
    raise ValueError(
        f"{' and '.join(each.files.describe(each.parts.codes) for each in first)}, which {outcome}; by the config, "
        f"{target} must have {tuple(source.model.get_parameter(target).shape)}. {_absent(source)}"
    )


def _absent(source: Source) -> str:
    """Name the tensors that a source lacks altogether, such as every up projection of a layer."""
    target = source.route.target
    usual = original_names(source.model, {target: source.model.get_parameter(target).detach()})
    kinds = {tuple(weight.name.split(".")[-2:]) for weight in source.weights}
    absent = [name for name in usual if tuple(name.split(".")[-2:]) not in kinds]
    if absent and len(absent) < len(usual):
        return f"{absent[0]} is missing; load a whole copy of the checkpoint"
    return "Use the config that was saved with these weights"
