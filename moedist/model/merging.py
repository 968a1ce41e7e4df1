"""`merge_adapters`: fold the experts' adapters into their weights, in place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from moedist.experts.adapters import NO_ADAPTERS
from moedist.experts.shared import Projection, SharedExperts, all_expert_layers, check_not_tensor_parallel
from moedist.experts.state import NO_EXPERTS, UNQUANTIZED_RECIPE, ExpertState
from moedist.experts.weights import Mlp
from moedist.layer import MoE
from moedist.model import other_libraries
from moedist.model.accumulation import ACCUMULATING
from moedist.model.folding import (
    Folded,
    Stack,
    Target,
    check_mergeable,
    checked_survival,
    folded,
    frozen_format,
    matrices_of,
    over_shards,
    unquantized,
)
from moedist.model.freezing import local_masters, refuses_saving
from moedist.model.merge_report import MergeReport
from moedist.model.switch import set_recipe
from moedist.quant.formats import UNQUANTIZED
from moedist.runtime import compat
from moedist.runtime.checks import FLOAT_DTYPES, check_choice, check_model
from moedist.runtime.shards import local_values, sharded_like
from moedist.runtime.wrappers import plain_name
from moedist.w4a16.coded import Coded
from moedist.w4a16.tiled import Tiled


def merge_adapters(model: nn.Module, *, dtype: torch.dtype | None = None) -> MergeReport:
    """Add each adapter's term to its expert's matrix, remove the adapters, and report how much of the update survived.

    Frozen layers are rounded to 4 bits again, which loses a small update. With a `dtype` they become parameters of that
    dtype instead, in the recipe "bf16". Other layers keep their dtype and recipe. All is measured, and any warning is
    given, before the first weight changes. If the experts are sharded, all ranks must call.
    """
    check_choice("dtype", dtype, (None, *FLOAT_DTYPES))
    layers = _layers_to_change(model, dtype)
    targets = {name: _target(layer, state, dtype) for name, (layer, state) in layers.items()}
    report, ways_out = MergeReport(), set()
    for name, (layer, state) in layers.items():
        sums = sum(each.sums for matrices in _folded(layer, state, targets[name]) for each in matrices)
        survival = checked_survival(name or "model", over_shards(cast(Tensor, sums), matrices_of(layer, state)[-1]))
        if state.adapter:
            report[name] = survival
            ways_out.add(_way_out(state, targets[name]))
    report.warn_of_loss(" ".join(sorted(ways_out)))
    for name, (layer, state) in layers.items():
        if state.frozen and dtype is not None:
            _thaw(model, layer, state, targets[name])
        else:
            _merge(layer, state, targets[name])
        for each in state.adapter_names:
            delattr(layer, each)
        state.adapter = None
    for module in model.modules():
        if refuses_saving(module) and not any(state.frozen for state in all_expert_layers(module).values()):
            del module.save_pretrained
    other_libraries.follow(model)
    return report


def _layers_to_change(model: nn.Module, dtype: torch.dtype | None) -> dict[str, tuple[nn.Module, ExpertState]]:
    """Find the layers with adapters, and with a `dtype` all frozen ones. Raise if any cannot be changed."""
    check_model(model)
    if not (states := all_expert_layers(model)):
        raise ValueError(f"model has no experts with adapters to merge; {NO_EXPERTS}")
    check_mergeable(model)
    layers = {}
    for name, module in model.named_modules():
        where, state = name or "model", states.get(module)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                f"{where} is wrapped in DistributedDataParallel, which holds the adapters; merge its module when "
                "training is over, and use only that afterwards"
            )
        if state is None or not (state.adapter or (state.frozen and dtype is not None)):
            continue
        if state.weight_cache is not None or state.gradient_sum is not None or module in ACCUMULATING:
            raise ValueError(f"{where} is inside reuse_weights or accumulate; merge after that block")
        if compat.is_managed_by_fsdp(module):
            raise ValueError(
                f"{where} is sharded by FSDP, which holds the adapters; call moedist.hf.save_pretrained with "
                "merge_adapters=True, or load a full state dict into a model without FSDP and merge that"
            )
        check_not_tensor_parallel(where, module, "merge")
        if any(parameter.is_meta for parameter in module.parameters()):
            raise ValueError(f"{where} is on the meta device or offloaded; load its weights first")
        layers[plain_name(name)] = module, state
    if dtype is not None and not any(state.frozen for _, state in layers.values()):
        raise ValueError(f"dtype={dtype} is for frozen experts, and model has none; leave it out, or cast the model")
    return layers


def _target(layer: nn.Module, state: ExpertState, dtype: torch.dtype | None) -> Target:
    if not state.frozen:
        return Target(state.recipe.formats.weights, state.recipe.weight_block_rows)
    return Target(frozen_format(layer)) if dtype is None else Target(UNQUANTIZED, own=False, dtype=dtype)


def _way_out(state: ExpertState, target: Target) -> str:
    if target.format == UNQUANTIZED:
        return "Merge into float32 weights, or leave the adapters unmerged."
    if not state.frozen:
        return "The master weights do hold it, so moedist.set_recipe(model, 'bf16') brings it back."
    return (
        "To keep it, start again from the unmerged model, and pass dtype=torch.bfloat16, or write 8 or 16 bits with "
        "moedist.hf.save_pretrained(..., merge_adapters=True)."
    )


def _stacks(layer: nn.Module, state: ExpertState) -> Sequence[Stack]:
    """Return this rank's matrices as views of the layer's. Those of shared experts that are not frozen are copies."""
    if state.frozen:
        return [getattr(layer, name).tiled for name in state.names[:2]]
    return local_masters(layer)


def _folded(layer: nn.Module, state: ExpertState, target: Target) -> list[Iterator[Folded]]:
    terms = (state.own_adapters(layer) or NO_ADAPTERS).mapped(local_values)
    return [folded(stack, term, target) for stack, term in zip(_stacks(layer, state), terms, strict=True)]


@torch.no_grad()
def _merge(layer: nn.Module, state: ExpertState, target: Target) -> None:
    up, down = _folded(layer, state, target if state.frozen else Target(UNQUANTIZED))
    if isinstance(layer, SharedExperts) and not state.frozen:
        weights = matrices_of(layer, state)
        for weight, merged in zip(weights, [*next(up).wide.chunk(len(weights) - 1), next(down).wide], strict=True):
            weight.copy_(merged)
        return
    for stack, matrices in zip(_stacks(layer, state), (up, down), strict=True):
        for index, matrix in enumerate(matrices):
            if isinstance(stack, Tiled):
                cast(Coded, matrix.coded).write(stack, index)
            else:
                stack[index] = matrix.wide.reshape(stack.shape[1:])


@torch.inference_mode(False)
@torch.no_grad()
def _thaw(model: nn.Module, layer: nn.Module, state: ExpertState, target: Target) -> None:
    """Give a frozen layer the parameters that it had before `freeze`. They require no gradient, as none does by now."""
    like, biases = matrices_of(layer, state)[-1], [getattr(layer, name) for name in state.names[2:]]
    stored = unquantized(_stacks(layer, state), _folded(layer, state, target), state.storage, target.dtype, like.device)
    tensors = [*(sharded_like(each, like) for each in stored), *(bias.detach().to(target.dtype) for bias in biases)]
    for name in state.names:
        delattr(layer, name)
    if isinstance(layer, SharedExperts):
        _restore_projections(layer, Mlp(*tensors))
    else:
        for name, tensor in zip(state.names, tensors, strict=True):
            layer.register_parameter(name, nn.Parameter(tensor, False))
    state.frozen = False
    set_recipe(layer, UNQUANTIZED_RECIPE)
    for block in model.modules():
        if isinstance(block, MoE) and block.experts is layer:
            block.config = replace(block.config, recipe=UNQUANTIZED_RECIPE)


def _restore_projections(layer: SharedExperts, mlp: Mlp) -> None:
    ups = ("gate_proj", "up_proj") if mlp.up.shape[1] > mlp.down.shape[2] else ("up_proj",)
    layer.gate_proj = None
    for names, weights, biases in ((ups, mlp.up, mlp.up_bias), (("down_proj",), mlp.down, mlp.down_bias)):
        for part, name in enumerate(names):
            projection = Projection(1, 1, False, "meta", None)
            projection.weight = nn.Parameter(weights[0].chunk(len(names))[part].clone(), False)
            if biases is not None:
                projection.bias = nn.Parameter(biases[0].chunk(len(names))[part].clone(), False)
            setattr(layer, name, projection.train(layer.training))
