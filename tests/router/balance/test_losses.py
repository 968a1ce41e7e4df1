import pytest
import torch

from moedist.router import route
from moedist.router.balance.losses import LossRule, balancing_losses, losses_backward
from moedist.runtime.nested import flatten
from tests.sides import GPU, WIDTHS, error, kernel_and_reference, within

ALL = LossRule(0.5, 0.3, 0.2, 0.1, "softmax")


def compare(rule, sequences, length, experts, masked=True, global_counts=None):
    logits = 2 * torch.randn(sequences * length, experts)
    mask = torch.rand(len(logits)) < 0.8 if masked else None
    bitmap = route(logits, 3).masked(mask).bitmap
    if masked:
        logits[~mask] = torch.nan
    got, want = kernel_and_reference(balancing_losses, logits, rule, sequences, length, 3, bitmap, mask, global_counts)
    assert within(1e-6, [*got[0], *flatten(got[1])[1]], [*want[0], *flatten(want[1])[1]])
    options = rule.function, rule.z > 0, length, mask, want[1], torch.tensor(3.0)
    assert error(*kernel_and_reference(losses_backward, logits, *options)) < 1e-5


@pytest.mark.parametrize("experts", WIDTHS)
def test_kernels_match_the_references_at_every_tile_shape(experts):
    compare(ALL, 3, 3, experts, global_counts=torch.randint(1, 50, (experts + 1,)))


@pytest.mark.parametrize(
    "rule",
    [
        LossRule(0.5, 0.0, 0.0, 0.0, "softmax"),
        LossRule(0.0, 0.0, 0.2, 0.1, "sqrtsoftplus"),
        LossRule(0.0, 0.0, 0.0, 0.1, "sigmoid"),
        LossRule(0.0, 0.3, 0.0, 0.0, "sigmoid"),
    ],
    ids=["aux", "global and z", "z", "sequence"],
)
def test_any_losses_may_be_off(rule):
    compare(rule, 2, 37, 6, masked=False)


@pytest.mark.parametrize(("sequences", "length"), [(1, 8200), (260, 2)])
def test_long_runs_and_many_sequences(sequences, length):
    compare(ALL, sequences, length, 128 if GPU else 5)
