"""Activation checkpointing runs a forward twice. The second must repeat the first, and must not be counted again."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from moedist.runtime import compat
from moedist.runtime.pipelines import infers_shapes
from moedist.runtime.stage import define_op

# What may have changed between a checkpoint's two forwards, and what the error then advises.
ADVICE = {
    "recipe": "call set_recipe and freeze between steps",
    "accumulate or reuse_weights block": "keep a forward and its backward in the same block",
    "use of adapters": "run a forward's backward before switching adapters on or off",
    "balancing group": "call set_balance_group between steps",
    "training mode": "call train and eval between steps",
    "routing bias": "call update_balance and load_state_dict after the backward",
    "bitmap from replay_routing": "keep a forward and its backward in the same block, or pass replay= to the layer",
    "parameter": "step the optimizer and load weights after the backward",
}
# The one change that each kind of checkpoint can take, by whether it is reentrant. A reentrant one builds a new graph,
# and so may save other tensors. The other kind has counted its tokens in the first forward.
HARMLESS = {True: "accumulate or reuse_weights block", False: "training mode"}
SAMPLE_SIZE = 256


def sample_of(tensor: Tensor) -> Tensor:
    """About SAMPLE_SIZE values from all over a tensor. The step is odd, so that it does not stay in a few columns."""
    flat = tensor.flatten()
    return flat[:: flat.shape[0] // SAMPLE_SIZE | 1]


def recomputing() -> bool:
    """Whether a backward is running this code."""
    return compat.backward_id() != -1


def may_be_repeated() -> bool:
    """Whether a `ModuleState` can have anything to check. Asking first spares a plain eager forward building one."""
    return torch.compiler.is_compiling() or compat.may_be_checkpointed()


def is_extra_forward(counted: Tensor | None = None) -> bool:
    """Whether this forward's tokens are seen another time too, and so must be neither counted nor recorded now.

    `counted` is that of `notice_stage`.
    """
    return recomputing() or infers_shapes(counted)


def is_extra_backward() -> bool:
    """Whether this backward must not count its tokens: it repeats one on a retained graph, or only infers shapes."""
    node = compat.running_node()
    around = [] if node is None else [_backwards_of(node, add=True)]
    around += map(_backwards_of, compat.enclosing_backwards())
    return any(len(backwards) > 1 for backwards in around) or infers_shapes()


def _backwards_of(ctx: object, add: bool = False) -> set[int]:
    """The backwards that have run an autograd function, with the present one if `add`."""
    backwards = vars(ctx).setdefault("moedist_backwards", set())
    if add:
        backwards.add(compat.backward_id())
    return backwards


class ModuleState(NamedTuple):
    """What a module's forward depends on beside its arguments and its parameters, under the names of ADVICE.

    A recomputation raises if it finds any of these changed. Tensors are compared by value, since DDP and some hooks
    write them again with the values that they have.
    """

    settings: dict[str, str]
    values: dict[str, Tensor | None]

    def check(self, module: nn.Module) -> None:
        """In an eager forward, record the state in each checkpoint that starts, and compare it in one that repeats."""
        if not torch.compiler.is_compiling() and compat.may_be_checkpointed():
            _check(self, module.parameters(), module)

    def check_in_graph(self, module: nn.Module, bitmap: Tensor) -> Tensor:
        """`check` as an op of a compiled graph, which gives a copy of `bitmap` so that the compiler keeps it.

        Inference is spared that launch.
        """
        if not torch.compiler.is_compiling() or not (module.training or torch.is_grad_enabled()):
            return bitmap
        text = ";".join([*self.values, *[f"{name}={value}" for name, value in self.settings.items()]])
        parameters = [compat.local_tensor(each) for each in module.parameters()]
        return _check_op(bitmap, text, list(self.values.values()), parameters)


def _check(state: ModuleState, parameters: Iterable[Tensor], *owners: object) -> None:
    """Compare the state with its record if a checkpoint is repeating it, and record it for those that are starting.

    A record is filed under the `owners`, and under the first parameter, which is all that compiled code can know it by.
    """
    starting, repeating = compat.enclosing_checkpoints()
    if not starting and repeating is None:
        return
    parameters = list(parameters)
    owners += tuple(parameters[:1])
    with compat.without_dispatch_modes(), torch.no_grad():
        if repeating is not None:
            _backwards_of(repeating, add=True)
            reentrant = isinstance(repeating, FunctionCtx)
            known: list[_Record] = next(filter(None, (_records_of(repeating, owner) for owner in owners)), [])
            changes = [next(record.changes(state, parameters, reentrant), "") for record in known]
            if changes and all(changes):  # a module that ran several times may be as it was at any of them
                raise RuntimeError(
                    f"activation checkpointing is repeating a forward of a moedist layer, but its {changes[0]} has "
                    f"changed since, so the results would be wrong; {ADVICE[changes[0]]}"
                )
        if starting:
            record = _Record(state, parameters)
            for checkpoint, owner in itertools.product(starting, owners):
                _records_of(checkpoint, owner).append(record)


def _records_of(checkpoint: object, owner: object) -> list["_Record"]:
    """The owner's records on this checkpoint. They do not keep it alive, or pass to a later object with its `id`."""
    records = vars(checkpoint).setdefault("moedist_records", {})
    entry = records.get(id(owner))
    if entry is None or entry[0]() is not owner:
        entry = records[id(owner)] = weakref.ref(owner), []
    return entry[1]


class _Seen:
    """A tensor's values, or a sample of them. They go to the CPU, and so take nothing from a CUDA graph's memory."""

    def __init__(self, tensor: Tensor, sampled: bool):
        self._tensor, self._version, self._sampled = weakref.ref(tensor), compat.version_of(tensor), sampled
        capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        self._values = None if capturing else self._read(tensor, non_blocking=True)

    def differs_from(self, now: Tensor) -> bool:
        """Whether the tensor has changed.

        Reading a GPU's values makes the host wait. So they are not read if torch has recorded no write to the tensor,
        or if it is one of the temporary views that FSDP1 puts in a parameter's place.
        """
        same = self._tensor() is now
        written = same and self._version != compat.version_of(now)
        if self._values is None:
            return written
        if now.is_cuda and not written and (same or (self._sampled and not isinstance(now, nn.Parameter))):
            return False
        return not torch.equal(self._read(now, non_blocking=False).view(torch.uint8), self._values.view(torch.uint8))

    def _read(self, tensor: Tensor, non_blocking: bool) -> Tensor:
        local = compat.local_tensor(tensor)
        values = sample_of(local) if self._sampled else local.flatten()
        return values.to("cpu", non_blocking=non_blocking, copy=True, memory_format=torch.contiguous_format)


class _Record:
    """A module as a checkpoint's first forward found it."""

    def __init__(self, state: ModuleState, parameters: Sequence[Tensor]):
        self._settings = state.settings
        self._values = {name: None if value is None else _Seen(value, False) for name, value in state.values.items()}
        self._parameters = [_Seen(parameter, True) for parameter in parameters]

    def changes(self, now: ModuleState, parameters: Sequence[Tensor], reentrant: bool) -> Iterator[str]:
        for name, setting in self._settings.items():
            if now.settings.get(name) != setting and name != HARMLESS[reentrant]:
                yield name
        for name, seen in self._values.items():
            value = now.values.get(name)
            if (seen is None) != (value is None) or (seen and value is not None and seen.differs_from(value)):
                yield name
        if any(map(_Seen.differs_from, self._parameters, parameters)):
            yield "parameter"


def _check_at_run_time(
    bitmap: Tensor, text: str, values: Sequence[Tensor | None], parameters: Sequence[Tensor]
) -> Tensor:
    parts = text.split(";")
    settings = dict(part.split("=", 1) for part in parts[len(values) :])
    _check(ModuleState(settings, dict(zip(parts, values, strict=False))), parameters)
    return bitmap.clone(memory_format=torch.contiguous_format)


_check_op = define_op("check_recomputation", _check_at_run_time, lambda bitmap, *_: bitmap.new_empty(bitmap.shape))
