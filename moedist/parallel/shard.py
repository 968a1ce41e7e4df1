"""`shard_experts`, and accumulating gradients on a mesh with replicas."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from moedist.comm.agreement import check_agreement, flat_terms, of_all_ranks
from moedist.experts.divisor import SURROUNDINGS, Surroundings
from moedist.experts.identity import identify
from moedist.experts.replicas import PLACEMENTS
from moedist.experts.state import NO_EXPERTS, expert_layers, expert_parameters, named_expert_layers, state_of
from moedist.layer import LIVE_LAYERS, MoE
from moedist.model.other_libraries import PEFT_WRAPPED
from moedist.parallel import ddp, frameworks, optimizers
from moedist.runtime.checks import check_multiple, check_number
from moedist.runtime.token_split import ranks_of


def _terms(layers: list[nn.Module]) -> dict[str, Any]:
    terms: dict[str, Any] = {"the number of expert layers": len(layers)}
    for number, layer in enumerate(layers):
        parameters = {
            name: {key: str(getattr(parameter, key)) for key in ("dtype", "shape", "requires_grad", "is_meta")}
            for name, parameter in layer.named_parameters()
        }
        state = state_of(layer)
        freezing = {"frozen": state.frozen, "keeps_recipe": state.keeps_recipe}
        terms |= flat_terms(asdict(state.config) | freezing | parameters, f"in expert layer {number}, ")
    return terms


def _check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim not in PLACEMENTS:
        raise ValueError(
            f"mesh={mesh!r} must be a DeviceMesh of the shape (experts,) or (replicas, experts), "
            "such as init_device_mesh('cuda', (world_size,))"
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"mesh={mesh!r} does not hold rank {dist.get_rank()}; only its own ranks may call")


def _check_shardable(model: nn.Module, layers: list[nn.Module], mesh: DeviceMesh) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError("model is wrapped in DistributedDataParallel already; call shard_experts first")
    if not layers:
        raise ValueError(f"model has no experts to shard; {NO_EXPERTS}")
    if any(name.endswith(PEFT_WRAPPED) and module in layers for name, module in model.named_modules()):
        raise ValueError("PEFT's adapters on the experts cannot be sharded; leave those to moedist.add_adapters")
    ranks = mesh.shape[-1]
    for layer in layers:
        held = next(layer.parameters())
        check_multiple("num_experts", state_of(layer).config.num_experts, ranks, f"to be sharded over {ranks} ranks")
        if isinstance(held, DTensor):
            raise ValueError("the experts are already sharded; call shard_experts once, and before fully_shard")
        if held.device.type not in (mesh.device_type, "meta"):
            raise ValueError(
                f"the experts are on {held.device} and the mesh on {mesh.device_type}; "
                f"call model.to({mesh.device_type!r}) first"
            )


def _sharded(whole: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    return nn.Parameter(distribute_tensor(whole.detach(), mesh, PLACEMENTS[mesh.ndim]), whole.requires_grad)


def shard_experts(model: nn.Module, mesh: DeviceMesh, gradient_divisor: float | None = None) -> None:
    """Give each rank along the mesh's last dimension an equal run of every layer's experts, in place.

    The mesh is (experts,) or (replicas, experts). Call this on all its ranks, before DDP, FSDP and the optimizer.
    Expert parameters become DTensors of the global shape, with the first rank's values. After backward their gradient
    is that of the sum of the ranks' losses, divided by `gradient_divisor`. That is the number of ranks by default,
    which is what DDP and FSDP give the other parameters. Ranks that share a DTensor of tokens count as one. Frozen
    experts and adapters are sharded alike.
    """
    _check_mesh(mesh)
    layers = expert_layers(model)
    check_agreement(of_all_ranks(_terms(layers) | {"gradient_divisor": gradient_divisor}, mesh))
    if gradient_divisor is not None:
        check_number("gradient_divisor", gradient_divisor)
        if gradient_divisor <= 0:
            raise ValueError(f"gradient_divisor={gradient_divisor!r} must be positive; 1 sums the ranks' gradients")
    _check_shardable(model, layers, mesh)
    sharded = {whole: _sharded(whole, mesh) for whole in expert_parameters(model)}
    for module in nn.ModuleList(layers).modules():  # a frozen layer's are in its `FrozenWeight`s
        for name, whole in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, sharded[whole])
    for layer in layers:
        state_of(layer).gradient_divisor, state_of(layer).ranks = gradient_divisor, ranks_of(mesh)
        SURROUNDINGS[layer] = Surroundings(weakref.ref(model))
    for block in LIVE_LAYERS if gradient_divisor else ():
        if isinstance(block, MoE) and block.config.balance.losses and set(expert_layers(block)) & set(layers):
            block.rescales_balance = True
            block.rescale_balance()  # a compiled graph keeps this factor
    for layer, identity in identify(model, named_expert_layers(model), mesh).items():
        state_of(layer).identity = identity
    ddp.install()
    frameworks.install()
    optimizers.install(list(sharded))


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Backwards in this block leave the experts' gradients unreduced over the replicas, until one runs outside it.

    DDP's own `no_sync` does that already. If `model` holds a `DistributedDataParallel`, this enters that too.
    """
    layers = expert_layers(model)
    if not layers:
        raise ValueError(f"model has no experts whose reduction could wait; {NO_EXPERTS}")
    with contextlib.ExitStack() as scope:
        for reduction in (state_of(layer).reduction for layer in layers):
            scope.callback(setattr, reduction, "deferred", reduction.deferred)
            reduction.deferred = True
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                scope.enter_context(module.no_sync())
        yield
