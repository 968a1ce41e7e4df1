"""Print what a grouped GEMM of NVFP4 compiles to for a compute capability, or the error.

Needs a process without TRITON_INTERPRET: `PYTHONPATH=scripts python -m tests.runtime.blackwell 12 1`.
"""

import re
import sys

import torch
from triton.backends.compiler import GPUTarget

from harness.audit.measure import MATRIX_INSTRUCTION
from harness.audit.offline import TARGETS, Target, compile_instead_of_launching
from moedist.gemm import grouped_mm
from moedist.quant import quantize
from tests.sides import move


def main(major, minor):
    gpu = TARGETS["sm_120" if major == 12 else "sm_100"].gpu._replace(capability=(major, minor))
    compiled = compile_instead_of_launching(Target(GPUTarget("cuda", 10 * major + minor, 32), gpu))
    options = {"format": "nvfp4", "outer": "group", "layout": "blocked"}
    a = quantize(torch.ones(128, 128), offsets=torch.tensor([128], dtype=torch.int32), **options)
    b = quantize(torch.ones(1, 128, 128), **options)
    try:
        grouped_mm(move(a, "meta"), move(b, "meta"))
    except RuntimeError as error:
        print(error)
    print(*{found for kernel in compiled for found in re.findall(MATRIX_INSTRUCTION, kernel.asm["ptx"])})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
