"""Tile shapes of the grouped GEMMs. They come from this table: nothing is tuned at run time."""

import functools
from dataclasses import dataclass

import torch

from moedist.quant.groups import TILE_ROWS


@dataclass(frozen=True)
class Card:
    """What the choice of a tile depends on."""

    processors: int
    shared_memory: int
    hopper: bool = False


@dataclass(frozen=True)
class Tile:
    """One program's block of the result, m × n, and the length k of one step along the sum."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter: few programs, so that each takes several tiles
        return Card(3, 227 * 1024, hopper=True)
    properties = torch.cuda.get_device_properties(device)
    shared_memory = getattr(properties, "shared_memory_per_block_optin", 64 * 1024)
    return Card(properties.multi_processor_count, shared_memory, hopper=properties.major == 9)


def choose_tile(card: Card, columns: int, operand: torch.dtype, result: torch.dtype) -> Tile:
    """The tile for a result that is `columns` wide. A step is 128 bytes of each operand row."""
    k = 128 // operand.itemsize
    if operand == torch.float32 or card.shared_memory < 200 * 1024:
        return Tile(TILE_ROWS, 64, k, warps=4 if operand != torch.float32 else 8, stages=2)
    if columns <= 128:
        return Tile(TILE_ROWS, 128, k, warps=8, stages=4)
    return Tile(TILE_ROWS, 256, k, warps=8, stages=4 if card.hopper and result.itemsize == 2 else 3)
