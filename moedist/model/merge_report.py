"""`MergeReport`: how much of the adapters' update is left after a merge has rounded it."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

LEAST_GAIN = 0.9  # a merge warns below it


@dataclass(frozen=True)
class Survival:
    """What became of an update U to the weights W, which a merge turned into W + U + error.

    The fields are sums over all values: of W², U², error · U and error².
    """

    base: float = 0.0
    update: float = 0.0
    along: float = 0.0
    error: float = 0.0

    @property
    def size(self) -> float:
        """The update's norm relative to the weights', ‖U‖ / ‖W‖."""
        return math.sqrt(_ratio(self.update, self.base))

    @property
    def gain(self) -> float:
        """⟨merged − W, U⟩ / ‖U‖², which is 1 if all of the update is there or there was none, and 0 if it is lost."""
        return 1 + _ratio(self.along, self.update)

    @property
    def noise(self) -> float:
        """‖merged − W − gain · U‖ / ‖U‖: what rounding has added in all other directions."""
        return math.sqrt(max(0.0, _ratio(self.error, self.update) - (self.gain - 1) ** 2))

    def __repr__(self) -> str:
        return f"update {self.size:.2%} of the weights, gain {self.gain:.3f}, noise {self.noise:.3f}"


def survival_sums(base: Tensor, update: Tensor, merged: Tensor) -> Tensor:
    """Compute the fields of a `Survival` for float32 matrices, as float64 [4]."""
    error = merged - base - update
    pairs = (base, base), (update, update), (error, update), (error, error)
    return torch.stack([(one * other).sum() for one, other in pairs]).double()


class MergeReport(dict[str, Survival]):
    """The `Survival` in each merged layer, by its name. `gain`, `noise` and `size` are those of all layers together."""

    @property
    def total(self) -> Survival:
        return Survival(*map(sum, zip(*(vars(each).values() for each in self.values()), strict=True)))

    @property
    def gain(self) -> float:
        return self.total.gain

    @property
    def noise(self) -> float:
        return self.total.noise

    @property
    def size(self) -> float:
        return self.total.size

    def __repr__(self) -> str:
        rows = [*((name or "model", each) for name, each in self.items()), ("in all", self.total)]
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {each.size:7.2%}  {each.gain:6.3f}  {each.noise:6.3f}" for name, each in rows]
        return "\n".join([f"{'layer':{width}}   update    gain   noise", *lines])

    def warn_of_loss(self, way_out: str) -> None:
        """Warn if rounding has lost much of the update. The warning points at the line that called the merge."""
        if self.gain < LEAST_GAIN:
            warnings.warn(
                f"only {max(0.0, self.gain):.0%} of the adapters' update survives the merge, because rounding takes "
                f"most weights back to where they were; the update is {self.size:.2%} of their norm. {way_out}",
                stacklevel=3,
            )


def _ratio(above: float, below: float) -> float:
    return above / below if below else math.inf if above else 0.0
