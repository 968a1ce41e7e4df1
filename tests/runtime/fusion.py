"""Print as JSON the fused multiply-adds of the named kernels on sm_90: as launched, and with Triton's fusion off.

Needs a process without TRITON_INTERPRET: `PYTHONPATH=scripts python -m tests.runtime.fusion NAME...`.
"""

import json
import sys
from unittest import mock

import torch
import triton

from harness.audit.measure import _disassemble
from harness.audit.offline import TARGETS, compile_instead_of_launching
from harness.audit.workloads import workloads
from moedist import RouterConfig
from moedist.config import SCORE_FUNCTIONS
from moedist.router.topk import top_k_forward, weigh


def choose_and_replay():
    logits = torch.empty(64, 16, device="meta")
    for function in SCORE_FUNCTIONS:
        config = RouterConfig(score_function=function)
        weigh(logits, top_k_forward(logits, 2, config)[0], 2, config)


def main(names):
    compiled = compile_instead_of_launching(TARGETS["sm_90"])
    run, launched, pairs = triton.JITFunction.run, set(), {}

    def compile_both_ways(function, *args, **options):
        """To save time, take a kernel's first variant for each score function, and none that has fusion off."""
        name = function.__name__.removesuffix("_kernel")
        launched.add(name)
        key = " ".join([name, *(arg for arg in args if isinstance(arg, str) and arg in SCORE_FUNCTIONS)])
        if name in names and options["enable_fp_fusion"] and key not in pairs:
            for fusion in (True, False):
                run(function, *args, **options | {"enable_fp_fusion": fusion})
            pairs[key] = compiled[-2:]

    with mock.patch.object(triton.JITFunction, "run", compile_both_ways):
        choose_and_replay()
        for workload in workloads(TARGETS["sm_90"]).values():
            workload(16384)
    codes = _disassemble([kernel for pair in pairs.values() for kernel in pair])
    counts = iter(sum(line.startswith("FFMA") for line in code) for code in codes)
    print(json.dumps({"launched": sorted(launched), "fused": {key: [next(counts), next(counts)] for key in pairs}}))


if __name__ == "__main__":
    main(sys.argv[1:])
