"""The modules that DDP, compiling, activation checkpointing and FSDP put around a model's own."""

from collections.abc import Iterator

from torch import Tensor, nn

from moedist.runtime import compat


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in compat.WRAPPED_MODULES)


def plain_path(model: nn.Module, path: list[str]) -> Iterator[str]:
    """Yield the names on a path from `model`, without the steps into wrappers. DDP is recognized by its class."""
    for name in path:
        if name not in compat.WRAPPED_MODULES and not isinstance(model, nn.parallel.DistributedDataParallel):
            yield name
        model = model.get_submodule(name)


def unwrapped(model: nn.Module, *others: type[nn.Module]) -> nn.Module:
    """The model inside DDP, `torch.compile` and wrappers of these other classes."""
    while isinstance(model, (nn.parallel.DistributedDataParallel, *others)) or hasattr(model, compat.COMPILED_MODULE):
        (model,) = model.children()
    return model


def plain_parameter_names(model: nn.Module) -> dict[Tensor, str]:
    """Map each parameter to the name that a checkpoint gives it, which is without wrappers."""
    compat.resharded(model)  # after a forward without a backward, FSDP's root holds other parameters
    paths = {parameter: name.split(".") for name, parameter in model.named_parameters()}
    return {parameter: ".".join([*plain_path(model, path[:-1]), path[-1]]) for parameter, path in paths.items()}
