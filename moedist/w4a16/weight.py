"""`FrozenWeight`: the NVFP4 weight that takes a parameter's place in a frozen module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.quant import quantize
from moedist.quant.formats import BLOCK, NVFP4
from moedist.quant.formats.arithmetic import E4M3_NAN
from moedist.runtime.checks import FLOAT_DTYPES, check_choice
from moedist.runtime.sizes import cdiv
from moedist.w4a16.gemm import expand
from moedist.w4a16.tiled import TILE_BYTES, Tiled, tiles_shape, to_tiles

FIELDS = ("codes", "scales", "outer_scale")
VALUES_AT_ONCE = 2**25  # bounds the copies that packing makes
NO_GRADIENT = (
    "this weight is frozen in 4 bits and has no gradient; train the original, and freeze a copy.deepcopy of it"
)
SAVING_ADVICE = "save its state_dict, or call moedist.hf.save_pretrained with a format"


class _Untrainable(nn.Parameter):
    """A parameter that refuses gradients. It is not a buffer, because `model.requires_grad_()` would skip that."""

    def requires_grad_(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError(NO_GRADIENT)
        return self


class Stored(NamedTuple):
    """A `FrozenWeight`'s own tensors. A call passes these on, because the views in `tiled` cost microseconds."""

    tiles: Tensor
    outer_bits: Tensor
    shape: torch.Size

    @property
    def device(self) -> torch.device:
        return self.tiles.device

    @property
    def tiled(self) -> Tiled:
        tiles = self.tiles.view(*self.tiles.shape[:2], self.tiles.shape[2] // TILE_BYTES, TILE_BYTES)
        return Tiled(tiles, self.outer_bits.view(torch.float32), int(self.shape[-2]), int(self.shape[-1]))


class FrozenWeight(nn.Module):
    """An NVFP4 matrix [N, K] or stack [G, N, K], with an outer (global) scale for each matrix. A new one is zero.

    It holds tiles, but its state dict holds `codes`, `scales` and `outer_scale`, as a plain `QTensor` has them.
    Its tensors are never inference tensors, which could not be loaded into later.
    """

    requires_grad = False

    def __init__(self, shape: Sequence[int], device: torch.device | str | None = None):
        super().__init__()
        self.shape = torch.Size(shape)
        size = tiles_shape(math.prod(shape[:-2]), *shape[-2:])
        with torch.inference_mode(False):
            tiles = torch.zeros(size, dtype=torch.uint8, device=device)
            # Integers, so that no mixed precision rounds them, and not 4-D, so that no memory format reorders them.
            self.tiles = _Untrainable(tiles.flatten(2), False)
            self.outer_bits = _Untrainable(tiles.new_ones(size[0], dtype=torch.float32).view(torch.int32), False)

    @classmethod
    def of(cls, weight: Tensor, block_rows: int = 1, four_over_six: bool = False) -> Self:
        """Quantize a weight that has passed `check_freezable`."""
        frozen = cls(weight.shape, weight.device)
        if weight.is_meta:
            return frozen
        stack = weight.detach().reshape(-1, *weight.shape[-2:])
        at_once = cdiv(VALUES_AT_ONCE, stack[0].numel())
        for part, tiles, outer in zip(*(whole.split(at_once) for whole in (stack, *frozen.tiled[:2])), strict=True):
            padded = F.pad(part, (0, -part.shape[2] % BLOCK))
            q = quantize(padded, NVFP4.name, outer="group", block_rows=block_rows, four_over_six=four_over_six)
            tiles.copy_(to_tiles(q.codes, q.scales))
            outer.copy_(q.outer_scale)
        return frozen

    @property
    def stored(self) -> Stored:
        return Stored(self.tiles, self.outer_bits, self.shape)

    @property
    def tiled(self) -> Tiled:
        return self.stored.tiled

    @property
    def device(self) -> torch.device:
        return self.tiles.device

    @property
    def codes(self) -> Tensor:
        return self._plain()[0]

    @property
    def scales(self) -> Tensor:
        return self._plain()[1]

    @property
    def outer_scale(self) -> Tensor:
        return self.tiled.outer_scale.view(self.shape[:-2]).clone()

    @property
    def grad(self) -> NoReturn:
        raise RuntimeError(NO_GRADIENT)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32."""
        if dtype == torch.float64:
            return self.dequantize().double()
        check_choice("dtype", dtype, FLOAT_DTYPES)
        return expand(*self.tiled, dtype).view(self.shape)

    def extra_repr(self) -> str:
        return f"{' × '.join(map(str, self.shape))}, nvfp4"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_cast(held: Tensor) -> Tensor:
            probe = fn(held.new_empty(0))
            return fn(held.detach()) if probe.dtype == held.dtype else held.detach().to(probe.device)

        with torch.inference_mode(False):
            super()._apply(without_cast, recurse)
        self._stay_untrainable()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stay_untrainable()

    def _stay_untrainable(self) -> None:
        """Restore the parameters' class, since unpickling and some moves turn them into plain parameters."""
        for parameter in self.parameters():
            if type(parameter) is nn.Parameter:
                parameter.__class__ = _Untrainable

    def _plain(self) -> list[Tensor]:
        return [*(part.view(*self.shape[:-1], -1) for part in self.tiled.plain()), self.outer_scale]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + field, value) for field, value in zip(FIELDS, self._plain(), strict=True))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        """Load all three fields or none. Unless assigned they are copied in place, so a CUDA graph sees new values."""
        keys = [prefix + field for field in FIELDS]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        if absent := [key for key in keys if key not in state_dict]:
            missing_keys += absent
            if len(absent) < len(keys):
                error_msgs.append(f"{absent[0]} is missing; {', '.join(FIELDS)} can only be loaded together")
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            self._load({key: state_dict[key] for key in keys}, assign)
        except ValueError as error:
            error_msgs.append(str(error))

    def _load(self, stored: dict[str, Tensor], assign: bool) -> None:
        _check_stored(stored, self.shape)
        codes, scales, outer = stored.values()
        if assign:
            fresh = FrozenWeight(self.shape, codes.device)
            self.tiles, self.outer_bits = fresh.tiles, fresh.outer_bits
        elif self.tiles.is_meta and not codes.is_meta:
            raise ValueError(f"{next(iter(stored))} would go to the meta device; load with assign=True")
        w = self.tiled
        w.tiles.copy_(to_tiles(*(part.to(self.device).reshape(-1, *part.shape[-2:]) for part in (codes, scales))))
        w.outer_scale.copy_(outer.detach().reshape(-1))


def frozen_copy(bias: Tensor) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(bias.detach().clone(memory_format=torch.contiguous_format), False)


def check_freezable(name: str, weight: Tensor) -> None:
    if isinstance(weight, DTensor):
        raise ValueError(f"{name} is sharded; load a full state dict into a model that is not, and freeze that")
    check_choice(f"{name}.dtype", weight.dtype, FLOAT_DTYPES)
    if not weight.numel():
        raise ValueError(f"{name} has the shape {tuple(weight.shape)}; it must hold values")
    if not weight.is_meta and not all(end.isfinite() for end in weight.detach().aminmax()):
        raise ValueError(f"{name} holds NaN or infinity, which NVFP4 cannot")


def _check_stored(stored: dict[str, Tensor], shape: torch.Size) -> None:
    blocks = cdiv(shape[-1], BLOCK)
    shapes = (*shape[:-1], blocks * BLOCK // 2), (*shape[:-1], blocks), tuple(shape[:-2])
    for (key, value), *wanted in zip(stored.items(), (torch.uint8, torch.uint8, torch.float32), shapes, strict=True):
        found = [value.dtype, tuple(value.shape)] if isinstance(value, Tensor) else ["a", type(value).__name__]
        if found != wanted:
            raise ValueError(f"{key} is {found[0]} {found[1]}; it must be {wanted[0]} {wanted[1]}")
    _, (scales_key, scales), (outer_key, outer) = stored.items()
    if not scales.is_meta and scales.max() >= E4M3_NAN:
        raise ValueError(f"{scales_key} holds a negative or NaN scale; every byte must be below {E4M3_NAN:#x}")
    if not outer.is_meta and not outer.isfinite().all():
        raise ValueError(f"{outer_key} holds NaN or infinity; it must be finite")
