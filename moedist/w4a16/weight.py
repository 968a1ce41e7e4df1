"""`FrozenWeight`: the NVFP4 weight that takes a parameter's place in a frozen module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.quant.formats import BLOCK
from moedist.quant.formats.arithmetic import E4M3_NAN
from moedist.runtime import compat
from moedist.runtime.checks import FLOAT_DTYPES, check_choice
from moedist.runtime.shards import local_values, sharded_like, share_of
from moedist.runtime.sizes import cdiv
from moedist.w4a16.gemm import expand
from moedist.w4a16.packing import Rounding
from moedist.w4a16.tiled import TILE_BYTES, Tiled, tiles_shape, to_tiles

FIELDS = ("codes", "scales", "outer_scale")
NEAREST = Rounding()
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
    """This rank's part of a `FrozenWeight`. A call passes it on, because the views in `tiled` cost microseconds."""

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

    A stack may have an outer scale for each half of a matrix's rows, [G, 2], as gate and up have in some checkpoints.
    It takes the form that it is loaded with. A sharded stack holds DTensors, and so does its state dict. `shape` is
    then that of the whole, and `stored` and `tiled` are this rank's matrices.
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
    def of(cls, weight: Tensor, rounding: Rounding = NEAREST) -> Self:
        """Quantize a weight that has passed `check_freezable`."""
        frozen = cls(weight.shape, weight.device)
        if weight.is_meta:
            return frozen
        stack = weight.detach().reshape(-1, *weight.shape[-2:])
        at_once = cdiv(VALUES_AT_ONCE, stack[0].numel())
        for part, tiles, outer in zip(*(whole.split(at_once) for whole in (stack, *frozen.tiled[:2])), strict=True):
            fields = rounding.apply(part)
            tiles.copy_(to_tiles(fields.codes, fields.scales))
            outer.copy_(fields.outer_scale)
        return frozen

    def tied(self) -> Self:
        """Another module with the same tensors."""
        other = type(self)(self.shape, "meta")
        other.tiles, other.outer_bits = self.tiles, self.outer_bits
        return other

    def set_outer_scale(self, outer_scale: Tensor) -> None:
        """Take this rank's outer scales, [G] or [G, 2]. They are copied in place unless that changes their shape."""
        if outer_scale.shape != self.stored.outer_bits.shape:
            with torch.inference_mode(False):
                bits = torch.empty(outer_scale.shape, dtype=torch.int32, device=self.device)
                self.outer_bits = _Untrainable(sharded_like(bits, self.tiles), False)
        self.tiled.outer_scale.copy_(outer_scale.detach())

    def as_share_of(self, whole: Tensor) -> Self:
        """Make these matrices this rank's share of a stack that is sharded like `whole`, if that is a DTensor."""
        if isinstance(whole, DTensor):
            self.shape = torch.Size((whole.shape[0], *self.shape[1:]))
            with torch.inference_mode(False):
                for name, local in list(self.named_parameters()):
                    self.register_parameter(name, nn.Parameter(sharded_like(local.detach(), whole), False))
        return self

    @property
    def stored(self) -> Stored:
        tiles, outer_bits = self.tiles, self.outer_bits
        if not isinstance(tiles, DTensor):
            return Stored(tiles, outer_bits, self.shape)
        if len(self.shape) == 2:
            raise ValueError("FSDP has sharded a frozen matrix, which then has no state; put it in ignored_params")
        local = compat.local_tensor(tiles)
        shape = torch.Size((local.shape[0], *self.shape[1:]))
        return Stored(local, compat.local_tensor(outer_bits), shape)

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
        outer = self.tiled.outer_scale
        return sharded_like(outer.view(self.stored.shape[:-2] + outer.shape[1:]).clone(), self.tiles)

    @property
    def grad(self) -> NoReturn:
        raise RuntimeError(NO_GRADIENT)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32."""
        if dtype == torch.float64:
            return self.dequantize().double()
        check_choice("dtype", dtype, FLOAT_DTYPES)
        return sharded_like(expand(*self.tiled, dtype).view(self.stored.shape), self.tiles)

    def extra_repr(self) -> str:
        return f"{' × '.join(map(str, self.shape))}, nvfp4"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_cast(held: Tensor) -> Tensor:
            probe = fn(local_values(held).new_empty(0))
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
        parts = (part.view(*self.stored.shape[:-1], part.shape[-1]) for part in self.tiled.plain())
        return [*(sharded_like(part, self.tiles) for part in parts), self.outer_scale]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + field, value) for field, value in zip(FIELDS, self._plain(), strict=True))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        """Load all three fields or none. Unless assigned they are copied in place, so a CUDA graph sees new values."""
        keys = [prefix + field for field in FIELDS]
        # With full_state_dict=True, torch's set_model_state_dict adds the model's own parameters to what it was given.
        known = keys + [key for key, own in self.named_parameters(prefix[:-1]) if state_dict.get(key) is own]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in known]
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
        codes, scales, outer = (self._share(key, value) for key, value in stored.items())
        if outer.ndim > 0 and outer.ndim != self.outer_bits.ndim and compat.is_managed_by_fsdp(self):
            raise ValueError(f"{list(stored)[2]} has another shape than FSDP has sharded; load it before fully_shard")
        if assign:
            fresh = FrozenWeight(self.stored.shape, codes.device).as_share_of(self.tiles)
            self.tiles, self.outer_bits = fresh.tiles, fresh.outer_bits
        elif self.tiles.is_meta and not codes.is_meta:
            raise ValueError(f"{next(iter(stored))} would go to the meta device; load with assign=True")
        if len(self.shape) == 2:
            codes, scales, outer = codes[None], scales[None], outer[None]
        self.tiled.tiles.copy_(to_tiles(codes.to(self.device), scales.to(self.device)))
        self.set_outer_scale(outer)

    def _share(self, key: str, value: Tensor) -> Tensor:
        """This rank's matrices of a field in a state dict."""
        if isinstance(self.tiles, DTensor):
            like = torch.empty((self.stored.shape[0], *value.shape[1:]), device="meta")
            return local_values(share_of(key, value, cast(DTensor, sharded_like(like, self.tiles))))
        if isinstance(value, DTensor):
            raise ValueError(f"{key} is sharded and the model is not; call shard_experts first, or load whole tensors")
        return value


def frozen_copy(bias: Tensor) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(sharded_like(local_values(bias).clone(memory_format=torch.contiguous_format), bias), False)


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
        in_halves = len(shape) == 3 and shape[1] % 2 == 0 and found == [torch.float32, (shape[0], 2)]
        if found != wanted and not (in_halves and key.endswith(FIELDS[2])):
            raise ValueError(f"{key} is {found[0]} {found[1]}; it must be {wanted[0]} {wanted[1]}")
    _, (scales_key, scales), (outer_key, outer) = ((key, local_values(value)) for key, value in stored.items())
    if not scales.is_meta and scales.numel() and scales.max() >= E4M3_NAN:
        raise ValueError(f"{scales_key} holds a negative or NaN scale; every byte must be below {E4M3_NAN:#x}")
    if not outer.is_meta and not outer.isfinite().all():
        raise ValueError(f"{outer_key} holds NaN or infinity; it must be finite")
