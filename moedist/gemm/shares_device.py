"""Device code with which a program finds its tiles, as shares.py has shared them out."""

import triton
import triton.language as tl

from moedist.gemm import shares

CUT = tl.constexpr(shares.CUT)


@triton.jit
def own_tiles(count: tl.tensor, SHARES: tl.constexpr) -> tl.tuple:
    """This program takes every SHARES-th of `count` tiles, from the first that is returned to before the second."""
    CUT_SHARES: tl.constexpr = (SHARES + CUT - 1) // CUT
    WHOLE_SHARES: tl.constexpr = SHARES - CUT_SHARES
    piece = tl.maximum(tl.program_id(0) - WHOLE_SHARES, 0) // CUT_SHARES
    share = tl.program_id(0) - piece * CUT_SHARES
    pieces = tl.where(share < WHOLE_SHARES, 1, (tl.num_programs(0) - WHOLE_SHARES) // CUT_SHARES)
    rounds = tl.cdiv(count - share, SHARES)
    first, end = tl.cdiv(rounds * piece, pieces), tl.cdiv(rounds * (piece + 1), pieces)
    return share + first * SHARES, share + end * SHARES
