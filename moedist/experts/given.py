"""`GivenRouting`: statistics and replay for experts whose router is not ours."""

from collections.abc import Callable

import torch
from torch import Tensor

from moedist.router.balance.load import Load
from moedist.router.replay.tape import Tape
from moedist.router.routing import Routing


class GivenRouting:
    """The counts and the tape that a `Gate` would keep. The experts keep them, since they see any router's choice.

    listener: inside `record_routing` and `replay_routing`, it takes the tokens, their routing, and the indices that
        this was made from, and gives the routing to use.
    """

    def __init__(self, load: Load):
        self.load, self.tape = load, Tape()
        self.listener: Callable[[Tensor, Routing, object], Routing] | None = None

    def __reduce__(self) -> tuple[type, tuple[Load]]:
        return GivenRouting, (self.load,)

    def take(self, x: Tensor, routing: Routing, index: object, training: bool) -> tuple[Tensor, Routing]:
        if self.listener is not None:
            routing = self.listener(x, routing, index)
        return self.load.count(x, routing) if training and torch.is_grad_enabled() else (x, routing)
