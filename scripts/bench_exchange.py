"""Under torchrun: time dispatch and combine beside a plain bf16 all-to-all of one copy per expert, and count bytes.

A step has four transfers. "Dispatch" is those of x and dy, with the count exchange and all quantizing and packing.
"Combine" is those of y and dx, with their sums. No expert runs.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from harness.bench.exchanges import Exchange, exchanges
from moedist.comm import bytes_sent
from moedist.config import MoEConfig
from moedist.router import route
from moedist.train.ranks import Ranks, join, leave
from moedist.train.settings import ParallelSettings


def milliseconds(run: Callable[[], object], ranks: Ranks, repeats: int) -> float:
    """Time `run`, and return the median over the repeats of the slowest rank's time."""
    times = []
    for _ in range(repeats):
        ranks.total(0).item()
        start = time.perf_counter()
        run()
        if ranks.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    dist.all_reduce(slowest := torch.tensor(times, device=ranks.device), dist.ReduceOp.MAX)
    return 1e3 * statistics.median(slowest.tolist())


def measure(exchange: Exchange, x: Tensor, ranks: Ranks, repeats: int) -> tuple[float, float, float, float]:
    """Return the bytes sent per token, the error of combine's sum, and the times of dispatch and combine."""
    rows, sums = exchange.results()
    before = bytes_sent()
    exchange.dispatch(x)
    error = (exchange.combine(rows).float() - sums).norm() / sums.norm()
    sent = ranks.total(bytes_sent() - before).item() / ranks.count / len(x)
    steps = (lambda: exchange.dispatch(x)), (lambda: exchange.combine(rows))
    dispatch, combine = (milliseconds(step, ranks, repeats) for step in steps)
    return sent, error.item(), dispatch, combine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 4096), ("hidden", 7168), ("experts", 256), ("top-k", 8), ("repeats", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    ranks = join(ParallelSettings(shard_experts=True, device="auto", timeout_seconds=300))
    try:
        MoEConfig(args.hidden, 32, args.experts, args.top_k)
    except ValueError as problem:
        parser.error(str(problem))
    if ranks.count < 2 or args.experts % ranks.count or min(args.tokens, args.repeats) < 1:
        parser.error("run it under torchrun, on 2 or more ranks that divide --experts, with --tokens and --repeats ≥ 1")

    torch.manual_seed(ranks.rank)
    x = torch.randn(args.tokens, args.hidden, device=ranks.device, dtype=torch.bfloat16)
    routing = route(torch.randn(args.tokens, args.experts, device=ranks.device), args.top_k)
    device = torch.cuda.get_device_name() if x.is_cuda else "CPU"
    ranks.say(f"{ranks.count} ranks on {device}; T={args.tokens}, H={args.hidden}, E={args.experts}, k={args.top_k}")
    ranks.say(f"{'':24}bytes/token  fewer  combine's error  dispatch ms  combine ms  faster")
    first = None
    for name, exchange in exchanges(routing, args.hidden).items():
        sent, error, dispatch, combine = measure(exchange, x, ranks, args.repeats)
        first = first or (sent, dispatch + combine)
        ranks.say(
            f"{name:24}{sent:11,.0f}{first[0] / sent:6.2f}×{error:17.4f}{dispatch:13.2f}{combine:12.2f}"
            f"{first[1] / (dispatch + combine):7.2f}×"
        )
    leave()


if __name__ == "__main__":
    main()
