"""What `torch.distributed.pipelining` is doing, which only its frames on the call stack show."""

import sys
from types import FrameType
from typing import Any, NamedTuple

from moedist.runtime.compat.autograd import callers


class PipelineCall(NamedTuple):
    """What `torch.distributed.pipelining` is doing with one of its stages.

    infers_shapes: it only learns the shapes. It undoes that pass's changes to buffers, and to nothing else.
    reduces: this backward is the step's last, or half of a split one, which adds to `.grad` behind autograd's back.
    """

    stage: Any
    schedule: Any
    infers_shapes: bool
    reduces: bool


PIPELINING = "torch.distributed.pipelining"
_INFERRING = {"_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference"}
_STAGE_METHODS = {*_INFERRING, "forward_maybe_with_nosync", "backward_maybe_with_nosync"}


def pipeline_call() -> PipelineCall | None:
    """Find the running stage, if any. This walks the stacks of all threads, since a GPU's backward has its own."""
    if PIPELINING not in sys.modules:
        return None
    for frame in sys._current_frames().values():
        while frame is not None and frame.f_code.co_name not in _STAGE_METHODS:
            frame = frame.f_back  # type: ignore[assignment]
        if frame is not None and frame.f_globals["__name__"].startswith(PIPELINING):
            return _pipeline_call_in(frame)
    return None


def _pipeline_call_in(frame: FrameType) -> PipelineCall:
    names, stage = frame.f_locals, frame.f_locals["self"]
    steps = (each for each in callers(frame) if each.f_code.co_name in ("_step_microbatches", "step"))
    schedule = next((each.f_locals.get("self") for each in steps), None)
    reduces = names.get("last_backward", False) or names.get("backward_type") == "weight"
    return PipelineCall(stage, schedule, frame.f_code.co_name in _INFERRING, reduces)
