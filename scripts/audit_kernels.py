"""Compile every kernel for each target, without a GPU, and print what it costs."""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)

import triton

from harness.audit.measure import measure
from harness.audit.offline import TARGETS, compile_instead_of_launching
from harness.audit.workloads import workloads

COLUMNS = ("conversions", "barriers", "shared", "registers", "spills", "instructions", "wide", "narrow")


def audit(name: str) -> dict[str, Any]:
    """Measure each variant of each kernel on one target, and list those that other token counts would compile."""
    target, first_needed_by = TARGETS[name], list[str]()
    compiled, runs = compile_instead_of_launching(target), workloads(target)
    for workload, run in runs.items():
        run(16384)
        first_needed_by += [workload] * (len(compiled) - len(first_needed_by))
    kernels = [costs | {"workload": each} for costs, each in zip(measure(compiled), first_needed_by, strict=True)]
    for tokens in (1, 1000) if target.triton.backend == "hip" else (1, 1000, 300_001):  # AMD has other code over 2 GB
        for run in runs.values():
            run(tokens)
    recompiled = [kernel.name for kernel in compiled[len(kernels) :]]
    return {"shared_limit": target.gpu.shared_bytes, "kernels": kernels, "recompiled": recompiled}


def show(name: str, report: dict[str, Any]) -> None:
    print(f"{f'{name}, triton {triton.__version__}':48}", *COLUMNS, sep="  ")
    for kernel in sorted(report["kernels"], key=lambda kernel: kernel["name"]):
        figures = (f"{kernel[column]:{len(column)}}" for column in COLUMNS)
        print(f"  {kernel['name']:28}{kernel['workload']:18}", *figures, *kernel["matrix"][:1], sep="  ")
    if report["recompiled"]:
        print("  compiled again for another token count:", *report["recompiled"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--json", type=Path, help="write the results here")
    args, reports = parser.parse_args(), {}
    # A process can pose as one GPU only.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, report in zip(args.targets, pool.map(audit, args.targets), strict=True):
            show(name, report)
            reports[name] = report
    if args.json:
        args.json.write_text(json.dumps(reports, indent=1) + "\n")


if __name__ == "__main__":
    main()
