"""Time kernels on one GPU: the router against compiled torch, GEMMs against a plain one, the rest against a copy."""

import argparse
from collections.abc import Callable

import torch

from harness.bench.gemms import gemm_table
from harness.bench.problem import FP4_BYTES
from harness.bench.quantizers import quantizer_table
from harness.bench.routers import router_table
from harness.bench.timing import copy_rate, hardware, milliseconds
from moedist.comm.sums import unpermute
from moedist.gemm.operands.gather import gather, gather_transposed
from moedist.gemm.operands.permute import permute
from moedist.quant import quantize
from moedist.quant.groups import make_groups
from moedist.quant.outputs import Outputs

GROUPS, TOP_K = 64, 8


def cases(rows: int, width: int) -> dict[str, tuple[float, Callable[[], object]]]:
    """Pair each kernel with the bytes that it must move per value. Gathers read every row once, so no cache helps."""
    x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
    ends = torch.randint(GROUPS, (rows,), device="cuda").bincount(minlength=GROUPS).cumsum(0).int()
    q, groups, source = quantize(x, "nvfp4", outer="row"), make_groups(ends, rows), torch.randperm(rows).int().cuda()
    fp8 = torch.float8_e4m3fn
    return {
        "gather to e4m3": (FP4_BYTES + 1, lambda: gather(q, source, groups, Outputs(operand=fp8))),
        "gather to e4m3, transposed": (FP4_BYTES + 1, lambda: gather_transposed(q, source, groups, fp8)),
        "gather bf16": (4, lambda: permute(x, source)),
        "combine": (2 + 2 / TOP_K, lambda: unpermute(x, None, source.view(-1, TOP_K), x.dtype)),
    }


def gather_table() -> None:
    rate = copy_rate()
    print(f"copy {rate / 1e12:.2f} TB/s")
    for rows, width in ((262144, 2048), (65536, 7168)):
        kernels = cases(rows, width)
        print(f"{rows} × {width}")
        for name, time in milliseconds({name: run for name, (_, run) in kernels.items()}, 20).items():
            print(f"  {name:36}{time * 1e3:6.0f} µs{kernels[name][0] * rows * width / (time * 1e-3 * rate):6.0%}")


def main() -> None:
    tables: dict[str, Callable[[], None]] = {
        "router": router_table,
        "quantize": quantizer_table,
        "gather": gather_table,
        "gemm": gemm_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    chosen = parser.parse_args().tables
    print(hardware())
    for name in chosen:
        tables[name]()


if __name__ == "__main__":
    main()
