"""Making TRL's reference model round as the policy does. Otherwise even an untrained policy would diverge from it.

TRL loads the reference with transformers, and its GRPO takes none from the caller.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import transformers
from torch import nn

from moedist.comm.agreement import of_all_ranks
from moedist.experts.state import ATTRIBUTE, expert_layers, state_of
from moedist.hf import compat
from moedist.hf.adapters.files import without_wrappers
from moedist.hf.adapters.parts import base_of, plain_modules
from moedist.hf.conversion import convert_modules
from moedist.hf.registry import in_registry
from moedist.hf.selection import named_recipe
from moedist.model.freezing import freeze
from moedist.model.switch import set_recipe
from moedist.parallel import shard_experts
from moedist.parallel.frameworks import mesh_of
from moedist.runtime.shards import local_values

FOLLOWS = "_moedist_follows_policy"  # set on a reference whose recipes the caller did not choose
# The modules of TRL whose trainers load no model but the reference once they have their policy.
LOADERS = [f"trl.trainer.{method}_trainer" for method in ("dpo", "grpo", "kto", "rloo")]


def is_from_trl(kind: type, before: type = object) -> bool:
    """Tell whether one of TRL's classes comes `before` this base in the class's method resolution order."""
    return any(each.__module__.startswith("trl.") for each in kind.__mro__[: kind.__mro__.index(before)])


class _Watched:
    """An attribute of every `Trainer`. In TRL's, if the model has our experts, new values pass through `function`.

    Other trainers are left alone, since their `ref_model` may be a teacher, which must stay unquantized.
    """

    def __init__(self, name: str, function: Callable[[Any, Any], Any]):
        self.name, self.function = name, function

    def __get__(self, trainer: Any, _: type | None = None) -> Any:
        if trainer is None or self.name not in vars(trainer):
            raise AttributeError(self.name)
        return vars(trainer)[self.name]

    def __set__(self, trainer: Any, value: Any) -> None:
        policy = getattr(trainer, "model", None)
        ours = (
            value is not None and is_from_trl(type(trainer)) and isinstance(policy, nn.Module) and expert_layers(policy)
        )
        vars(trainer)[self.name] = self.function(policy, value) if ours else value

    def __delete__(self, trainer: Any) -> None:
        self.__get__(trainer)
        del vars(trainer)[self.name]


def install() -> None:
    """Watch the trainers' `ref_model`. TRL's constructors shard and run it, so it is converted as it is assigned."""
    for name, function in (("ref_model", match_reference), (compat.REFERENCE_HASH, _with_recipes)):
        setattr(transformers.Trainer, name, _Watched(name, function))


def match_reference(policy: nn.Module, reference: Any) -> Any:
    """Convert, freeze and shard the reference's experts as the policy's are, in place, and return it.

    One that the caller has converted keeps its recipes. A model of another architecture is left alone.
    """
    if not isinstance(reference, nn.Module):
        return reference
    base = base_of(reference)
    pairs = _pairs(base_of(policy), base)
    if pairs and (not expert_layers(base) or named_recipe(getattr(base, "config", None))):
        _convert(base, {path: pair for path, pair in pairs.items() if not hasattr(pair[1], ATTRIBUTE)})
        vars(base)[FOLLOWS] = True
    for model, layer in (pair for pair in pairs.values() if hasattr(pair[1], ATTRIBUTE)):
        if FOLLOWS in vars(base):
            _follow(model, layer)
        if (mesh := mesh_of(model)) is not None and mesh_of(layer) is None:
            # A layer at a time, so that the device never holds all experts.
            shard_experts(layer.to(next(model.parameters()).device), mesh)
    if pairs and mesh_of(base) is not None:
        base.to(next(policy.parameters()).device)  # which Accelerate leaves out for a model with DTensors
    return reference


def _pairs(policy: nn.Module, reference: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Pair each of the policy's expert layers, which PEFT may have wrapped, with the reference's at its place."""
    are_known = all(isinstance(each, transformers.PreTrainedModel) for each in (policy, reference))
    if not are_known or _architecture(policy) != _architecture(reference):
        return {}
    ours = {without_wrappers(path): each for path, each in plain_modules(policy).items()}
    theirs = plain_modules(reference)
    return {path: (each, theirs[path]) for path, each in ours.items() if hasattr(each, ATTRIBUTE) and path in theirs}


def _architecture(model: Any) -> list[Any]:
    config = model.config.get_text_config()
    return [getattr(config, name, None) for name in ("model_type", "hidden_size", "num_hidden_layers")]


def _convert(reference: nn.Module, pairs: dict[str, tuple[Any, Any]]) -> None:
    configs = {path: state_of(model).config for path, (model, _) in pairs.items()}
    try:
        if others := [path for path, (_, layer) in pairs.items() if not in_registry(layer)]:
            raise ValueError(f"{others[0]} is outside transformers' experts registry")
        for exchange in dict.fromkeys(config.exchange for config in configs.values()):
            recipes = {path: config.recipe for path, config in configs.items() if config.exchange == exchange}
            convert_modules(reference, {path: pairs[path][1] for path in recipes}, recipes, exchange)
    except ValueError as error:
        raise ValueError(
            f"the trainer's reference model cannot get the policy's recipe: {error}. Give the trainer a converted "
            "ref_model, or derive its class from moedist.hf.TrainerMixin, which copies the policy"
        ) from None


def _follow(model: nn.Module, layer: nn.Module) -> None:
    wanted, state = state_of(model), state_of(layer)
    if wanted.frozen and not state.frozen:
        set_recipe(layer, wanted.config.recipe)
        freeze(layer, wanted.recipe if wanted.keeps_recipe else None)
    elif state.recipe != wanted.recipe:
        set_recipe(layer, wanted.recipe)


def _with_recipes(policy: nn.Module, digest: str) -> str:
    """Add the recipes to the hash of the weights, by which TRL caches the reference's log-probabilities on disk."""
    return " ".join([digest, *(repr(state_of(layer).recipe) for layer in expert_layers(policy))])


@contextlib.contextmanager
def copying_policy(trainer: Any) -> Iterator[None]:
    """In this block, TRL's constructors get a copy of the policy for a reference, and can hash sharded models.

    They would load all experts on every rank, and with transformers, which misreads many quantized checkpoints.
    """
    with contextlib.ExitStack() as undo:
        for module in filter(None, map(sys.modules.get, LOADERS)):
            for name, function in (("create_model_from_path", partial(_load, trainer)), ("hash_module", _hash)):
                if name in vars(module):
                    undo.callback(setattr, module, name, original := getattr(module, name))
                    setattr(module, name, partial(function, original))
        yield


def _load(trainer: Any, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    policy = getattr(trainer, "model", None)  # None while the policy itself is loaded
    if policy is None or not expert_layers(policy) or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return load(*args, **kwargs)
    reference = copy.deepcopy(policy)
    compat.forget_trainers(reference)
    vars(reference)[FOLLOWS] = True
    return reference.eval().requires_grad_(False)


def _hash(hash_module: Callable[[Any], str], model: nn.Module) -> str:
    if (mesh := mesh_of(model)) is None:
        return hash_module(model)
    own = {name: local_values(value) for name, value in model.state_dict().items()}
    return "".join(of_all_ranks(hash_module(SimpleNamespace(state_dict=lambda: own)), mesh))
