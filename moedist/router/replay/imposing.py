"""Imposing a choice of experts on a router that is not ours, while it runs.

Routers differ in how they weigh, but nearly all choose by one `topk` over a token's scores. If that call gives the
imposed experts and their scores, the router's own code makes their weights, by whatever rule it has.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moedist.router.maps import bitmap_to_bytemap, bitmap_to_indices, bytemap_to_indices, indices_to_bitmap
from moedist.router.route import route
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.sizes import cdiv

TOP_K = (torch.topk, Tensor.topk)
MASKED_FILL = (torch.masked_fill, Tensor.masked_fill, Tensor.masked_fill_)
RANKINGS = {"topk", "max", "argmax", "sort", "argsort"}

# Why a choice could not be imposed.
NO_CALL = "its router made no call of torch.topk or moedist.router.route for {k} of its experts"
CHANGED = "its router changed the indices that its top-k gave"
PARTIAL = "the bitmap has rows with fewer than {k} bits but not none, and torch.topk cannot give those"
CHECKPOINTED = "its router is in an activation checkpoint of its own, which must hold the whole block instead"
LIMITED = "an earlier choice, as of groups, changes its router's scores by other means than masked_fill"


class Outline(NamedTuple):
    """What the host must know of a bitmap.

    top_k: the most bits in a row.
    width: the highest expert in any row, plus one.
    has_empty, has_partial: whether a row has no bits, and whether one has some but fewer than `top_k`.
    """

    top_k: int = 0
    width: int = 0
    has_empty: int = False
    has_partial: int = False

    @classmethod
    def of(cls, bitmap: Tensor) -> Self:
        """Find these facts, which makes the host wait for the device."""
        if not bitmap.numel():
            return cls()
        with compat.without_modes():
            chosen = bitmap_to_bytemap(bitmap, 8 * bitmap.shape[-1]).reshape(-1, 8 * bitmap.shape[-1])
            bits, ends = chosen.sum(1), chosen.any(0) * torch.arange(1, chosen.shape[1] + 1, device=bitmap.device)
            facts = bits.max(), ends.max(), (bits == 0).any(), ((bits > 0) & (bits < bits.max())).any()
            return cls(*torch.stack([fact.long() for fact in facts]).tolist())


class Watching(TorchFunctionMode):
    """Notes a router's last `topk`, which may be over more than the experts: some routers can choose to skip them."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, int] | None = None

    @compat.outside_graph  # a router may be compiled by itself
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = self.call(func, args, kwargs or {})
        if func in TOP_K:
            self._last = result[1], _first(args, kwargs or {}).shape[-1]
        return result

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return func(*args, **kwargs)

    def wider_choice(self, routing: Routing) -> Tensor | None:
        """The bitmap of the router's choice, if that was among more than `routing`'s experts."""
        if self._last is None:
            return None
        (index, width), shape = self._last, routing.weights.shape
        fits = width > routing.num_experts and index.shape[-1] == shape[1] and index.numel() == shape.numel()
        return indices_to_bitmap(index.reshape(shape), width) if fits else None


class Imposing(Watching):
    """Within it, each choice of k among a layer's experts gives those of `bitmap`. Then pass the result to `checked`.

    A router that first chooses groups masks the other experts' scores, and may take its weights from what is left. So
    tensors that stem from an earlier choice are followed, and a mask among them spares the imposed experts.
    """

    def __init__(self, bitmap: Tensor, outline: Outline, num_experts: int):
        super().__init__()
        self._given, self._bitmap = bitmap, bitmap.reshape(-1, bitmap.shape[-1])
        self._outline, self._experts = outline, num_experts
        self._checkpoints = len(compat.enclosing_checkpoints()[0])
        self._from_choices: dict[int, Tensor] = {}  # by their `id`
        self._index: tuple[Tensor, int] | None = None  # what the imposed `topk` gave, and its version then
        self._width, self._taken, self._obstacle = num_experts, False, NO_CALL

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        self._taken |= any(each is self._given for each in inputs)  # by a gate that was passed it
        result = None
        if func in TOP_K:
            result = self._top_k(*args, **kwargs)
        elif func in MASKED_FILL:
            result = self._masked_fill(func, *args, **kwargs)
        elif func is route:
            result = self._route(*args, **kwargs)
        if result is None:
            result = func(*args, **kwargs)
            self._follow(func, inputs, result)
        return result

    def _follow(self, func: Any, inputs: list[Tensor], result: Any) -> None:
        outputs = inputs[:1] if result is None else result if isinstance(result, tuple | list) else [result]
        follows = any(id(each) in self._from_choices for each in inputs)
        ranks = getattr(func, "__name__", "") in RANKINGS and bool(inputs) and inputs[0].is_floating_point()
        for output in outputs if follows or ranks else ():
            if isinstance(output, Tensor) and (follows or func in TOP_K or not output.is_floating_point()):
                self._from_choices[id(output)] = output

    def _are_scores(self, scores: Tensor) -> bool:
        """Whether the tensor has a value for each token and expert, and a call on it may be changed."""
        (tokens, size), width = self._bitmap.shape, scores.shape[-1] if scores.ndim else 0
        if width < max(self._experts, self._outline.width) or cdiv(width, 8) != size:
            return False
        if scores.numel() != tokens * width or scores.device != self._bitmap.device:
            return False
        if len(compat.enclosing_checkpoints()[0]) > self._checkpoints:  # it would be repeated without this mode
            self._obstacle = CHECKPOINTED
            return False
        return True

    def _bytemap(self, scores: Tensor) -> Tensor:
        return bitmap_to_bytemap(self._bitmap, scores.shape[-1]).reshape(scores.shape)

    def _top_k(
        self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **out: Any
    ) -> Any:
        if out or k != self._outline.top_k or dim not in (-1, input.ndim - 1) or not self._are_scores(input):
            return None
        if id(input) in self._from_choices:
            self._obstacle = LIMITED
            return None
        scores, chosen = input.detach(), self._bytemap(input)
        own, index = scores.topk(k, -1, largest, sorted).indices, bytemap_to_indices(chosen, k)
        # Where the router agrees it keeps its own order, and so the last bits of its sums.
        keeps_own = chosen.gather(-1, own).all(-1, keepdim=True) | (index[..., -1:] < 0)
        index = index.clamp_min(0)
        index = torch.where(keeps_own, own, index.gather(-1, scores.gather(-1, index).argsort(-1, largest)))
        self._index, self._width, self._taken = (index, compat.version_of(index)), input.shape[-1], True
        self._obstacle = PARTIAL if self._outline.has_partial else CHANGED
        return torch.return_types.topk((input.gather(-1, index), index))

    def _masked_fill(self, fill: Callable[..., Tensor], input: Tensor, mask: Tensor, value: Any) -> Tensor | None:
        if id(mask) not in self._from_choices or id(input) in self._from_choices or not self._are_scores(input):
            return None
        return fill(input, mask & ~self._bytemap(input), value)

    def _route(self, logits: Tensor, top_k: int, config: Any, expert_bias: Any, replay: Any) -> Routing | None:
        if replay is not None or top_k < self._outline.top_k or not self._are_scores(logits):
            return None
        if id(logits) in self._from_choices:
            self._obstacle = LIMITED
            return None
        self._taken, self._obstacle = True, CHANGED
        return route(logits, top_k, config, replay=self._bitmap)

    def checked(self, routing: Routing, name: str, index: object = None, mask: Tensor | None = None) -> Routing:
        """`routing`, in which a token without bits goes nowhere. Raises unless the others have the imposed experts.

        That waits for the device, unless `routing` was made from the very `index` that the imposed `topk` gave.
        """
        if self._outline.width > self._width:
            raise ValueError(
                f"cannot replay the routing of {name}: the bitmap has a bit for expert {self._outline.width - 1}, and "
                f"its router chooses among {self._width}"
            )
        given, version = self._index or (None, 0)
        if given is None or index is not given or compat.version_of(given) != version or self._outline.has_partial:
            with compat.without_modes(), torch.no_grad():
                tokens = has_bits(self._bitmap) if mask is None else has_bits(self._bitmap) & mask.reshape(-1)
                wrong = int((self._differing(routing) & tokens).sum())
            if wrong:
                raise ValueError(
                    f"cannot replay the routing of {name}: {wrong} of its tokens reached other experts than the "
                    f"bitmap's, because {self._obstacle.format(k=self._outline.top_k)}"
                )
        return routing.masked(has_bits(self._bitmap)) if self._outline.has_empty else routing

    def _differing(self, routing: Routing) -> Tensor:
        """The tokens that went elsewhere. A router that took the choice may drop some of it, as by a capacity."""
        arrived, bitmap = routing.bitmap, self._bitmap
        if self._width > self._experts:  # a choice of no expert arrives as some expert with a weight of zero
            index = bitmap_to_indices(arrived, routing.weights.shape[1]).clamp_min(0)
            return (~bitmap_to_bytemap(bitmap, self._width).gather(1, index) & (routing.weights != 0)).any(1)
        if arrived.shape != bitmap.shape:
            return has_bits(bitmap)
        return has_bits(arrived & ~bitmap if self._taken else arrived ^ bitmap)


def has_bits(bitmap: Tensor) -> Tensor:
    return (bitmap != 0).any(-1)


def _first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    return args[0] if args else kwargs["input"]
