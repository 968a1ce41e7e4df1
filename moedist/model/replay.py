"""Recording a model's routing, and imposing it on a later forward."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from moedist.router.gate import named_gates


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yields a dict that, once the block ends, holds each layer's bitmap [..., L, ⌈E/8⌉] by its name in `model`.

    The bitmap is the choice before any dropping. Several forwards, such as the steps of a generation, are joined along
    the sequence.
    """
    gates, bitmaps = named_gates(model), dict[str, Tensor]()
    if any(gate.tape.recorded is not None for gate in gates.values()):
        raise ValueError("model is being recorded already; end that record_routing block first")
    for gate in gates.values():
        gate.tape.recorded = []
    try:
        yield bitmaps
    finally:
        recorded = {name: gate.tape.recorded for name, gate in gates.items()}
        for gate in gates.values():
            gate.tape.recorded = None
        bitmaps.update({name: torch.cat(parts, -2) for name, parts in recorded.items() if parts})


@contextlib.contextmanager
def replay_routing(model: nn.Module, bitmaps: Mapping[str, Tensor]) -> Iterator[None]:
    """Within this block, each layer of `model` takes its bitmap in place of its own choice.

    Weights come from the present logits, so gradients reach the gate. With activation checkpointing, keep the backward
    inside the block.
    """
    gates = named_gates(model)
    if not isinstance(bitmaps, Mapping):
        raise ValueError(f"bitmaps is a {type(bitmaps).__name__}; it must be a dict, as record_routing gives")
    given = [name for name, bitmap in bitmaps.items() if isinstance(bitmap, Tensor)]
    if set(given) != set(gates):
        raise ValueError(
            f"bitmaps has tensors for {given}; it must have one for each of the layers {list(gates)}. "
            "A layer that did not run is not recorded"
        )
    before = {gate: gate.tape.imposed for gate in gates.values()}
    for name, gate in gates.items():
        gate.tape.imposed = bitmaps[name]
    try:
        yield
    finally:
        for gate, imposed in before.items():
            gate.tape.imposed = imposed
