"""Names for the layer's steps in a profiler's trace."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from moedist.runtime import compat
from moedist.runtime.replay.recording import current

P = ParamSpec("P")
R = TypeVar("R")


def profile_range(label: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Show each call as "moedist: `label`". Unlike `record_function`, it costs next to nothing without a profiler."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def labelled(*args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if current.recording is not None:
                with current.recording.labelled(f"moedist: {label}"):
                    return function(*args, **kwargs)
            if not compat.profiler_enabled() or compat.tracing():
                return function(*args, **kwargs)
            with torch.profiler.record_function(f"moedist: {label}"):
                return function(*args, **kwargs)

        return labelled

    return decorate
