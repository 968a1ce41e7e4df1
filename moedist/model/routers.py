"""Finding a model's routers: our gates, and the blocks in which another router feeds our experts."""

from typing import NamedTuple

import torch
from torch import nn

from moedist.experts.given import GivenRouting
from moedist.experts.state import ATTRIBUTE, NO_EXPERTS, expert_layers, named_expert_layers, state_of
from moedist.model.other_libraries import PEFT_WRAPPED, is_transformers_model
from moedist.router.gate import Gate, has_gate, named_gates
from moedist.runtime.wrappers import plain_path

NO_ROUTER = f"model has no router; {NO_EXPERTS}"


class Block(NamedTuple):
    """Experts whose router is not ours.

    module: the module that holds these experts and no others, and so their router. Without one it is the experts.
    holder: the innermost model of transformers around them, if any.
    """

    module: nn.Module
    experts: nn.Module
    holder: nn.Module | None

    @property
    def given(self) -> GivenRouting:
        return state_of(self.experts).given

    @property
    def device(self) -> torch.device:
        return next(self.experts.parameters()).device


def named_blocks(model: nn.Module) -> dict[str, Block]:
    """Find each block whose router is not ours, under the name that it has without wrappers."""
    blocks = {}
    for name, experts in named_expert_layers(model).items():
        path = name.split(".") if name else []
        around = [model.get_submodule(".".join(path[:end])) for end in range(len(path))]
        steps = [at for at, step in enumerate(path) if step != PEFT_WRAPPED and any(plain_path(around[at], [step]))]
        module = experts
        if steps and len(expert_layers(parent := around[steps[-1]])) == 1:
            module, steps = parent, steps[:-1]
        elif steps and any(isinstance(child, Gate) for child in parent.children()):
            continue
        if not has_gate(module):
            holder = next((each for each in reversed(around) if is_transformers_model(each)), None)
            blocks[".".join(path[at] for at in steps)] = Block(module, experts, holder)
    return blocks


def named_routers(model: nn.Module) -> dict[str, Gate | Block]:
    routers: dict[str, Gate | Block] = {**named_gates(model), **named_blocks(model)}
    if not routers:
        raise ValueError(NO_ROUTER)
    return routers


def gates_and_experts(model: nn.Module) -> tuple[list[Gate], list[nn.Module]]:
    """List the gates and the expert layers. This suits a call in every step, since naming them takes far longer."""
    modules = list(model.modules())
    gates = [each for each in modules if isinstance(each, Gate)]
    experts = [each for each in modules if ATTRIBUTE in vars(each)]
    if not gates and not experts:
        raise ValueError(NO_ROUTER)
    return gates, experts
