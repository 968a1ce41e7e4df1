"""Layers, models and batches that every rank, and one process, can make alike."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import moedist
from moedist import BalanceConfig, ExchangeConfig, MoEConfig, Recipe, RouterConfig
from tests.reference import results
from tests.sides import BEST_DEVICE, error

SIZES = (64, 32, 12, 3)
NEAREST = Recipe(matmul="fp8", gradient_rounding="nearest")
# Every kind of parameter and of balancing state. Only these losses are the same however the batch is split.
FULL = MoEConfig(
    *SIZES,
    recipe="bf16",
    router=RouterConfig(score_function="sigmoid", expert_bias=True),
    balance=BalanceConfig(sequence_aux_loss=0.1, z_loss=0.01, bias_update_rate=0.01),
    mlp_bias=True,
    shared_intermediate_size=32,
    shared_expert_gate=True,
)


def grid(replicas=2):
    shape = replicas, dist.get_world_size() // replicas
    return init_device_mesh(BEST_DEVICE.type, shape, mesh_dim_names=("replicas", "experts"))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def problem(recipe, counts, collapsed=False, sizes=SIZES, **options):
    """A bf16 layer, x and dy. If `collapsed`, all tokens choose the first three experts."""
    torch.manual_seed(0)
    layer = moedist.MoE(MoEConfig(*sizes, recipe=recipe, **options)).to(BEST_DEVICE, torch.bfloat16)
    x, dy = (torch.randn(sum(counts), sizes[0]).to(BEST_DEVICE, torch.bfloat16) for _ in range(2))
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):
            parameter.data.copy_(torch.randn(parameter.shape) / 4)
    if collapsed:
        x[:, 0] = 4
        layer.gate.weight.data[:3, 0] = 2
    return layer, x, dy


def sharded_problem(mesh, recipe, counts, *args, exchange=None, **options):
    """The layer sharded, and this rank's part of x and dy. `counts` may be longer than there are ranks."""
    counts = counts[: mesh.size()]
    layer, x, dy = problem(recipe, counts, *args, exchange=ExchangeConfig(**exchange or {}), **options)
    moedist.shard_experts(layer, mesh)
    return layer, x.split(counts)[dist.get_rank()], dy.split(counts)[dist.get_rank()]


def local_results(layer, x, dy):
    return [local(part) for part in results(layer, x, dy)]


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear, self.moe = nn.Linear(64, 64), moedist.MoE(config)

    def forward(self, x):
        return x + self.moe(self.linear(x))


def make_model(seed=0, device=BEST_DEVICE, **changes):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block(replace(FULL, **changes)) for _ in range(2))).to(device)


def batch(number):
    """This rank's sequences of a batch, or without ranks all twelve."""
    x = torch.randn(12, 7, 64, generator=torch.Generator().manual_seed(number)).to(BEST_DEVICE)
    return (x.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else x).requires_grad_()


def loss_of(model, number):
    return model(batch(number)).float().square().mean()


def gradients(model):
    return [whole(parameter.grad).clone() for parameter in model.parameters() if parameter.requires_grad]


def worst(got, want):
    return torch.tensor([error(*pair) for pair in zip(got, want, strict=True)]).max().item()
