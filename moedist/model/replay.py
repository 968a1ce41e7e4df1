"""Recording a model's routing, and imposing it on a later forward."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from moedist.model.block_tape import MISSING, taping
from moedist.model.routers import Block, named_routers
from moedist.router.gate import Gate
from moedist.router.replay.tape import Tape


def _tapes(routers: Mapping[str, Gate | Block]) -> dict[str, Tape]:
    return {name: each.given.tape if isinstance(each, Block) else each.tape for name, each in routers.items()}


@contextlib.contextmanager
def _taping_blocks(routers: Mapping[str, Gate | Block]) -> Iterator[None]:
    with contextlib.ExitStack() as blocks:
        for name, router in routers.items():
            if isinstance(router, Block):
                blocks.enter_context(taping(name, router))
        yield


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that, once the block ends, holds each layer's bitmap [..., L, ⌈E/8⌉] by its name in `model`.

    The bitmap is the choice before any dropping. Several forwards, such as the steps of a generation, are joined along
    the sequence.
    """
    routers, bitmaps = named_routers(model), dict[str, Tensor]()
    tapes = _tapes(routers)
    if any(tape.recorded is not None for tape in tapes.values()):
        raise ValueError("model is being recorded already; end that record_routing block first")
    for tape in tapes.values():
        tape.recorded = []
    try:
        with _taping_blocks(routers):
            yield bitmaps
    finally:
        recorded = {name: tape.recorded for name, tape in tapes.items()}
        for tape in tapes.values():
            tape.recorded = None
        bitmaps.update({name: torch.cat(parts, -2) for name, parts in recorded.items() if parts})


@contextlib.contextmanager
def replay_routing(model: nn.Module, bitmaps: Mapping[str, Tensor]) -> Iterator[None]:
    """Within this block, each layer of `model` takes its bitmap in place of its own choice.

    Weights come from the present logits, so gradients reach the gate. A router that is not moedist's makes them by its
    own rule, or the forward raises. With activation checkpointing, keep the backward inside the block.
    """
    routers = named_routers(model)
    if not isinstance(bitmaps, Mapping):
        raise ValueError(f"bitmaps is a {type(bitmaps).__name__}; it must be a dict, as record_routing gives")
    given = {name: bitmap for name, bitmap in bitmaps.items() if isinstance(bitmap, Tensor)}
    gates = {name for name, router in routers.items() if isinstance(router, Gate)}
    if not given or not gates <= given.keys() <= routers.keys():
        raise ValueError(
            f"bitmaps has tensors for {list(given)}; it must have one for each of the layers {list(routers)}. "
            "A layer that did not run is not recorded"
        )
    for name in given.keys() - gates:
        if (bitmap := given[name]).dtype != torch.uint8 or bitmap.ndim < 2:
            found = f"{bitmap.dtype} {tuple(bitmap.shape)}"
            raise ValueError(f"bitmaps[{name!r}] is {found}; it must be torch.uint8 [..., L, ⌈E/8⌉]")
    tapes = _tapes(routers)
    before = {tape: tape.imposed for tape in tapes.values()}
    for name, tape in tapes.items():
        tape.imposed = given.get(name, MISSING)
    try:
        with _taping_blocks(routers):
            yield
    finally:
        for tape, imposed in before.items():
            tape.imposed = imposed
