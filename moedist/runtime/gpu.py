"""`Gpu`: the properties of a device on which the choice of kernels, tiles and launch shapes depends."""

import functools
import os
import re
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
    is_amd: bool = False

    @property
    def has_tma(self) -> bool:
        """Whether tensor descriptors are read by hardware, or by the interpreter. Triton's stand-in is very slow."""
        return self.capability >= (9, 0) or (self.capability == (0, 0) and not self.is_amd)

    @property
    def has_clusters(self) -> bool:
        """Whether csrc/ uses clusters. Later GPUs have them too, but have not been tried."""
        return self.is_hopper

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
# The shared memory of each kind of GPU without TMA. A newer GPU that poses as one of them uses no more than that.
OLDER_SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99}


@functools.cache
def describe(device: torch.device) -> Gpu:
    """The GPU for which Triton compiles: the device itself, unless TRITON_OVERRIDE_ARCH names another kind."""
    if device.type != "cuda":
        return NO_GPU
    found = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(found, "shared_memory_per_block_optin", 64 * 1024)
    if torch.version.hip:
        return Gpu(found.name, (0, 0), found.multi_processor_count, shared_bytes, is_amd=True)
    real = Gpu(found.name, (found.major, found.minor), found.multi_processor_count, shared_bytes)
    return posing_as(real, os.environ.get("TRITON_OVERRIDE_ARCH"))


def posing_as(real: Gpu, architecture: str | None) -> Gpu:
    """`real` with the capability of an architecture such as "sm89", and with no more shared memory than that has."""
    if not architecture:
        return real
    if (digits := re.fullmatch(r"sm(\d+)(\d)", architecture)) is None:
        raise ValueError(f"TRITON_OVERRIDE_ARCH is {architecture!r}; use a name such as 'sm80' or 'sm89', or unset it")
    capability = int(digits[1]), int(digits[2])
    if capability == real.capability:
        return real
    limit = 1024 * OLDER_SHARED_KIB[capability] if capability in OLDER_SHARED_KIB else real.shared_bytes
    return Gpu(f"{real.name} as {architecture}", capability, real.multiprocessors, min(limit, real.shared_bytes))
