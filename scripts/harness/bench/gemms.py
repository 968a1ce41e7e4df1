"""Each grouped GEMM beside a plain kernel with pointer loads, on equal groups.

Under TRITON_OVERRIDE_ARCH both use only an older GPU's instructions. That compares the two, and does not give that
GPU's speed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness.bench.plain_gemm import plain_gemm
from harness.bench.timing import milliseconds
from moedist.gemm.grouped import k_grouped_gemm, m_grouped_gemm
from moedist.quant.groups import TILE_ROWS, make_groups
from moedist.quant.outputs import Operand, gain
from moedist.runtime import gpu

GROUPS, ROWS = 32, 1024
WEIGHTS = {"up": (1536, 2048), "down": (2048, 768)}  # Qwen3-30B-A3B's, as outputs × inputs
LIMIT = 3e-3  # both round the same sums to bf16, after adding them in another order


class Pair(NamedTuple):
    """Two ways to one product."""

    ours: Callable[[], Tensor]
    plain: Callable[[], Tensor]

    def difference(self, dtype: torch.dtype) -> float:
        got, want = self.ours().flatten().float() / gain(dtype) ** 2, self.plain().flatten().float()
        return ((got - want).norm() / want.norm()).item()


def pairs(count: int, rows: int, n: int, k: int, dtype: torch.dtype, device: torch.device) -> dict[str, Pair]:
    """The GEMMs of `count` weights [n, k] with `rows` tokens each. e4m3 operands are contiguous along the sum."""
    x, dy, weight = (torch.randn(count, *shape, device=device).to(dtype) for shape in ((rows, k), (rows, n), (n, k)))
    groups = make_groups(torch.arange(1, count + 1, device=device, dtype=torch.int32) * rows, count * rows)

    def m_grouped(a: Tensor, b: Tensor) -> Pair:
        ours = partial(m_grouped_gemm, Operand(a.flatten(0, 1)), Operand(b), groups, torch.bfloat16)
        return Pair(ours, partial(plain_gemm, a[:, None], b[:, None]))

    def k_grouped(a: Tensor, b: Tensor) -> Callable[[], Tensor]:
        return partial(k_grouped_gemm, Operand(a.flatten(0, 1)), Operand(b.flatten(0, 1)), groups, torch.bfloat16)

    tiles = [each.unflatten(1, (-1, TILE_ROWS)).mT.contiguous() for each in (dy, x)]
    found = {"forward": m_grouped(x, weight), "wgrad of tiles": Pair(k_grouped(*tiles), partial(plain_gemm, *tiles))}
    if dtype.itemsize == 1:
        return found | {"dgrad": m_grouped(dy, weight.mT.contiguous())}
    of_rows = Pair(k_grouped(dy, x), partial(plain_gemm, dy[:, None].mT, x[:, None].mT))
    return found | {"wgrad of rows": of_rows, "dgrad": m_grouped(dy, weight.mT)}


def gemm_table(device: str = "cuda") -> None:
    """Print both times, and our speed over the plain kernel's. Results that differ end the run after the table."""
    torch.manual_seed(0)
    target, wrong = gpu.describe(torch.device(device)), []
    print(f"grouped GEMMs by {'TMA' if target.has_tma else 'pointers'} on {target.name}, {GROUPS} groups of {ROWS}")
    print(f"  {'':36}{'moedist':>10}{'plain':>10}{'speed':>8}{'difference':>12}")
    for label, dtype in (("bf16", torch.bfloat16), ("e4m3", torch.float8_e4m3fn))[: 1 + target.has_fp8]:
        for matrix, (n, k) in WEIGHTS.items():
            for product, pair in pairs(GROUPS, ROWS, n, k, dtype, torch.device(device)).items():
                name, difference = f"{label}, {matrix}, {product}", pair.difference(dtype)
                ours, plain = (1e3 * time for time in milliseconds(pair._asdict(), 40).values())
                print(f"  {name:36}{ours:7.0f} µs{plain:7.0f} µs{plain / ours:7.2f}×{difference:12.1e}", flush=True)
                if not difference < LIMIT:
                    wrong.append(name)
    if wrong:
        raise SystemExit(f"the two kernels' results differ in: {'; '.join(wrong)}")
