"""Timing kernels on the device, and whole steps on the device and the host."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import triton
from triton.testing import do_bench

ROUNDS = 3
SAMPLES = 10  # steps, for the host's and the busy time


class Times(NamedTuple):
    """One step, in milliseconds.

    wall: its share of a run of calls in a row, which is what a training loop pays.
    host: how long a call takes to return when the GPU starts out idle.
    busy: the sum of its kernels and copies, of which there are `launches`.
    """

    wall: float
    host: float
    busy: float
    launches: int

    def __str__(self) -> str:
        return f"wall {self.wall:6.2f}  host {self.host:5.2f}  busy {self.busy:6.2f} ms  {self.launches:3} launches"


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


def step_times(
    steps: Mapping[str, Callable[[], object]], duration: int = 120, turns: int = ROUNDS, samples: int = SAMPLES
) -> dict[str, Times]:
    """Return median times. Steps take turns of about `duration` milliseconds, to share the GPU's warming."""
    for run in steps.values():
        _wall(run, 2)
    calls = {name: 2 * max(2, round(duration / _wall(run, 4) / 2)) for name, run in steps.items()}
    rounds = [
        {name: (_wall(run, calls[name]), _host(run, samples)) for name, run in steps.items()} for _ in range(turns)
    ]
    medians = {name: map(statistics.median, zip(*(each[name] for each in rounds), strict=True)) for name in steps}
    return {
        name: Times(next(medians[name]), next(medians[name]), *_busy(run, calls[name], samples))
        for name, run in steps.items()
    }


def _wall(run: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / calls


def _host(run: Callable[[], object], samples: int) -> float:
    times = []
    for _ in range(samples):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def _busy(run: Callable[[], object], warming: int, samples: int) -> tuple[float, int]:
    """Return a step's time in kernels and copies, and their number. Earlier steps bring the GPU's clock up first."""
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profiler:
        _wall(run, total := min(warming, 3 * samples) + samples)
    assert profiler.kineto_results is not None  # the raw events, since parsing a model's takes seconds
    events = [each for each in profiler.kineto_results.events() if each.device_type() == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.start_ns())
    launches = round(len(events) / total)
    return sum(event.duration_ns() for event in events[-launches * samples :]) / samples / 1e6, launches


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
