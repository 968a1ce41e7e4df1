"""The experts as the compiler traces them: a module's state turned into arguments that a graph can hold."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.config import ExchangeConfig
from moedist.experts.backends.choice import choose_backend
from moedist.experts.divisor import COMPILED_GROUPS, divisor_of
from moedist.experts.function import Gradients, Run, apply_eager, dtype_for, sources_of
from moedist.experts.inputs import SharedFunction
from moedist.experts.replicas import traced_local_part
from moedist.experts.state import ExpertState
from moedist.experts.weights import Mlp
from moedist.recipe import Recipe
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.stage import in_graph

apply_outside_graph = compat.outside_graph(apply_eager)


def breaks_graph(module: nn.Module, state: ExpertState, down: Tensor) -> bool:
    """Whether the graph that is being built cannot hold these experts.

    Caches, sums and adapters are a module's state, an op takes no function, and the exchange has sizes that depend on
    the data. With `fullgraph=True`, a layer in `accumulate` gives each micro-batch's gradient as it would outside.
    """
    from moedist.runtime.graph_entry import may_break_graph, takes_sizes_from_data

    stateful = state.weight_cache is not None if state.gradient_sum is None else may_break_graph()
    stateful = stateful or state.adapters(module) is not None
    if stateful or state.unfused is not None:
        return True
    if not isinstance(down, DTensor):
        return False
    mesh = down.device_mesh
    replicas = mesh.ndim == 2 and mesh.size(0) > 1
    return not takes_sizes_from_data(replicas or state.config.exchange.max_rows is not None)


def apply_compiled(
    module: nn.Module, state: ExpertState, mlp: Mlp, x: Tensor, routing: Routing, shared: SharedFunction | None,
    sharing: tuple[int, ...] = (),
) -> Tensor:  # fmt: skip
    """`apply_eager` in a graph, or at a graph break if no graph can hold it."""
    if breaks_graph(module, state, mlp.down):
        return apply_outside_graph(module, state, mlp, x, routing, shared, sharing)
    config, group, ranks, checkpointed = state.config, "", 1, False
    if isinstance(mlp.down, DTensor):
        from moedist.runtime.graph_entry import joins_checkpoint

        mesh, checkpointed = mlp.down.device_mesh, joins_checkpoint("another MoE layer")
        group, ranks = mesh.get_group(mesh.ndim - 1).group_name, mesh.size()
        mlp = Mlp(*[traced_local_part(each) if isinstance(each, DTensor) else each for each in mlp])  # type: ignore[arg-type]
    recipe, bitmap = cast(Recipe, config.recipe), state.for_recomputation().check_in_graph(module, routing.bitmap)
    exchange = config.exchange
    y = _experts(
        x, bitmap, routing.weights, *state.storage.view(mlp), recipe._text, config.activation, dtype_for(recipe, x),
        group, float(divisor_of(state, ranks)), exchange.return_bits, exchange.chunks, exchange.max_rows,
        exchange.max_pairs, state.identity.on_device if state.identity else None, checkpointed,
    )  # fmt: skip
    return y if shared is None else y + shared(x)


@in_graph
def _experts(
    x: Tensor, bitmap: Tensor, weights: Tensor, up: Tensor, down: Tensor, up_bias: Tensor | None,
    down_bias: Tensor | None, recipe: str, activation: str, dtype: torch.dtype, group: str = "", divisor: float = 1.0,
    return_bits: int = 16, chunks: int = 1, max_rows: int | None = None, max_pairs: int | None = None,
    layer: Tensor | None = None, checkpointed: bool = False,
) -> Tensor:  # fmt: skip
    """`group` is the name of a `RankShare`'s, `divisor` divides the gradients, and `layer` is an `Identity`'s."""
    parsed, mlp = Recipe._from_text(recipe), Mlp(up, down, up_bias, down_bias)
    peers = compat.process_group_named(group) if group else None
    if group:
        COMPILED_GROUPS.add(group)
    routing = Routing(bitmap, weights, int(down.shape[0]) * (1 if peers is None else peers.size()))
    # After a graph break, `dynamic=True` makes symbols of these.
    rows, pairs = (None if budget is None else int(budget) for budget in (max_rows, max_pairs))
    options = ExchangeConfig(return_bits=int(return_bits), chunks=int(chunks), max_rows=rows, max_pairs=pairs)
    run = Run(
        choose_backend(parsed, activation, x.device, dtype),
        x,
        routing,
        mlp,
        lambda _: sources_of(mlp),
        Gradients(1 / float(divisor)),
    )
    return run.start(peers, parsed, options, 0 if layer is None else layer, checkpointed)()
