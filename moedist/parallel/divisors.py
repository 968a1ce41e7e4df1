"""Whether the experts' gradients are divided by the same number as the others', checked before an optimizer's step."""

import itertools
from collections.abc import Iterable

from torch import Tensor
from torch.distributed.tensor import DTensor

from moedist.experts.state import expert_parameters
from moedist.layer import LIVE_LAYERS


def check_divisors(held: set[Tensor]) -> None:
    """Raise if FSDP and the experts average over different numbers of ranks, which a forward cannot detect.

    Experts that are sharded over a slice of a mesh need a `fully_shard` of their own.
    """
    for block in LIVE_LAYERS:
        if len(_mesh_sizes(block.parameters())) < 2:  # the usual case, and this runs at every step
            continue
        shards = set(expert_parameters(block))
        trained = _mesh_sizes(shard for shard in shards & held if shard.grad is not None)
        for dense, experts in itertools.product(_mesh_sizes(set(block.parameters()) - shards), trained):
            if dense != experts:
                raise ValueError(
                    f"FSDP averages over {dense} ranks, and the experts over {experts}; give shard_experts a "
                    "(replicas, experts) mesh of all FSDP's ranks, or fully_shard the experts over the replicas"
                )


def _mesh_sizes(parameters: Iterable[Tensor]) -> set[int]:
    return {parameter.device_mesh.size() for parameter in parameters if isinstance(parameter, DTensor)}
