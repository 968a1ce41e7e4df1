"""`freeze`: packing the experts' weights into four bits, to generate with or to train adapters on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn, TypeVar, cast

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.comm.agreement import raising_together
from moedist.experts.backends.choice import check_frozen_recipe
from moedist.experts.replicas import PLACEMENTS
from moedist.experts.shared import SharedExperts, check_not_tensor_parallel
from moedist.experts.state import NO_EXPERTS, ExpertState, expert_layers, mlp_of, named_expert_layers, state_of
from moedist.experts.weights import Mlp, as_stack
from moedist.model import other_libraries
from moedist.model.other_libraries import PEFT_WRAPPED, is_transformers_model
from moedist.model.switch import set_recipe
from moedist.quant.formats import MXFP4, NVFP4
from moedist.recipe import Recipe
from moedist.runtime import compat
from moedist.runtime.checks import check_model
from moedist.runtime.shards import local_values
from moedist.w4a16.packing import InexactError, Rounding
from moedist.w4a16.weight import SAVING_ADVICE, FrozenWeight, check_freezable, frozen_copy

Model = TypeVar("Model", bound=nn.Module)
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SHARED_NAMES = {f"{projection}.{part}" for projection in PROJECTIONS for part in ("weight", "bias")}
CANNOT_SAVE = f"this model has frozen experts; {SAVING_ADVICE}"


def freeze(model: Model, recipe: Recipe | str | None = None) -> Model:
    """Put NVFP4 weights in place of those of all routed and shared experts in `model`, and return it.

    recipe: the one that the frozen layers compute in. Without it they quantize no activation. If its weights have 4
        bits, the values are those that training in it multiplies. Otherwise they are NVFP4, with the blocks and the
        `four_over_six` of each layer's own recipe.

    The master weights are gone afterwards, so to go on training them, freeze a `copy.deepcopy`. Pass a part of a model
    to freeze only that part. Adapters, routers and all other layers stay as they are. After `shard_experts`, call it on
    all ranks.
    """
    check_model(model)
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("model is wrapped in DistributedDataParallel; freeze a copy.deepcopy of its module")
    layers = named_expert_layers(model)
    layers |= {name: module for name, module in model.named_modules() if isinstance(module, SharedExperts)}
    if not layers:
        raise ValueError(f"model has no experts to freeze; {NO_EXPERTS}")
    given = None if recipe is None else _checked(recipe, [_state(layer) for layer in layers.values()])
    layers = {name: layer for name, layer in layers.items() if not _state(layer).frozen}
    for name, layer in layers.items():  # check all layers before changing any
        _check(name or "model", layer)
        _check_values(name or "model", layer, rounding_of(_state(layer), given))
    # Ids, since holding the masters would keep them all in memory. They are taken while all still exist.
    masters = {layer: [id(each) for each in mlp_of(layer)[:2]] for layer in expert_layers(model)}
    made: dict[object, FrozenWeight] = {}
    for layer in layers.values():
        _freeze(layer, rounding_of(_state(layer), given), masters.get(layer, [(layer, 0), (layer, 1)]), made)
    if given is not None:
        set_recipe(model, given)
    _refuse_saving(model)
    other_libraries.follow(model)
    return model


def rounding_of(state: ExpertState, given: Recipe | None) -> Rounding:
    """Decide how a layer's master weights are quantized when it is frozen with the recipe `given`."""
    if given is not None and given.formats.weights.is_fp4:
        return Rounding(given.formats.weights, given.weight_block_rows)
    own = cast(Recipe, state.config.recipe).formats
    return Rounding(own.weights, own.weight_block_rows) if own.weights.stored == NVFP4 else Rounding()


def _refuse_saving(model: nn.Module) -> None:
    """Make `save_pretrained` raise on each model of transformers in `model` that has frozen experts."""
    for module in model.modules():
        if is_transformers_model(module) and any(state_of(each).frozen for each in expert_layers(module)):
            vars(module)["save_pretrained"] = _refuse_to_save


def refuses_saving(module: nn.Module) -> bool:
    """Tell whether `freeze` has hidden this module's `save_pretrained`. Deleting the attribute brings it back."""
    return vars(module).get("save_pretrained") is _refuse_to_save


def _state(layer: nn.Module) -> ExpertState:
    return layer.state if isinstance(layer, SharedExperts) else state_of(layer)


def _mlp(layer: nn.Module) -> Mlp:
    return layer.mlp() if isinstance(layer, SharedExperts) else mlp_of(layer)


def local_masters(layer: nn.Module) -> tuple[Tensor, Tensor]:
    """View this rank's part of the master weights in an `Mlp`'s shapes."""
    mlp = _mlp(layer)
    return _state(layer).storage.view(Mlp(local_values(mlp.up), local_values(mlp.down)))[:2]


def _checked(recipe: Recipe | str, states: list[ExpertState]) -> Recipe:
    """Return the `Recipe`, or raise if a layer's config refuses it or frozen weights cannot follow it."""
    configs = [replace(state.config, recipe=recipe) for state in states]
    check_frozen_recipe(accepted := cast(Recipe, configs[0].recipe))
    return accepted


def _check(name: str, layer: nn.Module) -> None:
    state, parameters = _state(layer), dict(layer.named_parameters())
    own = SHARED_NAMES if isinstance(layer, SharedExperts) else set(state.names)
    if state.weight_cache is not None or state.gradient_sum is not None:
        raise ValueError(f"{name} is inside reuse_weights or accumulate; freeze it after that block")
    if PEFT_WRAPPED in name.split(".") or parameters.keys() - own - set(state.adapter_names):
        raise ValueError(f"{name} has an adapter, a parametrization or pruning; merge that into the weights first")
    if compat.is_offloaded(layer):
        raise ValueError(f"{name} is offloaded; load the model without offloading")
    if compat.is_managed_by_fsdp(layer):  # FSDP's parameters may be unsharded at this moment
        raise ValueError(f"{name} is sharded by FSDP; load a full state dict into a model that is not, and freeze that")
    check_not_tensor_parallel(name, layer, "freeze")


def _check_values(name: str, layer: nn.Module, rounding: Rounding) -> None:
    """Raise on all ranks if any rank's experts cannot be frozen."""
    down = layer.down_proj  # of shared experts it is a module
    ours = isinstance(down, DTensor) and down.placements == PLACEMENTS.get(down.device_mesh.ndim)
    with raising_together(cast(DTensor, down).device_mesh if ours else None):
        for key, parameter in layer.named_parameters():
            if parameter.ndim > 1 and key not in _state(layer).adapter_names:
                check_freezable(f"{name}.{key}", local_values(parameter) if ours else parameter)
        # Only a trial shows whether MXFP4 fits. Keeping its result would hold all layers twice.
        for key, weight in zip(
            _state(layer).names, local_masters(layer) if rounding.format == MXFP4 else (), strict=False
        ):
            try:
                FrozenWeight.of(as_stack(weight), rounding)
            except InexactError as error:
                raise ValueError(f"{name}.{key} cannot be frozen exactly: {error}; use an NVFP4 recipe") from None


def _freeze(layer: nn.Module, rounding: Rounding, masters: Sequence[object], made: dict[object, FrozenWeight]) -> None:
    """Freeze one layer. `masters` identify its two matrices, so that a tied one shares what was `made` before."""
    state, mlp, weights = _state(layer), _mlp(layer), []
    for master, weight in zip(masters, local_masters(layer), strict=True):
        if (key := (master, state.storage, rounding)) not in made:
            made[key] = FrozenWeight.of(as_stack(weight), rounding).as_share_of(mlp.down)
        weights.append(made[key].tied())
    biases = [frozen_copy(bias) for bias in mlp[2:] if bias is not None]
    for name in PROJECTIONS if isinstance(layer, SharedExperts) else state.names:
        delattr(layer, name)
    for name, value in zip(state.names, [*weights, *biases], strict=True):
        setattr(layer, name, value)
    state.frozen = True


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    """Stand in for transformers' `save_pretrained`, whose files would load with random experts.

    Released pickles name this function.
    """
    raise ValueError(CANNOT_SAVE)
