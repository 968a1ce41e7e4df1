"""`calibrate`: the ranges of the experts' inputs, from which a W4A4 export takes its input scales."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moedist.comm.agreement import of_each_rank
from moedist.experts.activation import functions
from moedist.experts.activation.unfused import Watched, raised_to
from moedist.experts.state import NO_EXPERTS, named_expert_layers, state_of
from moedist.runtime.checks import check_model
from moedist.runtime.compat import outside_graph
from moedist.runtime.wrappers import plain_name, unwrapped

UNSEEN = -1.0  # below every magnitude


class InputRange(NamedTuple):
    """The largest magnitudes that any of a layer's experts got: among its tokens, and after its activation."""

    tokens: float
    hidden: float


@contextlib.contextmanager
def calibrate(model: nn.Module) -> Iterator[dict[str, InputRange]]:
    """Watch the forwards in the block, of a calibration batch or of whole training steps.

    It yields a dict for `save_pretrained`'s `calibration`. At the end of the block, that gets an `InputRange` for the
    name of each expert layer that ran. If the model is sharded, all ranks must enter it, and get the same ranges.
    """
    check_model(model)
    layers = {plain_name(name): each for name, each in named_expert_layers(unwrapped(model, nn.DataParallel)).items()}
    if not layers:
        raise ValueError(f"model has no experts to calibrate; {NO_EXPERTS}")
    if any(isinstance(state_of(layer).unfused, Watched) for layer in layers.values()):
        raise ValueError("model is inside calibrate already; run all batches in one block")
    ranges: dict[str, InputRange] = {}
    with contextlib.ExitStack() as undo:
        watchers = {name: _Watcher(layer, undo) for name, layer in layers.items()}
        yield ranges
    found = {name: watcher.range() for name, watcher in watchers.items()}
    if any(isinstance(each, (DTensor, FSDPModule)) for each in (*model.parameters(), *model.modules())):
        found = _over_all_ranks(found)
    ranges |= {name: each for name, each in found.items() if UNSEEN not in each}


def _in_torch(activation: str, z: torch.Tensor) -> torch.Tensor:
    """Compute an activation in plain torch, because autograd has to differentiate an unfused one."""
    return functions.apply(z, activation)[0].to(z.dtype)


class _Watcher:
    """Keeps the largest magnitudes that a layer's two GEMMs get.

    The fused activation's results never leave its kernel unquantized, so the layer runs an unfused one meanwhile.
    """

    def __init__(self, layer: nn.Module, undo: contextlib.ExitStack):
        state = state_of(layer)
        function = state.unfused or partial(_in_torch, state.config.activation)
        self._tokens = torch.tensor(UNSEEN, dtype=torch.float32)
        self._hidden = Watched(function, self._tokens)
        undo.callback(setattr, state, "unfused", state.unfused)
        undo.enter_context(layer.register_forward_pre_hook(self._see, with_kwargs=True))
        state.unfused = self._hidden

    @outside_graph  # the next replay of a CUDA graph would overwrite the maximum
    def _see(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else kwargs["hidden_states" if "hidden_states" in kwargs else "x"]
        self._tokens = raised_to(self._tokens, x)

    def range(self) -> InputRange:
        """Read both maxima. NaN becomes infinity, which a later maximum over the ranks cannot drop."""
        return InputRange(*(each.nan_to_num(torch.inf, torch.inf).item() for each in (self._tokens, self._hidden.amax)))


def _over_all_ranks(own: dict[str, InputRange]) -> dict[str, InputRange]:
    everyone = of_each_rank(own)
    by_name = {name: [each[name] for each in everyone if name in each] for name in own}
    return {name: InputRange(*map(max, zip(*some, strict=True))) for name, some in by_name.items()}
