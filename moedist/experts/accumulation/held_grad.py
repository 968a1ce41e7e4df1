"""`HeldGrad`: what a parameter's `.grad` is while `accumulate` holds the gradient back.

None would let a clip or an optimizer pass over the parameter in silence. This has no storage, and reading it raises.
"""

import functools
import weakref
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moedist.runtime import compat

HELD = (
    "an expert's .grad was used while moedist.accumulate holds it back until the last backward; clip and step after "
    "the block, give accumulate the outermost module, such as DDP's, or give moedist.hf.Trainer accumulate=False"
)
LOST = (
    "an expert's gradient is incomplete, because a moedist.accumulate block ended with an error; "
    "call zero_grad(set_to_none=True) and run all of the step's micro-batches again"
)

_live: "weakref.WeakValueDictionary[int, HeldGrad]" = weakref.WeakValueDictionary()


class HeldGrad(Tensor):
    """A stand-in for `.grad` that can only be added to.

    earlier: what `.grad` was, plus what other uses of the parameter have added since.
    problem: the text of the error that any other use raises.
    """

    earlier: Tensor | None
    problem: str
    __torch_function__ = compat.no_torch_function

    @classmethod
    def put_on(cls, parameter: Tensor) -> Self:
        _guard_optimizers()
        held = compat.wrapper_tensor(cls, parameter.shape, dtype=grad_dtype_of(parameter), device=parameter.device)
        held.earlier, held.problem, parameter.grad = parameter.grad, HELD, held
        _live[id(held)] = held
        return held

    def lose(self) -> None:
        self.earlier, self.problem = None, LOST

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        held = next(each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, HeldGrad))
        if op is not torch.ops.aten.add_.Tensor or held is not args[0] or held.problem is LOST:
            raise RuntimeError(held.problem)
        more = args[1] * (kwargs or {}).get("alpha", 1)
        held.earlier = more if held.earlier is None else held.earlier.add_(more)
        return held

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HeldGrad({self.problem!r})"


def grad_dtype_of(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


@functools.cache
def _guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_step)


def _refuse_step(optimizer: Optimizer, *_: Any) -> None:
    """Raise before the step has changed anything, and before any kernel takes the address of what is not there."""
    for group in optimizer.param_groups if _live else ():
        for parameter in group["params"]:
            if isinstance(parameter.grad, HeldGrad):
                raise RuntimeError(parameter.grad.problem)
