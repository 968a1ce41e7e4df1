"""The first of many ranks, alone on one GPU. It has all of a rank's kernels and Python, and no wire.

Every peer seems to send what this rank sends to itself, so row counts and loads are those of ranks with like batches.
What comes back is therefore not the layer's output, and only times mean anything.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import moedist
from harness.bench.problem import Shape
from moedist.runtime.shards import local_values

FINISHED = SimpleNamespace(wait=lambda: True)


def _copy_in_place_of_exchange(
    output: Tensor, rows: Tensor, receive: list[int] | None = None, send: list[int] | None = None, group: Any = None,
    async_op: bool = False,
) -> Any:  # fmt: skip
    """One copy fills the output, so the device writes as many bytes as an all-to-all would."""
    ranks = dist.get_world_size(group)
    own = send[0] if send else rows.shape[0] // ranks
    if output.shape[0] == ranks * own:
        output.view(ranks, own, *output.shape[1:]).copy_(rows[:own])
    else:  # the way back, on which the rows' values decide nothing
        common = min(output.shape[0], rows.shape[0])
        output[:common], output[common:] = rows[:common], rows[: output.shape[0] - common]
    return FINISHED


def _all_agree(objects: list[Any], own: Any, group: Any = None) -> None:
    objects[:] = [own] * len(objects)


@contextmanager
def first_of(ranks: int, device: str = "cuda") -> Iterator[DeviceMesh]:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        with mock.patch.multiple(dist, all_to_all_single=_copy_in_place_of_exchange, all_gather_object=_all_agree):
            yield init_device_mesh(device, (ranks,))
    finally:
        dist.destroy_process_group()


@torch.no_grad()
def sharded_layer(shape: Shape, recipe: moedist.Recipe, mesh: DeviceMesh) -> moedist.MoE:
    """A bf16 layer of which only this rank's experts take memory. Each call gives the same weights."""
    layer = moedist.MoE(moedist.MoEConfig(*shape[1:], recipe=recipe), "meta", torch.bfloat16)
    moedist.shard_experts(layer, mesh)
    layer.to_empty(device=mesh.device_type)
    torch.manual_seed(0)
    for parameter in layer.parameters():
        local = local_values(parameter)
        local.normal_(std=local.shape[-1] ** -0.5)
    return layer
