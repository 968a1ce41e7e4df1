"""How much a sharded step launches."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moedist import Recipe
from moedist.runtime import compat
from tests.parallel.problems import sharded_problem
from tests.ranks import on_ranks
from tests.reference import results
from tests.sides import GPU, kernels, needs_triton


class Launching(TorchDispatchMode):
    """Collects the names of torch's ops that would be launches on a GPU."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.name()
        idle = any(word in name for word in ("empty", "wait_tensor", "_unsafe_view"))
        if not op.is_view and not idle and isinstance(result, torch.Tensor) and result.numel():
            self.names.append(name)
        return result


@contextlib.contextmanager
def launches():
    """The list that this gives holds the name of each kernel, copy and transfer, once the block has ended."""
    if GPU:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            yield (names := [])
            torch.cuda.synchronize()
        on_device = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
        names += [event.name for event in on_device if not event.is_user_annotation]
        return
    from moedist.runtime.kernels.launch import Kernel

    names, launch = ["the counts' copy to the host"] * 2, Kernel.launch

    def counted(kernel, *args, **options):
        names.append(kernel.jit.fn.__name__)
        with compat.without_dispatch_modes():
            launch(kernel, *args, **options)

    with mock.patch.object(Kernel, "launch", counted), Launching(names):
        yield names


def launches_of_a_step(mesh):
    import tests.conftest  # noqa: F401 (it repairs the interpreter)

    steps = []
    for recipe in (Recipe(matmul="fp8"), "bf16"):
        step = sharded_problem(mesh, recipe, [9, 5], sizes=(64, 32, 4, 2))
        results(*step)
        with contextlib.nullcontext() if GPU else kernels(), launches() as names:
            results(*step)
        steps.append(names)
    return steps


@needs_triton
@pytest.mark.slow
def test_a_sharded_step_with_its_router_has_at_most_sixty_launches_and_joins_nothing():
    for steps in on_ranks(2, launches_of_a_step):
        for names in steps:
            assert 25 < len(names) <= 60, names
            assert not any("::cat" in name or "CatArray" in name for name in names), names
