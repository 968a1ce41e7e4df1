"""Under torchrun: profile one step of a sharded layer, and print the kernels that ran during each transfer."""

import argparse
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.profiler import ProfilerActivity, profile

import moedist
from harness.bench.problem import SHAPES
from harness.bench.timing import hardware
from moedist.train.ranks import join, leave
from moedist.train.settings import ParallelSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--chunks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--folder", type=Path, help="write the first rank's Chrome traces here")
    args, name = parser.parse_args(), hardware()
    ranks = join(ParallelSettings(shard_experts=True, device="cuda", timeout_seconds=300))
    mesh, shape = init_device_mesh("cuda", (ranks.count,)), SHAPES[args.shape]
    ranks.say(f"{ranks.count} ranks on {name}; {args.shape} with one shared expert")
    torch.manual_seed(ranks.rank)
    x = torch.randn(shape.tokens, shape.hidden, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for chunks in args.chunks:
        exchange = moedist.ExchangeConfig(chunks=chunks)
        config = moedist.MoEConfig(*shape[1:], shared_intermediate_size=shape.width, exchange=exchange)
        moedist.shard_experts(layer := moedist.MoE(config, "cuda", torch.bfloat16), mesh)
        for _ in range(2):  # the first step compiles
            with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
                layer(x).backward(x)
                torch.cuda.synchronize()
        if args.folder and ranks.rank == 0:
            args.folder.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(args.folder / f"chunks-{chunks}.json"))
        kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        kernels.sort(key=lambda kernel: kernel.time_range.start)
        transfers = [kernel.time_range for kernel in kernels if kernel.name.startswith("ncclDevKernel")]
        names = [
            "counts",
            *(f"{rows} {part + 1}/{chunks}" for rows in ("x", "y", "dy", "dx") for part in range(chunks)),
        ]
        ranks.say(f"chunks={chunks}")
        for name, transfer in zip(names, transfers, strict=True):
            during = [
                kernel.name.removesuffix("_kernel")
                for kernel in kernels
                if kernel.name.endswith("_kernel") and transfer.start <= kernel.time_range.start < transfer.end
            ]
            ranks.say(f"  {name:8}{transfer.elapsed_us() / 1e3:7.1f} ms  {' '.join(during)}")
    leave()


if __name__ == "__main__":
    main()
