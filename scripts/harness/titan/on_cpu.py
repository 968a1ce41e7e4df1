"""Importing this, before the rest of torchtitan, lets its trainer run on CPUs. Nothing here touches an MoE layer."""

import itertools
from types import SimpleNamespace
from typing import Any

import spmd_types
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


class Device:
    """`torch.cpu`, with the questions about memory that the trainer asks of a GPU."""

    def __getattr__(self, name: str) -> Any:
        answers: dict[str, Any] = {"get_device_name": "CPU", "get_device_properties": SimpleNamespace(total_memory=1)}
        answers |= {"current_device": 0, "memory_stats": {}, "reset_peak_memory_stats": None, "empty_cache": None}
        return (lambda *_: answers[name]) if name in answers else getattr(torch.cpu, name)


def attention(
    self: Any, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, *, attention_metadata: Any, scale: float, **_: Any
) -> Tensor:
    """Causal attention within each document, for [tokens, heads, width]. torch's own needs a GPU."""
    with spmd_types.no_typecheck():
        runs = [slice(*ends) for ends in itertools.pairwise(attention_metadata.cu_seq_q.tolist()) if ends[0] < ends[1]]
        documents = [[each[run].transpose(0, 1) for each in (q_THK, k_THK, v_THV)] for run in runs]
        options: Any = {"is_causal": True, "scale": scale, "enable_gqa": True}
        out = torch.cat([F.scaled_dot_product_attention(q, k, v, **options).transpose(0, 1) for q, k, v in documents])
    if spmd_types.is_type_checking():
        spmd_types.assert_type_like(out, q_THK)
    return out


def all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: Any = None, async_op: bool = False) -> None:
    """Exchange tensors of any sizes, which gloo's own cannot. torchtitan's dispatcher calls this; moedist does not."""
    receive, send = ([each.numel() for each in tensors] for tensors in (outputs, inputs))
    got = outputs[0].new_empty(sum(receive))
    dist.all_to_all_single(got, torch.cat([each.flatten() for each in inputs]), receive, send, group)
    for output, part in zip(outputs, got.split(receive), strict=True):
        output.copy_(part.view_as(output))


def sum_gradients(model: nn.Module) -> None:
    """Have FSDP sum the gradients, as torchtitan does, but without the premultiplied sum that gloo lacks."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def mm(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply into a wider dtype, as torchtitan's dense weight gradients do."""
    return a.to(dtype) @ b.to(dtype)


def addmm(total: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, *, out: Tensor) -> Tensor:
    return torch.add(total, mm(a, b, dtype), out=out)


def install() -> None:
    torch.library.impl("aten::addmm.dtype_out", "cpu", addmm)
    torch.library.impl("aten::mm.dtype", "cpu", mm)
    dist.all_to_all = all_to_all  # type: ignore[assignment]
    utils.device_type, utils.device_module = "cpu", Device()
    utils.get_local_device = lambda: torch.device("cpu")
    from torchtitan.distributed import fsdp
    from torchtitan.models.base import model
    from torchtitan.models.common.attention import VarlenInnerAttention

    fsdp.disable_fsdp_gradient_division = sum_gradients
    VarlenInnerAttention.forward = attention
    model.apply_local_compile = lambda _: None  # compiling its norms and losses for a CPU would take minutes


install()
