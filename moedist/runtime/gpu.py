"""`Gpu`: the properties of a device on which the choice of kernels, tiles and launch shapes depends."""

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    """One kind of GPU.

    capability: an NVIDIA GPU's compute capability, and (0, 0) for any other device.
    shared_bytes: the most shared memory that one block can have.
    """

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_fp4(self) -> bool:
        return self.capability[0] in (10, 12)

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


# On a CPU only Triton's interpreter runs kernels. It gets few programs, so that each takes several tiles.
NO_GPU = Gpu("the CPU", (0, 0), 3, 227 * 1024)


@functools.cache
def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return NO_GPU
    found = torch.cuda.get_device_properties(device)
    capability = (0, 0) if torch.version.hip else (found.major, found.minor)
    shared_bytes = getattr(found, "shared_memory_per_block_optin", 64 * 1024)
    return Gpu(found.name, capability, found.multi_processor_count, shared_bytes)
