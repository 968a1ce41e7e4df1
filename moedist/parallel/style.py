"""`TokenParallel`: a `MoE` in a plan of torch's `parallelize_module`."""

from collections.abc import Sequence

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor.parallel import ParallelStyle

from moedist.experts.shared import LinearProjection, Projection
from moedist.layer import MoE
from moedist.runtime.wrappers import plain_name


class TokenParallel(ParallelStyle):
    """Tell a `MoE` that a plain x is this rank's part of a DTensor with these `input_layouts`. So is its result.

    That is `Shard(1)` under sequence parallelism, and `Replicate()` without it. A mesh of several dimensions takes a
    placement for each. Later entries of the plan may give the shared experts' projections to `ColwiseParallel` and
    `RowwiseParallel`.
    """

    def __init__(self, input_layouts: Placement | Sequence[Placement]):
        layouts = tuple(input_layouts) if isinstance(input_layouts, Sequence) else (input_layouts,)
        if not all(isinstance(each, Placement) for each in layouts):
            raise ValueError(f"input_layouts={input_layouts!r} must be placements, such as Shard(1) or Replicate()")
        self.input_layouts = layouts

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        unwrapped = (each for name, each in module.named_modules() if not plain_name(name))
        layer = next((each for each in unwrapped if isinstance(each, MoE)), None)
        if layer is None:
            raise ValueError(f"TokenParallel was given a {type(module).__name__}; it takes a moedist.MoE")
        if len(self.input_layouts) != device_mesh.ndim:
            raise ValueError(
                f"input_layouts={self.input_layouts} must have one placement for each dimension of {device_mesh}"
            )
        layer.token_layout = device_mesh, self.input_layouts
        for part in () if layer.shared_experts is None else layer.shared_experts.modules():
            if type(part) is Projection:
                part.__class__ = LinearProjection
        return module
