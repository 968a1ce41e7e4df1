"""What a compiled kernel costs, read from its IR and its machine code."""

import re
import subprocess
import tempfile
from typing import Any

import triton

MATRIX_INSTRUCTION = r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)\S*"


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise ValueError(f"the compiler's output has no {pattern!r}")
    return int(found[1])


def _nvidia(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    instructions = [name for name in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z]\w*)", text) if name != "NOP"]
    return {
        "barriers": instructions.count("BAR"),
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


def measure(kernel: Any) -> dict[str, Any]:
    """Shared memory and spills are in bytes. A conversion that only renames registers costs no shared memory."""
    return {
        "name": kernel.name.removesuffix("_kernel"),
        "conversions": kernel.asm["ttgir"].count("ttg.convert_layout"),
        "shared": kernel.metadata.shared,
        **(_nvidia(kernel) if "cubin" in kernel.asm else _amd(kernel)),
    }
