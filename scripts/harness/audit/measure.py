"""What a compiled kernel costs, read from its IR and its machine code."""

import re
import struct
import subprocess
import tempfile
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import triton

from harness.audit.main_loop import MATRIX_INSTRUCTION, main_loop_loads

EXECUTABLE = 4  # among the flags of an ELF section


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise ValueError(f"the compiler's output has no {pattern!r}")
    return int(found[1])


def _run_on(content: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout


def _machine_code(cubin: bytes) -> bytes:
    """The one executable section of a 64-bit ELF file."""
    table, header_bytes, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + number * header_bytes) for number in range(count)]
    (code,) = (cubin[start : start + size] for flags, start, size in sections if flags & EXECUTABLE)
    return code


def _disassemble(kernels: Sequence[Any]) -> list[list[str]]:
    """Each kernel's instructions, from a single run of nvdisasm, which takes half a second to start."""
    codes = [_machine_code(kernel.asm["cubin"]) for kernel in kernels]
    architecture = _number(r"\.target sm_(\d+)", kernels[0].asm["ptx"])
    binary = f"--binary=SM{architecture}{'a' if architecture >= 90 else ''}"
    text = _run_on(b"".join(codes), triton.knobs.nvidia.nvdisasm.path, binary, "--no-dataflow")
    ends, lines = list(accumulate(map(len, codes))), [list[str]() for _ in codes]
    for address, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][^;\n]*)", text):
        if not line.startswith("NOP"):
            lines[bisect(ends, int(address, 16))].append(line)
    return lines


def _is_serialized(ptx: str, instructions: list[str]) -> bool:
    """Whether a kernel means to keep a wgmma in flight, and ptxas has made it wait for each one instead."""
    meant = re.search(r"wgmma\.wait_group\S* [1-9]", ptx) is not None
    return meant and not any(re.match(r"WARPGROUP\.DEPBAR.* 0x[1-9]", line) for line in instructions)


def _nvidia(kernel: Any, instructions: list[str]) -> dict[str, Any]:
    text = _run_on(kernel.asm["cubin"], triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    return {
        "barriers": sum(bool(re.match(r"BAR\b", line)) for line in instructions),
        "serialized": _is_serialized(kernel.asm["ptx"], instructions),
        "registers": _number(r"REG:(\d+)", text),
        "spills": _number(r"STACK:(\d+)", text),
        "instructions": len(instructions),
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*f(16|32|64)", kernel.asm["ptx"])),
        "matrix": sorted(set(re.findall(MATRIX_INSTRUCTION, kernel.asm["ptx"]))),
    }


def _amd(kernel: Any) -> dict[str, Any]:
    text = kernel.asm["amdgcn"]
    instructions = re.findall(r"^\s+((?:[sv]|ds|buffer|global|scratch|flat)_\w+)", text, re.MULTILINE)
    return {
        "barriers": instructions.count("s_barrier"),
        "registers": _number(r"\.vgpr_count:\s+(\d+)", text),
        "spills": _number(r"\.private_segment_fixed_size:\s+(\d+)", text),
        "instructions": len(instructions),
        "float_atomics": bool(re.search(r"_atomic_\w*f(16|32|64)", text)),
        "matrix": sorted(set(re.findall(MATRIX_INSTRUCTION, text))),
    }


def measure(kernels: Sequence[Any]) -> list[dict[str, Any]]:
    """Return each kernel's costs, with shared memory and spills in bytes. A conversion may only rename registers."""
    costs = map(_nvidia, kernels, _disassemble(kernels)) if "cubin" in kernels[0].asm else map(_amd, kernels)
    return [
        {
            "name": kernel.name.removesuffix("_kernel"),
            "conversions": kernel.asm["ttgir"].count("ttg.convert_layout"),
            "shared": kernel.metadata.shared,
            **cost,
            **main_loop_loads(kernel.asm),
        }
        for kernel, cost in zip(kernels, costs, strict=True)
    ]
