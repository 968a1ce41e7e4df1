"""Timing on the device."""

import statistics
from collections.abc import Callable, Mapping

import torch
import triton
from triton.testing import do_bench

ROUNDS = 3


def hardware() -> str:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and torch sees none")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}"


def milliseconds(
    steps: Mapping[str, Callable[[], object]], duration: int = 120, turns: int = ROUNDS
) -> dict[str, float]:
    """Return median times, with the L2 cache cleared before each call. Steps take turns, to share the GPU's warming."""
    rounds = [
        {name: do_bench(run, duration // 4, duration, return_mode="median") for name, run in steps.items()}
        for _ in range(turns)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


def copy_rate() -> float:
    """Bytes read and written per second by a device copy."""
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2e3 * source.nbytes / milliseconds({"copy": lambda: target.copy_(source)}, 20)["copy"]


def as_graph(step: Callable[[], object]) -> Callable[[], object]:
    """A replay of `step` from a CUDA graph, which leaves out all Python and launch cost."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
