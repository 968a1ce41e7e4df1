"""Recording and replaying the routing of a block whose router is not ours. The block is changed only meanwhile."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moedist.layer import MoE
from moedist.model.routers import Block
from moedist.router.replay.imposing import Imposing, Outline, Watching
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.checks import check_tensor
from moedist.runtime.sizes import cdiv

# What `Tape.imposed` is for a block that the bitmaps leave out. It must not run, as a vision tower does not on text.
MISSING = torch.empty(0, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def taping(name: str, block: Block) -> Iterator[None]:
    """Have the block record to its tape, or replay from it, inside this context. Set the tape first."""
    with contextlib.ExitStack() as undo:
        if block.given.listener is None:
            _Taped(name, block).install(undo)
        if isinstance(taped := block.module.forward, _Taped) and block.given.tape.imposed is not None:
            taped.outline()  # now, so that no forward waits for the device
        yield


class _Taped:
    """Stands in for a block's `forward` to record or replay. A hook would not do, since compiled code would miss it."""

    def __init__(self, name: str, block: Block):
        self._name, self._block, self._tape = name or "the model", block, block.given.tape
        self._own = vars(block.module).get("forward")
        self.__wrapped__: Callable[..., Any] = block.module.forward
        self._is_layer = isinstance(block.module, MoE)  # which imposes a bitmap by itself
        self._outline: tuple[Tensor, int, Outline] | None = None
        self._may_be_wider = not self._is_layer
        self._runs = SimpleNamespace(count=None)  # within the holder's present forward
        self._start(None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the block its plain forward."""
        module = self._block.module
        return partial, (type(module).forward, module) if self._own is None else (self._own,)

    def install(self, undo: contextlib.ExitStack) -> None:
        module, _, holder = self._block
        self._block.given.listener = self._arrive
        undo.callback(setattr, self._block.given, "listener", None)
        vars(module)["forward"] = self
        undo.callback(self._restore)
        if holder is not None:
            undo.enter_context(holder.register_forward_pre_hook(partial(_set_count, self._runs, 0)))
            ending = partial(_set_count, self._runs, None)
            undo.enter_context(holder.register_forward_hook(ending, always_call=True))

    def _restore(self) -> None:
        del vars(self._block.module)["forward"]
        if self._own is not None:
            vars(self._block.module)["forward"] = self._own

    def outline(self) -> Outline:
        bitmap, known = self._tape.imposed, self._outline
        assert bitmap is not None
        if known is None or known[0] is not bitmap or known[1] != compat.version_of(bitmap):
            known = self._outline = bitmap, compat.version_of(bitmap), Outline.of(bitmap)
        return known[2]

    def _imposing(self) -> Imposing | None:
        bitmap = self._tape.imposed
        if bitmap is None or bitmap is MISSING or self._is_layer:
            return None
        return Imposing(bitmap, self.outline(), self._block.given.load.num_experts)

    def _start(self, x: Tensor | None) -> None:
        self._shape = None if x is None else x.shape[:-1]
        self._mode: Watching | None = None
        self._routing = contextlib.ExitStack()  # the mode lasts until the experts start, which it would slow

    @compat.outside_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        imposed = self._tape.imposed
        if self._is_layer and imposed is not None and kwargs.get("replay") is None:
            kwargs["replay"] = self._present(imposed)
        self._start(next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None))
        self._mode = self._imposing() or (Watching() if self._may_be_wider else None)
        try:
            with self._routing:
                if self._mode is not None:
                    self._routing.enter_context(self._mode)
                return self.__wrapped__(*args, **kwargs)
        finally:
            self._start(None)

    def _present(self, bitmap: Tensor) -> Tensor:
        if bitmap is MISSING:
            raise ValueError(f"bitmaps has no tensor for {self._name}; it must have one for each layer that runs")
        return bitmap

    @compat.outside_graph
    def _arrive(self, x: Tensor, routing: Routing, index: object) -> Routing:
        self._routing.close()
        mode, self._mode = self._mode, None
        self._count_run()
        tokens, imposed = routing.bitmap.shape[0], self._tape.imposed
        shape = self._shape if self._shape is not None and self._shape.numel() == tokens else x.shape[:-1]
        if imposed is not None and not self._is_layer:
            size = max(self._present(imposed).shape[-1], cdiv(routing.num_experts, 8))
            leading = (tokens,) if imposed.ndim == 2 else shape
            check_tensor(f"the bitmap to replay in {self._name}", imposed, torch.uint8, (*leading, size), x.device)
            imposing = mode if isinstance(mode, Imposing) else self._imposing()
            assert imposing is not None
            routing = imposing.checked(routing, self._name, index)
        if self._tape.recorded is not None:
            with compat.without_dispatch_modes():
                bitmap = self._choice(routing, mode)
                self._tape.record(bitmap.reshape(*shape, bitmap.shape[1]))
        return routing

    def _choice(self, routing: Routing, mode: Watching | None) -> Tensor:
        wider = None if mode is None else mode.wider_choice(routing)
        self._may_be_wider = wider is not None  # so that most models' generation is watched for one step only
        if wider is None:
            return routing.bitmap
        return wider if self._tape.imposed is None else self._tape.imposed.reshape(wider.shape)

    def _count_run(self) -> None:
        if self._runs.count:
            raise ValueError(
                f"cannot record or replay the routing of {self._name}: it runs more than once in a forward of its "
                f"{type(self._block.holder).__name__}, and a bitmap holds one choice for each token"
            )
        if self._runs.count is not None:
            self._runs.count = 1


def _set_count(runs: SimpleNamespace, count: int | None, *_: Any) -> None:
    runs.count = count
