"""What `torch.distributed.pipelining` is doing, which only its frames on the call stack show."""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

from moedist.runtime.compat.autograd import _callers


class PipelineCall(NamedTuple):
    """What `torch.distributed.pipelining` is doing with one of its stages.

    infers_shapes: it only learns the shapes. It undoes that pass's changes to buffers, and to nothing else.
    reduces: this backward is the step's last, or half of a split one, which adds to `.grad` behind autograd's back.
    """

    stage: Any
    schedule: Any
    infers_shapes: bool
    reduces: bool

    @property
    def scales_gradients(self) -> bool:
        return getattr(self.schedule, "scale_grads", False)

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule runs any backward in two halves, for the input and for the weights."""
        by_rank = (getattr(self.schedule, "pipeline_order", None) or {}).values()
        halves = any(each and each.computation_type.name == "BACKWARD_WEIGHT" for own in by_rank for each in own)
        return halves and self.stage.dw_builder is None


# torch 2.11's split backward loses hold of an autograd function's node, and adds up its different outputs' gradients.
SPLITS_FUNCTIONS = torch.__version__ >= "2.14"
_INFERRING = {"_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference"}
_STAGE_METHODS = {*_INFERRING, "forward_maybe_with_nosync", "backward_maybe_with_nosync"}


def pipeline_call() -> PipelineCall | None:
    """It looks at all threads, since a GPU's backward has one of its own."""
    if "torch.distributed.pipelining" not in sys.modules:
        return None
    for frame in sys._current_frames().values():
        while frame is not None and frame.f_code.co_name not in _STAGE_METHODS:
            frame = frame.f_back  # type: ignore[assignment]
        if frame is not None and frame.f_globals["__name__"].startswith("torch.distributed.pipelining"):
            return _pipeline_call_in(frame)
    return None


def _pipeline_call_in(frame: FrameType) -> PipelineCall:
    names, stage = frame.f_locals, frame.f_locals["self"]
    steps = (each for each in _callers(frame) if each.f_code.co_name in ("_step_microbatches", "step"))
    schedule = next((each.f_locals.get("self") for each in steps), None)
    reduces = names.get("last_backward", False) or names.get("backward_type") == "weight"
    return PipelineCall(stage, schedule, frame.f_code.co_name in _INFERRING, reduces)
