"""Activation checkpointing runs a forward twice. The second must repeat the first, and must not be counted again."""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.weak import WeakIdKeyDictionary

from moedist.runtime import compat

ADVICE = {
    "recipe": "call set_recipe and freeze between steps",
    "reuse_weights block": "keep a forward and its backward in the same block",
    "balancing group": "call set_balance_group between steps",
    "routing bias": "call update_balance and load_state_dict after the backward",
    "bitmap from replay_routing": "keep a forward and its backward in the same block, or pass replay= to the layer",
    "parameter": "step the optimizer and load weights after the backward",
}
# This changes which tensors are saved but no result, so a reentrant checkpoint, which builds a new graph, can take it.
SAVED_FORM = "reuse_weights block"


def recomputing() -> bool:
    """Whether a backward is running this code."""
    return compat.backward_id() != -1


def is_extra_forward() -> bool:
    """Whether this forward's tokens are seen another time too, and so must be neither counted nor recorded now."""
    return recomputing() or compat.pipeline_infers_shapes()


def is_extra_backward() -> bool:
    """Whether this backward's forward has had another one, through a retained graph, or was not a real one."""
    node = compat.running_node()
    around = [] if node is None else [_backwards_of(node, add=True)]
    around += map(_backwards_of, compat.enclosing_backwards())
    return any(len(backwards) > 1 for backwards in around) or compat.pipeline_infers_shapes()


def _backwards_of(ctx: object, add: bool = False) -> set[int]:
    """The backwards that have run an autograd function, with the present one if `add`."""
    backwards = vars(ctx).setdefault("moedist_backwards", set())
    if add:
        backwards.add(compat.backward_id())
    return backwards


class ModuleState(NamedTuple):
    """What a forward depends on beside its arguments. A recomputation that finds it changed raises.

    The keys are those of ADVICE. `values` are small, and are compared by value, since DDP rewrites buffers with the
    values that they have. `parameters` count as changed after any in-place operation, as they do for autograd.
    """

    settings: dict[str, str]
    values: dict[str, Tensor | None]
    parameters: list[Tensor]

    def check(self, *owners: object) -> None:
        """In an eager forward, record the state in each checkpoint that starts, and compare it in one that repeats.

        A record belongs to the `owners`, and to the first parameter, which is all that compiled code can know it by.
        """
        if torch.compiler.is_compiling():
            return
        starting, repeating = compat.enclosing_checkpoints()
        if not starting and repeating is None:
            return
        owners += (self.parameters[0],)
        with compat.without_dispatch_modes():
            if repeating is not None:
                self._compare(repeating, owners)
            for checkpoint in starting:
                record = _Record.of(self)
                for owner in owners:
                    _records_of(checkpoint).setdefault(owner, []).append(record)

    def check_in_graph(self, bitmap: Tensor, training: bool) -> Tensor:
        """`check` as an op of a compiled graph, which gives a copy of `bitmap` so that the compiler keeps it.

        Inference is spared that launch.
        """
        if not torch.compiler.is_compiling() or not (training or torch.is_grad_enabled()):
            return bitmap
        text = ";".join([*self.values, *[f"{name}={value}" for name, value in self.settings.items()]])
        return _check_op(bitmap, text, list(self.values.values()), self.parameters)

    def _compare(self, checkpoint: object, owners: Sequence[object]) -> None:
        """A module that ran several times in the checkpoint may be as it was at any of them."""
        _backwards_of(checkpoint, add=True)
        records = _records_of(checkpoint)
        known: list[_Record] = next((records[owner] for owner in owners if owner in records), [])
        changes = [next(record.changes(self, isinstance(checkpoint, FunctionCtx)), "") for record in known]
        if changes and all(changes):
            raise RuntimeError(
                f"activation checkpointing is repeating a forward of a moedist layer, but its {changes[0]} has changed "
                f"since, so the gradients would be wrong; {ADVICE[changes[0]]}"
            )


def _records_of(checkpoint: object) -> WeakIdKeyDictionary:
    if "moedist_records" not in vars(checkpoint):
        vars(checkpoint)["moedist_records"] = WeakIdKeyDictionary()
    return vars(checkpoint)["moedist_records"]


class _Seen(NamedTuple):
    """A tensor as it was. Any copy is on the CPU, so that it takes nothing from a CUDA graph's memory pool."""

    tensor: "weakref.ref[Tensor]"
    version: int
    copy: Tensor | None = None

    @classmethod
    def with_values(cls, tensor: Tensor) -> Self:
        capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        copy = None if capturing else tensor.to("cpu", non_blocking=True, copy=True)
        return cls(weakref.ref(tensor), compat.version_of(tensor), copy)

    def was_written(self, now: Tensor) -> bool:
        return self.tensor() is now and self.version != compat.version_of(now)

    def differs_from(self, now: Tensor) -> bool:
        """Reading a GPU's values is a wait, so that is left for a tensor that has been replaced or written."""
        if self.copy is None:
            return self.was_written(now)
        if now.is_cuda and self.tensor() is now and not self.was_written(now):
            return False
        return not torch.equal(now.cpu(), self.copy)


class _Record(NamedTuple):
    settings: dict[str, str]
    values: dict[str, _Seen | None]
    parameters: list[_Seen]

    @classmethod
    def of(cls, state: ModuleState) -> Self:
        values = {name: None if value is None else _Seen.with_values(value) for name, value in state.values.items()}
        return cls(state.settings, values, [_Seen(weakref.ref(p), compat.version_of(p)) for p in state.parameters])

    def changes(self, now: ModuleState, reentrant: bool) -> Iterator[str]:
        for name, setting in self.settings.items():
            if now.settings.get(name) != setting and not (reentrant and name == SAVED_FORM):
                yield name
        for name, seen in self.values.items():
            value = now.values.get(name)
            if seen is not value and (seen is None or value is None or seen.differs_from(value)):
                yield name
        if any(map(_Seen.was_written, self.parameters, now.parameters)):
            yield "parameter"


@torch.library.custom_op("moedist::check_recomputation", mutates_args=())
def _check_op(bitmap: Tensor, text: str, values: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> Tensor:
    parts = text.split(";")
    settings = dict(part.split("=", 1) for part in parts[len(values) :])
    ModuleState(settings, dict(zip(parts, values, strict=False)), list(parameters)).check()
    return bitmap.clone(memory_format=torch.contiguous_format)


_check_op.register_fake(lambda bitmap, *_: bitmap.new_empty(bitmap.shape))
