"""Computing W + scale · B·A for one expert's matrix at a time, rounded as a merge or an export will hold it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from moedist.experts.adapters import NO_ADAPTERS, LowRank
from moedist.experts.shared import SharedExperts, all_expert_layers
from moedist.experts.state import ExpertState
from moedist.experts.weights import Mlp, Storage
from moedist.model.merge_report import Survival, survival_sums
from moedist.model.other_libraries import PEFT_WRAPPED
from moedist.quant.formats import E4M3, MXFP4, NVFP4, UNQUANTIZED, Format
from moedist.runtime.precision import float32_mm, without_autocast
from moedist.runtime.shards import local_values
from moedist.w4a16.coded import Coded, breaks_mxfp4
from moedist.w4a16.rerounding import rerounded
from moedist.w4a16.tiled import CODE_BYTES, TILE_BYTES, Tiled
from moedist.w4a16.weight import FrozenWeight

Stack = Tensor | Tiled  # G matrices: master weights as an `Mlp` has them, or frozen ones


@dataclass(frozen=True)
class Target:
    """What a layer's matrices become.

    format, block_rows: how they are quantized, if they are.
    own: whether the layer multiplies them in that format now, so that its rounding is no effect of the merge.
    dtype: of frozen matrices that become unquantized.
    cast: the dtype that master weights pass through before they are quantized.
    """

    format: Format
    block_rows: int = 1
    own: bool = True
    dtype: torch.dtype = torch.float32
    cast: torch.dtype | None = None


class Folded(NamedTuple):
    """One matrix [N, K]: unquantized, quantized if the `Target` says so, and its part of a `Survival`."""

    wide: Tensor
    coded: Coded | None
    sums: Tensor


def folded(stack: Stack, term: LowRank | None, target: Target) -> Iterator[Folded]:
    """Yield each matrix of the stack with its term added. Frozen ones that keep their format come in NVFP4's form."""
    for index in range(len(stack.tiles if isinstance(stack, Tiled) else stack)):
        update = None
        if term is not None:
            with without_autocast(term.a.device):
                update = float32_mm(term.b[index].float(), term.a[index].float()).mul_(term.scale)
        if isinstance(stack, Tiled):
            yield _from_codes(Coded.read(stack, index), stack.columns, update, target)
        else:
            yield _from_master(stack[index].flatten(0, -2), update, target)


def _from_codes(old: Coded, columns: int, update: Tensor | None, target: Target) -> Folded:
    padded = old.values()
    base = padded[:, :columns]
    wide, coded = base if update is None else base + update, None
    if target.format == UNQUANTIZED:
        wide = wide.to(target.dtype)
    elif not target.own:
        coded = _quantized(wide, target, update is not None)
    elif update is None:
        coded = old
    else:
        coded = rerounded(old, F.pad(wide, (0, padded.shape[1] - columns)), target.format)
    return Folded(wide, coded, _sums(base, update, wide, coded))


def _from_master(master: Tensor, update: Tensor | None, target: Target) -> Folded:
    wide = master if update is None else (master.float() + update).to(master.dtype)
    if target.format == UNQUANTIZED:
        return Folded(wide, None, _sums(master, update, wide, None))
    coded = _quantized(wide, target, update is not None)
    base = _quantized(master, target, False).values() if target.own and update is not None else master
    return Folded(wide, coded, _sums(base, update, wide, coded))


def _quantized(values: Tensor, target: Target, updated: bool) -> Coded:
    if updated and not target.own and target.format == E4M3:
        return Coded.staggered(values)
    return Coded.of(values.to(target.cast), target.format, target.block_rows)


def _sums(base: Tensor, update: Tensor | None, wide: Tensor, coded: Coded | None) -> Tensor:
    """Return a `Survival`'s sums, which are zeros without an update. They are not finite if the result is not."""
    sums = torch.zeros(4, dtype=torch.float64, device=wide.device)
    if update is not None:
        sums = survival_sums(
            base.float(), update, wide.float() if coded is None else coded.values()[:, : base.shape[1]]
        )
    sums[3] = sums[3].where(wide.isfinite().all(), torch.nan)
    return sums


def unquantized(
    stacks: Sequence[Stack], matrices: Sequence[Iterator[Folded]], storage: Storage, dtype: torch.dtype,
    device: torch.device | str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Collect what `folded` makes of a layer's two stacks, in the shapes in which its module stores them."""
    shapes = [
        (len(each.tiles), each.rows, each.columns)
        if isinstance(each, Tiled)
        else (len(each), each.shape[1:-1].numel(), each.shape[-1])
        for each in stacks
    ]
    up, down = (
        torch.empty(
            (count, columns, rows) if storage.transposed else (count, rows, columns), dtype=dtype, device=device
        )
        for count, rows, columns in shapes
    )
    for view, own in zip(storage.view(Mlp(up, down))[:2], matrices, strict=True):
        for index, matrix in enumerate(own):
            view[index] = matrix.wide.reshape(view.shape[1:])
    return up, down


def checked_survival(name: str, sums: Tensor) -> Survival:
    finite = sums.isfinite().tolist()
    if not finite[1]:
        raise ValueError(f"the adapters of {name} hold NaN or infinity, or their product does; load earlier ones")
    if not all(finite):
        raise ValueError(
            f"the weights of {name} would hold NaN or infinity; they must be finite and fit their dtype, so use "
            "bfloat16 or float32 for values beyond 65504"
        )
    return Survival(*sums.tolist())


def frozen_format(layer: nn.Module) -> Format:
    """Return MXFP4 if all of a frozen layer's values are of that format, or else NVFP4. All its ranks must call."""
    weights = [each for each in layer.children() if isinstance(each, FrozenWeight)]
    if any(each.shape[-1] % MXFP4.block for each in weights):
        return NVFP4
    used = False  # zeros are of either format
    for weight in weights:
        tiles = local_values(weight.tiles).unflatten(2, (-1, TILE_BYTES))
        broken = breaks_mxfp4(tiles, local_values(weight.outer_bits).view(torch.float32))
        counts = over_shards(torch.stack([broken, tiles[..., CODE_BYTES:].any().bool()]).int(), weight.tiles).tolist()
        if counts[0]:
            return NVFP4
        used |= counts[1] > 0
    return MXFP4 if used else NVFP4


def over_shards(local: Tensor, parameter: Tensor) -> Tensor:
    """Sum over the ranks that hold different parts of `parameter`."""
    if not isinstance(parameter, DTensor):
        return local
    placements = [each if each.is_replicate() else Partial() for each in parameter.placements]
    return DTensor.from_local(local, parameter.device_mesh, placements).full_tensor()


def check_mergeable(model: nn.Module) -> None:
    """Raise unless the model's experts have adapters, and W + scale · B·A is what each layer computes with."""
    if not (layers := {layer: state for layer, state in all_expert_layers(model).items() if state.adapter}):
        raise ValueError("model's experts have no adapters to merge; moedist.add_adapters gives them some")
    holders: dict[Tensor, list[tuple[str, nn.Module]]] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            holders.setdefault(parameter, []).append((name or "model", module))
    for name, layer in model.named_modules():
        if (state := layers.get(layer)) is None:
            continue
        where = name or "model"
        term = (state.adapters(layer) or NO_ADAPTERS).up
        if term is None or term.a is not getattr(layer, state.adapter_names[0]):
            raise ValueError(
                f"{where} is inside disable_adapters, or PEFT has switched its adapters off; merge while they are on"
            )
        matrices, parts = matrices_of(layer, state), set(layer.modules())
        if PEFT_WRAPPED in name.split(".") or not all(isinstance(each, nn.Parameter) for each in matrices):
            raise ValueError(f"{where} has another adapter, a parametrization or pruning; merge that one first")
        for matrix in matrices:
            if others := [each for each, module in holders[matrix] if module not in parts]:
                raise ValueError(
                    f"{where} is tied to {others[0]}, which its adapters would change too; give each layer its own "
                    "copy of the weights, or leave the adapters unmerged"
                )


def matrices_of(layer: nn.Module, state: ExpertState) -> list[Tensor]:
    """List the tensors in which a layer keeps its matrices, the down one last."""
    if state.frozen:
        return [getattr(layer, name).tiles for name in state.names[:2]]
    if isinstance(layer, SharedExperts):
        return [part.weight for part in (layer.gate_proj, layer.up_proj, layer.down_proj) if part is not None]
    return [getattr(layer, name) for name in state.names[:2]]
