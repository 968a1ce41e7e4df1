"""Print as JSON what the audit finds in the loops of one small GEMM, written well and in two ways that load slowly.

Needs a process without TRITON_INTERPRET: `PYTHONPATH=scripts python -m tests.runtime.narrow_loops`.
"""

import json

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from harness.audit.main_loop import main_loop_loads


@triton.jit
def square(x, out, steps, STRIDE: tl.constexpr, PERSISTENT: tl.constexpr):
    """x is a descriptor if there is no STRIDE. A PERSISTENT loop has a narrow load that is not part of every step."""
    line, acc = tl.arange(0, 32), tl.zeros((32, 32), tl.float32)
    for step in range(steps):
        if STRIDE is None:
            tile = x.load([0, step * 32])
        else:
            tile = tl.load(x + step * 32 + line[:, None] * STRIDE + line[None, :], line[:, None] < steps, other=0)
        acc = tl.dot(tile, tile, acc)
        if PERSISTENT and step % 8 == 7:
            tl.store(out + line[:, None] * 32 + line[None, :], acc * tl.load(out + step + 3 * line)[:, None])
    tl.store(out + line[:, None] * 32 + line[None, :], acc)


def loads(target, stride):
    x = "*bf16" if stride else "tensordesc<bf16[32, 32]>"
    signature = {"x": x, "out": "*fp32", "steps": "i32", "STRIDE": "constexpr", "PERSISTENT": "constexpr"}
    aligned = {(0,): [["tt.divisibility", 16]]} if stride else {}
    source = ASTSource(square, signature, {"STRIDE": stride, "PERSISTENT": target.backend == "cuda"}, aligned)
    return main_loop_loads(triton.compile(source, target, {"num_warps": 2}).asm)


if __name__ == "__main__":
    ways = {"aligned": 1024, "odd stride": 1023, "descriptor": None}
    targets = GPUTarget("cuda", 80, 32), GPUTarget("hip", "gfx942", 64)
    print(json.dumps([{way: loads(target, stride) for way, stride in ways.items()} for target in targets]))
