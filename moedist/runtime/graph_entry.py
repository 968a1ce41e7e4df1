"""The compiler's way into `@in_graph` functions. It is a module of its own because it imports the compiler, slowly."""

from typing import Any

import torch

from moedist.runtime.stage import IN_GRAPH


@torch.compiler.allow_in_graph
def call_in_graph(name: str, *args: Any) -> Any:
    return IN_GRAPH[name](*args)
