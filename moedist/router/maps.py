"""The three forms of a routing map, and conversions that keep leading dimensions and need no host sync.

bitmap: uint8 [..., ⌈E/8⌉], with expert e at bit e % 8 of byte e // 8.
bytemap: bool [..., E].
indices: integers [..., k].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.runtime.checks import check_integer
from moedist.runtime.kernels import with_kernel
from moedist.runtime.sizes import cdiv

INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _check(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], last: str) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is a {type(value).__name__}; it must be a {dtypes[0]} tensor [..., {last}]")
    if value.dtype not in dtypes or value.ndim == 0:
        raise ValueError(f"{name} is {value.dtype} {tuple(value.shape)}; it must be {dtypes[0]} [..., {last}]")


def check_bits(name: str, bitmap: Tensor, num_experts: int, top_k: int) -> None:
    """Raise if a row has more than `top_k` bits, or any in its padding. A GPU is not checked: that needs a sync."""
    if not bitmap.is_cpu or torch.compiler.is_compiling() or not bitmap.numel():
        return
    bits = bitmap_to_bytemap(bitmap, 8 * bitmap.shape[-1])
    if (most := int(bits.sum(-1).max())) > top_k:
        raise ValueError(f"a row of {name} has {most} bits; it must have at most k={top_k}")
    if bits[..., num_experts:].any():
        raise ValueError(f"{name} has a bit past expert {num_experts - 1}; its padding bits must be zero")


def _unpack_in_torch(bitmap: Tensor, num_experts: int) -> Tensor:
    bits = bitmap[..., None] >> torch.arange(8, dtype=torch.uint8, device=bitmap.device) & 1
    return bits.flatten(-2)[..., :num_experts].bool()


@with_kernel()
def unpack(bitmap: Tensor, num_experts: int) -> Tensor:
    """Unpack a bitmap to a bytemap in one launch instead of four. `torch.compile` fuses those four by itself."""
    return _unpack_in_torch(bitmap, num_experts)


def bytemap_to_bitmap(bytemap: Tensor) -> Tensor:
    _check("bytemap", bytemap, (torch.bool,), "E")
    bits = F.pad(bytemap.to(torch.uint8), (0, -bytemap.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (bits << torch.arange(8, dtype=torch.uint8, device=bytemap.device)).sum(-1, dtype=torch.uint8)


def bitmap_to_bytemap(bitmap: Tensor, num_experts: int) -> Tensor:
    _check("bitmap", bitmap, (torch.uint8,), "⌈E/8⌉")
    if num_experts < 1 or bitmap.shape[-1] != cdiv(num_experts, 8):
        raise ValueError(
            f"bitmap has the shape {tuple(bitmap.shape)}; "
            f"for num_experts={num_experts} it must be [..., {cdiv(num_experts, 8)}]"
        )
    return _unpack_in_torch(bitmap, num_experts) if torch.compiler.is_compiling() else unpack(bitmap, num_experts)


def indices_to_bytemap(indices: Tensor, num_experts: int) -> Tensor:
    """Convert indices [..., k] to a bytemap [..., E]. An index outside [0, E) is skipped; a duplicate counts once."""
    return bitmap_to_bytemap(indices_to_bitmap(indices, num_experts), num_experts)


def bytemap_to_indices(bytemap: Tensor, top_k: int) -> Tensor:
    """List each row's experts as int64 [..., top_k], ascending like a `Routing`'s weights and padded with −1."""
    _check("bytemap", bytemap, (torch.bool,), "E")
    check_integer("top_k", top_k)
    so_far = bytemap.cumsum(-1).contiguous()
    if bytemap.is_cpu and not torch.compiler.is_compiling() and (so_far > top_k).any():
        raise ValueError(f"a row has {int(so_far.max())} experts; it must have at most top_k={top_k}")
    nth = torch.arange(1, top_k + 1, device=bytemap.device).expand(*bytemap.shape[:-1], top_k)
    indices = torch.searchsorted(so_far, nth.contiguous())
    return torch.where(indices < bytemap.shape[-1], indices, -1)


def indices_to_bitmap(indices: Tensor, num_experts: int) -> Tensor:
    """Convert indices [..., k] to a bitmap. An index outside [0, E) is skipped, and a duplicate counts once."""
    _check("indices", indices, INDEX_DTYPES, "k")
    check_integer("num_experts", int(num_experts))
    indices = indices.long()
    repeated = (indices[..., :, None] == indices[..., None, :]).tril(-1).any(-1)
    counted = (indices >= 0) & (indices < num_experts) & ~repeated
    expert = torch.where(counted, indices, 0)
    empty = indices.new_zeros(*indices.shape[:-1], cdiv(num_experts, 8))
    return empty.scatter_add_(-1, expert // 8, counted.long() << expert % 8).to(torch.uint8)


def bitmap_to_indices(bitmap: Tensor, top_k: int) -> Tensor:
    """List each row's experts as int64 [..., top_k], ascending like a `Routing`'s weights and padded with −1."""
    _check("bitmap", bitmap, (torch.uint8,), "⌈E/8⌉")
    return bytemap_to_indices(bitmap_to_bytemap(bitmap, 8 * bitmap.shape[-1]), top_k)
