"""The global loads that a GEMM makes at every step of its sum, read from PTX or from AMD's assembly.

A persistent kernel's loop also holds the end of a tile, with its small loads of scales, behind a branch. So the main
loop is taken to be the shortest way from a matrix instruction back to itself. That passes every masked load: in PTX a
mask is a predicate, and AMD's branches on the mask of lanes are followed as if a lane were active.
"""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

MATRIX_INSTRUCTION = r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma)\S*"
FLOAT32_PRODUCT = r"\bfma\.rn\.f32"  # stands for it where NVIDIA's tensor cores would round
LABEL = r"(?:\$L__BB|\.LBB)\d+_\d+"
TMA_STORE = r"cp\.async\.bulk\.tensor\.\dd\.global"
LOAD = r"\b(?:ld\.global|cp\.async\.c[ag]|cp\.async\.bulk\S*\.shared\S*\.global|(?:global|buffer|flat)_load)"
# 16 bytes to a thread, or a whole block by TMA.
WIDE = r"ld\.global\S*\.(?:v4\.\w32|v2\.\w64|v8\.\w32|v4\.\w64)|cp\.async\.c.*\], (?:0x10|16)\b|cp\.async\.bulk|dwordx4"


def _successors(lines: list[str]) -> list[list[int]]:
    places = {line[:-1]: number for number, line in enumerate(lines) if re.fullmatch(f"{LABEL}:", line)}

    def after(number: int, line: str) -> list[int]:
        onward = [number + 1] if number + 1 < len(lines) else []
        if line.startswith(("ret;", "s_endpgm")):
            return []
        # s_add_u32 starts a jump that is too long for a branch.
        branch = re.match(rf"(@\S+\s+bra|bra|s_branch|s_cbranch|s_add_u32).*?({LABEL})", line)
        if branch is None or line.startswith("s_cbranch_execz"):
            return onward
        always = not line.startswith(("@", "s_cbranch")) or line.startswith("s_cbranch_execnz")
        return [places[branch[2]], *([] if always else onward)]

    return [after(number, line) for number, line in enumerate(lines)]


def _shortest_cycle(successors: list[list[int]], start: int) -> list[int]:
    """The lines on the shortest way from `start` back to it, or none."""
    came_from: dict[int, int] = {}
    waiting = deque([start])
    while waiting and start not in came_from:
        line = waiting.popleft()
        fresh = [each for each in successors[line] if each not in came_from]
        came_from |= dict.fromkeys(fresh, line)
        waiting += fresh
    cycle = [start] if start in came_from else []
    while cycle and came_from[cycle[-1]] != start:
        cycle.append(came_from[cycle[-1]])
    return cycle


def _loops(text: str, comment: str) -> list[list[str]]:
    """The lines of each loop that multiplies. If a short sum was unrolled, all lines before its last product."""
    lines = [code for line in text.splitlines() if (code := line.split(comment)[0].strip())]
    product = MATRIX_INSTRUCTION if re.search(MATRIX_INSTRUCTION, text) else FLOAT32_PRODUCT
    products = [number for number, line in enumerate(lines) if re.search(product, line)]
    successors, seen, loops = _successors(lines), set[int](), []
    for number in products:
        if number not in seen and (cycle := _shortest_cycle(successors, number)):
            seen.update(cycle)
            loops.append([lines[each] for each in cycle])
    # A loop that stores is a persistent GEMM's over its tiles, which a product in the epilogue lies on.
    sums = [loop for loop in loops if not any(re.search(TMA_STORE, line) for line in loop)]
    return sums or loops or [lines[: products[-1]]]


def main_loop_loads(asm: Mapping[str, Any]) -> dict[str, int]:
    """Count the loop's loads of 16 bytes or more, its narrower ones, and those of both that are asynchronous copies.

    Of several loops, the one with the most narrow loads counts. All three are zero for a kernel that is no GEMM.
    """
    counts = [(0, 0, 0)]
    if "tt.dot" in asm["ttir"]:
        for loop in _loops(asm["ptx"], "//") if "ptx" in asm else _loops(asm["amdgcn"], ";"):
            loads = [line for line in loop if re.search(LOAD, line)]
            wide = sum(re.search(WIDE, load) is not None for load in loads)
            counts.append((len(loads) - wide, wide, sum("cp.async" in load for load in loads)))
    return dict(zip(("narrow", "wide", "asynchronous"), max(counts), strict=True))
