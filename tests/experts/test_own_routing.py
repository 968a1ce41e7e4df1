import pytest
import torch

from moedist.router import Routing
from tests import reference
from tests.reference import EXACT
from tests.sides import BEST_DEVICE, error

BITS = torch.full((4, 1), 0b101, dtype=torch.uint8)


@pytest.mark.parametrize(("recipe", "limit"), [("bf16", 1e-5), (EXACT, 0.03)])
@pytest.mark.parametrize("pattern", ["duplicates and strays", "one expert", "nowhere"])
def test_matches_the_reference(pattern, recipe, limit):
    experts = reference.make_layer(recipe, BEST_DEVICE).experts
    index = {
        "duplicates and strays": torch.randint(-2, 8, (150, 3)),
        "one expert": torch.full((150, 3), 3),
        "nowhere": torch.full((150, 3), 5),
    }[pattern]
    x, weights, dy = torch.randn(150, 64), torch.rand(150, 3), torch.randn(150, 64)
    weights[::7] = 0
    ours = [t.to(BEST_DEVICE).requires_grad_() for t in (x, weights)] + list(experts.parameters())
    theirs = [t.detach().double().cpu().requires_grad_() for t in ours]
    y = experts(ours[0], index.to(BEST_DEVICE), ours[1])
    want = reference.experts(theirs[0], index, *theirs[1:], quantized=recipe == EXACT)
    assert error(y, want) < limit
    grads = torch.autograd.grad(y, ours, dy.to(BEST_DEVICE))
    for got, wanted in zip(grads, torch.autograd.grad(want, theirs, dy.double()), strict=True):
        assert error(got, wanted) < limit
    assert not grads[1].cpu()[(index < 0) | (index >= 5)].any()


@pytest.mark.parametrize(
    ("index", "weights", "message"),
    [
        (torch.zeros(4, 2).long(), None, "weights None"),
        (torch.zeros(4, 2).long(), torch.ones(4, 3), r"\(4, 2\) and weights \(4, 3\)"),
        (torch.zeros(3, 2).long(), torch.ones(3, 2), "each of the 4 tokens"),
        (torch.zeros(2, 2, 2).long(), torch.ones(2, 2, 2), "leading dimensions"),
        (torch.zeros(4, 2), torch.ones(4, 2), "integer"),
        (Routing(BITS, torch.ones(4, 2), 8), None, "over 8 experts"),
        (Routing(BITS.long(), torch.ones(4, 2), 5), None, r"torch.uint8 \(4, 1\)"),
        (Routing(BITS, torch.ones(3, 2), 5), None, r"torch.float32 \(4, k\)"),
        (Routing(BITS, torch.ones(4, 1), 5), None, "2 bits.*k=1"),
    ],
)
def test_bad_routing(index, weights, message):
    with pytest.raises(ValueError, match=message):
        reference.make_layer("nvfp4").experts(torch.ones(4, 64), index, weights)
