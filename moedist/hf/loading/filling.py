"""Reading a checkpoint's experts into a converted model, one expert at a time, as plain parameters or frozen."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moedist.comm.agreement import of_all_ranks, raising_together
from moedist.experts.state import state_of
from moedist.experts.weights import Mlp, as_stack
from moedist.hf.conversion import experts_modules
from moedist.hf.loading.kept_codes import KeptCodes
from moedist.hf.loading.misread import holds_codes
from moedist.hf.loading.sources import Source
from moedist.model.freezing import rounding_of
from moedist.runtime.shards import held_by_rank, local_values
from moedist.w4a16.packing import Fields, InexactError
from moedist.w4a16.tiled import to_tiles
from moedist.w4a16.weight import FrozenWeight, check_freezable


def origins_of(model: nn.Module, sources: dict[str, Source]) -> dict[str, str]:
    """Map each expert parameter to the first of those tied to it that has a source. Freezing hides the ties."""
    first = {model.get_parameter(name): name for name in reversed(sources)}
    modules = experts_modules(model).items()
    names = [f"{owner}.{name}" for owner, module in modules for name in state_of(module).names]
    return {name: first[model.get_parameter(name)] for name in names}


@torch.no_grad()
def read_wide(model: nn.Module, sources: dict[str, Source], origins: dict[str, str]) -> None:
    """Fill the experts' unquantized parameters. In a frozen layer those are only the biases."""
    wide = {held: origin for name, origin in origins.items() if isinstance(held := _held(model, name), Tensor)}
    for source in dict.fromkeys(sources[origin] for origin in wide.values()):
        own = [(name, local_values(each), held_by_rank(each)) for each, name in wide.items() if sources[name] is source]
        experts, device = own[0][2][0], own[0][1].device
        for index, parts in enumerate(source.read(range(experts.start, experts.stop), device)):
            for name, local, held in own:
                local[index].copy_(parts[name][held[1:]])
            parts.clear()
        for name, local, _ in own:
            _check_not_codes(source, name, local)


@torch.no_grad()
def read_frozen(
    model: nn.Module, sources: dict[str, Source], origins: dict[str, str], dtype: torch.dtype, mesh: DeviceMesh | None,
    allow_rounding: bool,
) -> None:  # fmt: skip
    """Fill the frozen weights. What is not stored in 4 bits is rounded to `dtype` first, as a master weight is."""
    weights = {name: held for name in origins if isinstance(held := _held(model, name), FrozenWeight)}
    outer: dict[Tensor, Tensor] = {}  # by the tiles, which tied weights share
    with raising_together(mesh):
        for name, weight in weights.items():
            if weight.tiles in outer:
                continue
            tiles, scales = weight.tiled.tiles, []
            matrices = _matrices(model, name, sources[origins[name]], origins[name], dtype, allow_rounding)
            for index, fields in enumerate(matrices):
                tiles[index] = to_tiles(fields.codes, fields.scales)[0]
                scales.append(fields.outer_scale.view(-1).expand(2))
            outer[weight.tiles] = torch.stack(scales)
    both = [outer[weight.tiles] for weight in weights.values()]
    by_rank = of_all_ranks([torch.equal(*each.unbind(1)) for each in both], mesh)
    for weight, each, agree in zip(weights.values(), both, zip(*by_rank, strict=True), strict=True):
        weight.set_outer_scale(each[:, 0] if all(agree) else each)


def _held(model: nn.Module, name: str) -> Any:
    owner, _, own = name.rpartition(".")
    return getattr(model.get_submodule(owner), own)


def _matrices(
    model: nn.Module, name: str, source: Source, target: str, dtype: torch.dtype, allow_rounding: bool
) -> Iterator[Fields]:
    """Yield this rank's matrices of the frozen weight `name`, which the source makes as its `target`."""
    weight, module = _held(model, name), model.get_submodule(name.rpartition(".")[0])
    view, held = partial(_as_frozen, module, name.endswith(".down_proj")), held_by_rank(weight.tiles)[0]
    experts, kept = range(held.start, held.stop), KeptCodes(source, target, view, weight.device)
    rounding, read = rounding_of(state_of(module), state_of(module).recipe), source.reader(weight.device)

    def rounded(expert: int) -> Fields:
        values = read(expert)[target].to(dtype)
        _check_not_codes(source, target, values[None])
        check_freezable(_stored_as(source, target, expert), values)
        return rounding.apply(view(values)[None], allow_rounding)

    for expert in experts:
        try:
            fields = kept.read(expert, allow_rounding) if kept.is_in_fp4(expert) else rounded(expert)
        except InexactError as error:
            if not allow_rounding:
                raise ValueError(
                    f"{_stored_as(source, target, expert)} cannot be frozen exactly: {error}. Pass allow_rounding=True "
                    "to round what does not fit, or name the layer in bf16_layers"
                ) from None
            fields = rounded(expert)
        yield fields


def _as_frozen(module: nn.Module, is_down: bool, matrix: Tensor) -> Tensor:
    """View one expert's part of a parameter as [out, in], in the order of rows that a frozen weight has."""
    mlp = state_of(module).storage.view(Mlp(matrix[None], matrix[None]))
    return as_stack(mlp.down if is_down else mlp.up)[0]


def _stored_as(source: Source, target: str, expert: int) -> str:
    weights = source.weights_of(target, expert)
    return f"expert {expert} ({' and '.join(weight.parts.codes for weight in weights)} in {weights[0].files.folder})"


def _check_not_codes(source: Source, target: str, stack: Tensor) -> None:
    if holds_codes(stack) and not source.is_quantized(target):
        weight = source.weights[0]
        raise ValueError(
            f"{weight.parts.codes} in {weight.files.folder} or an expert beside it holds quantized codes without "
            "their scales, as a model that was misread and then saved does; load the original checkpoint"
        )
