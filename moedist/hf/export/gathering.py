"""`Pieces`: a model's sharded state dict, gathered for the rank that writes it, one expert layer at a time."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.runtime.wrappers import plain_name

# A piece is an expert layer's name and its unsharded tensors, or None and all the model's other tensors.
Piece = tuple[str | None, dict[str, Tensor]]


class Pieces:
    """Yields the model's tensors outside the experts, and then each expert layer's. All ranks must take every piece.

    It is no generator, because it has to go on after an error in its reader.
    """

    def __init__(self, model: nn.Module, state: dict[str, Tensor], layers: Collection[str], writes: bool):
        self._left: dict[str | None, list[str]] = {None: []} | {layer: [] for layer in layers}
        for name in state:
            owner = name.rpartition(".")[0]
            owners = owner, owner.rpartition(".")[0]  # a frozen weight is a module of its own
            self._left[next((each for each in owners if each in layers), None)].append(name)
        self._state, self._writes = state, writes
        # Gathering would undo a tie, which transformers finds by address.
        parameters = {plain_name(name): each for name, each in model.named_parameters(remove_duplicate=False)}
        first: dict[Tensor, str] = {}
        self._origin = {name: first.setdefault(parameter, name) for name, parameter in parameters.items()}

    def __iter__(self) -> Iterator[Piece]:
        return self

    def __next__(self) -> Piece:
        if not self._left:
            raise StopIteration
        layer = next(iter(self._left))
        whole: dict[str, Tensor] = {}
        for name in self._left.pop(layer):
            value, origin = self._state[name], self._origin.get(name, name)
            if origin in whole:
                value = whole[origin]
            elif isinstance(value, DTensor):
                value = value.full_tensor()
                value = value.to("meta" if not self._writes else "cpu" if layer is None else value.device)
            whole[name] = value
        return layer, whole
