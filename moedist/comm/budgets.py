"""An exchange whose buffers have stated sizes, so that the host needs no count from the device."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moedist.comm.alarm import assert_on_device
from moedist.config import ExchangeConfig
from moedist.quant.groups import starts_of
from moedist.router.order import Order
from moedist.runtime.sizes import cdiv


def check_budgets(rows: Tensor, pairs: Tensor, options: ExchangeConfig, group: dist.ProcessGroup) -> None:
    """Fail on all ranks if any gets more `rows` from one peer, or more `pairs`, than a chunk has room for.

    On a GPU this is a device-side assertion, which a CUDA graph keeps.
    """
    dist.all_reduce(most := torch.stack([rows, pairs]), dist.ReduceOp.MAX, group)
    for name, needed in zip(("max_rows", "max_pairs"), most, strict=True):
        budget = getattr(options, name)
        fits, problem = needed <= cdiv(budget, options.chunks), f"this batch overflows exchange.{name}={budget}"
        if not most.is_cpu:
            assert_on_device(fits, f"moedist: {problem}; raise that budget")
        elif not fits:
            raise ValueError(f"{problem}; {int(needed) * options.chunks} would hold it")


def padded(order: Order, room: int) -> Order:
    """Pad `order` to `room` places for each destination. The source of an unused place is −1."""
    starts, place = starts_of(order.ends), torch.arange(room, dtype=torch.int32, device=order.ends.device)
    pair = starts[:, None] + place
    source = F.pad(order.source, (0, 1), value=-1)[torch.where(pair < order.ends[:, None], pair, -1)]
    destination = torch.searchsorted(order.ends, order.position, right=True, out_int32=True)
    position = torch.where(order.position < 0, -1, order.position + destination * room - starts[destination])
    return Order(torch.full_like(starts, room).cumsum(0, dtype=torch.int32), source.flatten(), position, None)
