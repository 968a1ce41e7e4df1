"""The state of a FlashOptim optimizer, in a form that does not depend on the number of ranks.

FlashOptim keeps each moment as 8-bit codes, with a float16 scale for every 32 values of a rank's flattened shard, and
keeps the bits that a 16-bit weight lacks as integers. Its own `state_dict` refuses uneven shards, and its flat scales
fit only the sharding that saved them. Saving and loading also widen the integers to the weights' dtype, which a model
that fills its GPU has no room for. So we hand the checkpoint the optimizer's own tensors, with the scales shaped like
the parameter.

A stored scale covers a *run* of values that no sharding of rows can cut. For a [4, 64] matrix a run is a whole group of
32, and the stored scales are [4, 2]. For a [4, 48] matrix it is 16 values, so each scale is stored twice, as [4, 3].
"""

import math
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moedist.runtime.shards import like_parameter, local_values
from moedist.runtime.wrappers import plain_parameter_names

GROUP = 32
CODES, SCALES = "::quantized", "::scales"  # what FlashOptim appends to a moment's name


def is_flash(optimizer: Optimizer) -> bool:
    library = sys.modules.get("flashoptim")  # it is optional, and whoever has such an optimizer has imported it
    return library is not None and isinstance(optimizer, library.FlashOptimizer)


def flash_state_dict(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    """Return what `get_optimizer_state_dict` would, but in the form above and without copying what is large."""
    names, states = plain_parameter_names(model), {}
    for parameter, state in optimizer.state.items():
        tensors: dict[str, Tensor] = {}
        for key, value in state.items():
            is_moment = key in optimizer.quantized_state_spec
            tensors |= value.state_dict(key, allow_quantized=True) if is_moment else {key: value}
        name = names[parameter]
        states[name] = {
            key: _stored_scales(value, parameter, name) if key.endswith(SCALES) else _placed(value, parameter)
            for key, value in tensors.items()
        }
    groups = [group | {"params": [names[each] for each in group["params"]]} for group in optimizer.param_groups]
    return {"state": states, "param_groups": groups}


def load_flash_state_dict(model: nn.Module, optimizer: Any, stored: dict[str, Any]) -> None:
    """Give the optimizer the tensors of a `flash_state_dict` that a checkpoint has filled."""
    names = plain_parameter_names(model)
    states: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
    for group, saved in zip(optimizer.param_groups, stored["param_groups"], strict=True):
        group.update({key: value for key, value in saved.items() if key != "params"})
        for parameter in group["params"]:
            if not (found := stored["state"].get(names[parameter])):
                continue
            state = states[parameter] = {key: local_values(value) for key, value in found.items()}
            for moment, spec in optimizer.quantized_state_spec.items():
                codes, scales = moment + CODES, moment + SCALES
                if codes in state:
                    state[codes], state[scales] = _in_groups(state[codes], state[scales], _run(parameter), spec)
    # This is the last step of `load_state_dict`, which would first cast every tensor to its parameter's dtype.
    optimizer.__setstate__({"state": states, "param_groups": optimizer.param_groups})


def _run(parameter: Tensor) -> int:
    return math.gcd(parameter.shape[-1], GROUP) if parameter.ndim > 1 else 1


def _placed(value: Tensor, parameter: Tensor) -> Tensor:
    return like_parameter(value, parameter) if isinstance(parameter, DTensor) and value.ndim else value


def _repeated(values: Tensor, count: int, shape: torch.Size) -> Tensor:
    """Fill `shape` with each of the values `count` times in a row. With a count of 1 it is a view."""
    return values[:, None].expand(-1, count).contiguous().view(-1)[: shape.numel()].view(shape)


def _stored_scales(scales: Tensor, parameter: Tensor, name: str) -> Tensor:
    """Turn this rank's scales, one for each group, into a tensor like the parameter with one for each run."""
    run, local = _run(parameter), local_values(parameter)

    def shape_for(values: Tensor) -> torch.Size:
        return values.shape if run == 1 else torch.Size([*values.shape[:-1], values.shape[-1] // run])

    if isinstance(parameter, DTensor) and run > 1:
        dims = [getattr(placement, "dim", None) for placement in parameter.placements]
        parts = math.prod(parameter.device_mesh.size(at) for at, dim in enumerate(dims) if dim == parameter.ndim - 1)
        if parameter.shape[-1] % (parts * run):
            raise ValueError(
                f"{name} has its last dimension of {parameter.shape[-1]} cut in {parts}, so FlashOptim's scales cannot "
                f"be saved; shard another dimension, or into multiples of {run}"
            )
    by_run = _repeated(scales, GROUP // run, shape_for(local))
    if not isinstance(parameter, DTensor):
        return by_run
    whole = torch.empty(shape_for(parameter), device="meta")
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(by_run, mesh, placements, shape=whole.shape, stride=whole.stride())


def _in_groups(codes: Tensor, by_run: Tensor, run: int, spec: Any) -> tuple[Tensor, Tensor]:
    """Undo `_stored_scales`. A group whose runs were saved in different groups, by other shards, is quantized again."""
    by_run, runs = by_run.flatten(), GROUP // run
    if runs == 1:
        return codes, by_run
    grouped = torch.cat([by_run, by_run[-1:].repeat(-len(by_run) % runs)]).view(-1, runs)
    scales, mixed = grouped[:, 0].contiguous(), (grouped != grouped[:, :1]).any(1)
    if not mixed.any():
        return codes, scales
    from flashoptim.optimizers import dequantize, quantize

    form = {"signed": spec.signed, "softsign": spec.softsign}  # a moment that is kept as its square root stays one
    values = dequantize(codes, torch.ones_like(scales), **form) * _repeated(by_run, run, codes.shape)
    new_codes, new_scales = quantize(values, **form)
    return torch.where(_repeated(mixed, GROUP, codes.shape), new_codes, codes), torch.where(mixed, new_scales, scales)
