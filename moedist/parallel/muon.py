"""`Muon`: torch's optimizer of that name, for stacks of experts and for sharded matrices."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from moedist.config import ACTIVATIONS
from moedist.experts.shared import Projection, SharedExperts
from moedist.experts.state import NO_EXPERTS, expert_layers, mlp_of, state_of
from moedist.parallel.clip import reduce_partial_
from moedist.runtime import compat
from moedist.runtime.precision import without_autocast
from moedist.runtime.shards import held_by_rank, like_parameter, local_values

# The most values that are orthogonalized at once, unless one expert has more. It bounds a step's temporary memory.
BATCH_VALUES = 2**27


class Layout(NamedTuple):
    """How an expert's slice of a parameter holds its matrices. The fields are keys of each parameter group.

    halves: 2 if it holds the gate's matrix and the up projection's.
    transposed, interleaved: the matrices are [inputs, outputs], and the gate's outputs alternate with the others.
    """

    halves: int = 1
    transposed: bool = False
    interleaved: bool = False

    def matrices(self, stack: Tensor) -> Tensor:
        """View a stack of G experts, as it is stored, as [G, halves, outputs, inputs]."""
        stack = stack.mT if self.transposed else stack
        if self.interleaved:
            return stack.unflatten(1, (-1, self.halves)).transpose(1, 2)
        return stack.unflatten(1, (self.halves, -1))


class Muon(torch.optim.Muon):
    """`torch.optim.Muon` for each matrix of each expert in `model`, shared experts included.

    An expert's gate and up projections are two matrices, however they are stored. `dense` names further 2-D parameters
    to train, such as attention's, and `options` are torch's. The attribute `others` lists the model's remaining
    parameters, which need another optimizer:

        muon = Muon(model, lr=1e-3, adjust_lr_fn="match_rms_adamw")
        adamw = torch.optim.AdamW(muon.others, lr=1e-3)

    Make it after `shard_experts` and `fully_shard`. All ranks must call `step`.
    """

    def __init__(self, model: nn.Module, dense: Iterable[Tensor] = (), **options: Any):
        if not isinstance(model, nn.Module):
            raise ValueError(f"model is a {type(model).__name__}; pass the nn.Module itself, not its parameters")
        names = {parameter: name for name, parameter in model.named_parameters()}
        layouts = {each: layout for each, layout in _expert_matrices(model) if each in names and each.requires_grad}
        if not layouts:
            raise ValueError(f"model has no experts whose matrices need gradients; {NO_EXPERTS}")
        known: dict[Any, str] = names
        for matrix in dense:
            if matrix not in known:
                raise ValueError(f"dense holds a {type(matrix).__name__} that is not one of model.parameters()")
            if matrix.ndim != 2:
                raise ValueError(f"dense holds {known[matrix]} of the shape {tuple(matrix.shape)}; it must be 2-D")
            layouts.setdefault(matrix, Layout())

        super().__init__([{"params": []}], **options)  # torch checks the options, but would refuse a stack
        self.param_groups.clear()
        self.defaults |= Layout()._asdict()
        for layout in dict.fromkeys(layouts.values()):
            self.add_param_group({"params": [each for each in layouts if layouts[each] == layout], **layout._asdict()})
        self.others = [each for each in names if each not in layouts]

    def __getstate__(self) -> dict[str, Any]:
        """Add `others`, since a copy or a pickle of torch's optimizer keeps only the attributes that torch knows."""
        return super().__getstate__() | {"others": self.others}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        reduce_partial_(parameter for group in self.param_groups for parameter in group["params"])
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    with without_autocast(parameter.device):
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, layout = self.state[parameter], Layout(*(group[name] for name in Layout._fields))
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        weight, grad, momentum = (_stack(local_values(each)) for each in (parameter, grad, state["momentum_buffer"]))
        shape = layout.matrices(torch.empty(1, *parameter.shape[-2:], device="meta")).shape[2:]
        lr = float(group["lr"])
        rate = compat.muon_rate(lr, group["adjust_lr_fn"], shape)

        momentum.lerp_(grad, 1 - group["momentum"])
        weight.mul_(1 - lr * group["weight_decay"])
        if isinstance(parameter, DTensor) and (whole := _with_whole_matrices(parameter)) != parameter.placements:
            # Each rank that holds a part of a matrix orthogonalizes all of it, and keeps its part.
            part = _direction(grad, momentum, group).view(local_values(parameter).shape)
            update = _stack(like_parameter(part, parameter).redistribute(placements=whole).to_local())
            _orthogonalize_(layout.matrices(update), group)
            weight.add_(update[:, *held_by_rank(parameter)[-2:]], alpha=-rate)
            return
        count = max(1, BATCH_VALUES // parameter.shape[-2:].numel())
        for run in (slice(start, start + count) for start in range(0, len(weight), count)):
            update = _direction(grad[run], momentum[run], group)
            _orthogonalize_(layout.matrices(update), group)
            weight[run].add_(update, alpha=-rate)


def _expert_matrices(model: nn.Module) -> Iterator[tuple[Tensor, Layout]]:
    for layer in expert_layers(model):
        if not (state := state_of(layer)).frozen:
            mlp, storage = mlp_of(layer), state.storage
            # For an unfused activation `Storage` leaves the outputs as they are, and only transformers' flag tells.
            interleaved = storage.interleaved or not getattr(layer, "is_concatenated", True)
            yield mlp.up, Layout(ACTIVATIONS[state.config.activation], storage.transposed, interleaved)
            yield mlp.down, Layout(transposed=storage.transposed)
    for shared in (module for module in model.modules() if isinstance(module, SharedExperts)):
        yield from ((each.weight, Layout()) for each in shared.modules() if isinstance(each, Projection))


def _stack(values: Tensor) -> Tensor:
    return values[None] if values.ndim == 2 else values


def _with_whole_matrices(parameter: DTensor) -> tuple[Any, ...]:
    """Return the parameter's placements without any that cut through a matrix, as FSDP's do for a dense one."""
    return tuple(
        each if parameter.ndim == 3 and getattr(each, "dim", None) == 0 else Replicate()
        for each in parameter.placements
    )


def _direction(grad: Tensor, momentum: Tensor, group: dict[str, Any]) -> Tensor:
    """Return what is to be orthogonalized, as a new bf16 tensor."""
    if group["nesterov"]:
        return grad.lerp(momentum, group["momentum"]).bfloat16()
    return momentum.to(torch.bfloat16, copy=True)


def _orthogonalize_(matrices: Tensor, group: dict[str, Any]) -> None:
    """Run torch's Newton-Schulz iteration on all of bf16 [G, halves, N, K] at once. torch's own takes one matrix."""
    a, b, c = group["ns_coefficients"]
    wide = matrices.mT if matrices.shape[2] > matrices.shape[3] else matrices  # which has the smaller Gram matrix
    x = wide.contiguous().flatten(0, 1)
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    wide.copy_(x.view(wide.shape))
