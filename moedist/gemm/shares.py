"""How the tiles of the persistent GEMMs are shared among programs, to keep their speed beside a transfer.

Each multiprocessor has a share: every SHARES-th tile. If each share were one program, a transfer that held even one
multiprocessor would leave a whole share waiting for another to end, and double the GEMM's time. So the last quarter of
the shares are cut into pieces, a program each, which the GPU starts wherever there is room. On an idle GPU a share's
pieces just run in a row. Each costs a few microseconds to start, so a short GEMM has fewer.

No tile's result depends on the program that takes it.
"""

from typing import cast

import torch

from moedist.runtime import compat
from moedist.runtime.gpu import Gpu
from moedist.runtime.replay.recording import ambient
from moedist.runtime.sizes import cdiv

CUT = 4  # one share in four is cut. That is 33 shares on an H100, where NCCL holds up to 32 multiprocessors
MAX_PIECES = 6
PIECE_WORK = 2**36  # the work for one piece, in products times an operand's bytes: about 100 µs on an H100


def share_out(gpu: Gpu, work: int) -> tuple[int, int]:
    """The counts of programs and of shares. Under torch's carve-out no share is cut, or pieces would start on it."""
    carved = ambient(compat.carved_out_multiprocessors)
    if not 0 <= carved < gpu.multiprocessors:
        raise ValueError(f"torch's SM carve-out is {carved}, but {gpu.name} has {gpu.multiprocessors} in all")
    shares = gpu.multiprocessors - carved
    if carved:
        return shares, shares
    pieces = cast(int, torch.sym_min(torch.sym_max(work // PIECE_WORK, 1), MAX_PIECES))  # a symbol in a recording
    return shares + (pieces - 1) * cdiv(shares, CUT), shares
