"""`accumulate`: one quantization of the weights and one weight gradient for all micro-batches of a step."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moedist.experts.accumulation.gradient_sum import GradientSum
from moedist.experts.accumulation.receivers import receiver
from moedist.experts.shared import SharedExperts, all_expert_layers
from moedist.experts.state import NO_EXPERTS, ExpertState, mlp_of, stored_tensors
from moedist.experts.weights import Mlp
from moedist.model.balance import scaling_balance
from moedist.model.ddp_sync import reducing_once
from moedist.model.reuse import caching
from moedist.router.gate import Gate
from moedist.runtime import compat
from moedist.runtime.checks import FLOAT_DTYPES, check_choice, check_integer
from moedist.runtime.pipelines import parts_with

# The layers inside `accumulate`. Their `gradient_sum` does not tell, since a frozen layer, for one, gets none.
ACCUMULATING: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


@contextlib.contextmanager
def accumulate(
    model: nn.Module, micro_batches: int, *, balance_scale: float | Tensor | None = None,
    grad_dtype: torch.dtype | None = None,
) -> Iterator[None]:  # fmt: skip
    """Accumulate the gradients of that many micro-batches. Give it the outermost module, and clip and step after it.

    The experts' weights are quantized once, and each layer's last backward computes their gradient for all
    micro-batches. DDP and the experts' replicas reduce once. The balancing losses are multiplied by `balance_scale`,
    which is 1 / `micro_batches` unless it is given, as the loss should be. `grad_dtype` sets that attribute of the
    experts' parameters, so that bf16 weights can have float32 gradients.
    """
    check_integer("micro_batches", micro_batches, 1)
    layers = all_expert_layers(model)
    if not layers:
        raise ValueError(f"model has no experts whose gradients could be accumulated; {NO_EXPERTS}")
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise ValueError("model is in nn.DataParallel, whose copies would share one sum; use DistributedDataParallel")
    with contextlib.ExitStack() as scope:
        scope.callback(ACCUMULATING.difference_update, [layer for layer in layers if layer not in ACCUMULATING])
        ACCUMULATING.update(layers)
        scope.enter_context(scaling_balance(model, micro_batches, balance_scale))
        if grad_dtype is not None:
            _set_grad_dtype(layers, _ddp_wrappers(model), grad_dtype)
        scope.enter_context(summing(model, layers, micro_batches))
        yield
    if balance_scale is None and micro_batches > 1:
        _check_schedule_s_scale(model, micro_batches)


def _check_schedule_s_scale(model: nn.Module, micro_batches: int) -> None:
    """Raise if a pipeline's schedule has scaled the balancing losses too, which shows only after a forward."""
    for part in parts_with(model.parameters()):
        gates = (module for module in part.module.modules() if isinstance(module, Gate))
        if part.scales_gradients and any(gate.config.balance.losses for gate in gates):
            raise ValueError(
                f"the balancing losses were divided by {micro_batches} twice, by accumulate and by the pipeline's "
                "schedule; give accumulate balance_scale=1, or the schedule scale_grads=False"
            )


def _set_grad_dtype(layers: Collection[nn.Module], wrappers: Sequence[nn.Module], dtype: torch.dtype) -> None:
    check_choice("grad_dtype", dtype, FLOAT_DTYPES)
    if any(map(compat.is_managed_by_fsdp, layers)):
        raise ValueError("FSDP chooses the dtype of its gradients; leave out grad_dtype, and set its reduce_dtype")
    parameters = [each for each in nn.ModuleList(layers).parameters() if each.requires_grad]
    reduced = {each for each in nn.ModuleList(wrappers).parameters() if not isinstance(each, DTensor)}
    if any(each.dtype != dtype and each in reduced for each in parameters):
        raise ValueError("DDP reduces shared and unsharded experts in their weights' dtype; leave out grad_dtype")
    if any(each.grad is not None and each.grad.dtype != dtype for each in parameters):
        raise ValueError(f"an expert has a gradient that is not {dtype} already; call zero_grad first")
    for parameter in parameters:
        parameter.grad_dtype = dtype


@contextlib.contextmanager
def summing(model: nn.Module, layers: Mapping[nn.Module, ExpertState], micro_batches: int) -> Iterator[None]:
    """Do what `accumulate` does for these `layers` of `model`, but leave the balancing losses alone."""
    if any(state.gradient_sum is not None for state in layers.values()):
        raise ValueError("model is inside a moedist.accumulate block already; one block must hold the whole step")
    sums = _sums(model, layers, micro_batches)
    # Keeping the operands of weights that FSDP gathers would undo its sharding.
    with caching([layers[layer] for layer, each in sums.items() if micro_batches > 1 and not each.gathered]) as cached:
        try:
            for layer, each in sums.items():
                state = layers[layer]
                state.gradient_sum = each
                if state.weight_cache is not None and state.weight_cache in cached:
                    each.before_last = state.weight_cache.clear
            with contextlib.ExitStack() as scope:
                for wrapper in _ddp_wrappers(model) if micro_batches > 1 else ():
                    own = [sums[module] for module in wrapper.modules() if module in sums]
                    scope.enter_context(reducing_once(wrapper, micro_batches, own))
                yield
            _hand_over_the_rest(model, {layer: each for layer, each in sums.items() if each.holds_any()}, micro_batches)
        finally:
            for layer, each in sums.items():
                layers[layer].gradient_sum = None
                each.close()


def _ddp_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _sums(
    model: nn.Module, layers: Mapping[nn.Module, ExpertState], micro_batches: int
) -> dict[nn.Module, GradientSum]:
    groups = compat.fsdp_groups(model)  # first, so that the modules hold the parameters that an optimizer has
    sums = {layer: _sum_for(layer, state, micro_batches) for layer, state in layers.items() if not state.frozen}
    owners = Counter(parameter for each in sums.values() for parameter in each.parameters)
    for each in sums.values():
        group = next((groups[parameter] for parameter in each.parameters if parameter in groups), None)
        # A `.grad` can stand for one layer's sum only, and an FSDP outside `model` may be in any mode.
        each.due = any(owners[parameter] > 1 for parameter in each.parameters) or (each.gathered and group is None)
        if group is not None:
            each.is_due = partial(compat.fsdp_needs_every_gradient, group)
    return {layer: each for layer, each in sums.items() if micro_batches > 1 or each.widened}


def _sum_for(layer: nn.Module, state: ExpertState, micro_batches: int) -> GradientSum:
    def receivers() -> Mlp:
        convert = partial(receiver, reduction=state.reduction)
        if isinstance(layer, SharedExperts):
            return layer.mlp(convert)
        return state.storage.view(Mlp._make(None if each is None else convert(each) for each in mlp_of(layer)))

    parameters = [each for each in stored_tensors(layer) if isinstance(each, nn.Parameter)]
    return GradientSum(micro_batches, parameters, compat.is_managed_by_fsdp(layer), receivers)


def _hand_over_the_rest(model: nn.Module, sums: Mapping[nn.Module, GradientSum], micro_batches: int) -> None:
    """Set the gradients of layers that had fewer backwards than stated, or raise if they missed a reduction."""
    alone = not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1
    for layer, each in sums.items():
        first = each.parameters[0]
        has_copies = first.device_mesh.size() > first.device_mesh.size(-1) if isinstance(first, DTensor) else not alone
        if each.gathered or has_copies:
            name = next(name for name, module in model.named_modules() if module is layer)
            raise RuntimeError(
                f"moedist.accumulate was told of {micro_batches} micro-batches, but {name or 'model'} had "
                f"{len(each.backwards)} backwards, and its gradient has missed the reduction over the ranks; give "
                "their true number, and run the layer in each"
            )
    for each in sums.values():
        each.hand_over()
