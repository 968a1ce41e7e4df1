"""What the layer keeps for backward."""

import pytest
import torch

from moedist import Recipe
from tests.reference import make_layer, reference_results, results
from tests.sides import BEST_DEVICE, all_same, errors, same_bytes

HIDDEN, WIDTH, EXPERTS, TOP_K = SIZES = 256, 192, 16, 4


def kept_bytes(layer, tokens):
    """By storage, without x and the parameters, which the caller holds anyway."""
    x = torch.randn(tokens, HIDDEN, device=BEST_DEVICE, dtype=torch.bfloat16, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.untyped_storage()), lambda _: None):
        layer(x)
    given = {tensor.data_ptr() for tensor in (x, *layer.parameters())}
    return sum({storage.data_ptr(): storage.nbytes() for storage in kept if storage.data_ptr() not in given}.values())


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("name", ["nvfp4", "bf16"])
def test_only_the_preactivation_the_four_bit_input_and_the_routing_grow_with_the_tokens(name, bits):
    layer = make_layer(Recipe(name=name, preactivation_bits=bits), BEST_DEVICE, torch.bfloat16, SIZES)
    weights = 3 * EXPERTS * HIDDEN * WIDTH * 4.5 / 8 if name == "nvfp4" else 0
    assert weights <= kept_bytes(layer, 0) < weights + 1000
    routing = 4 * EXPERTS + EXPERTS // 8 + 4 * TOP_K  # logits, bitmap and weights
    least = TOP_K * 2 * WIDTH * bits // 8 + (HIDDEN // 2 if name == "nvfp4" else 0) + routing
    for tokens in (50, 500):
        assert least <= (kept_bytes(layer, tokens) - weights) / tokens < 1.1 * least


@pytest.mark.parametrize("name", ["nvfp4", "bf16"])
def test_an_eight_bit_preactivation_changes_only_the_gradients_and_those_a_little(name):
    x, dy = torch.randn(2, 200, HIDDEN, device=BEST_DEVICE)
    runs = []
    for bits in (16, 8):
        torch.manual_seed(0)
        layer = make_layer(Recipe(name=name, preactivation_bits=bits), BEST_DEVICE, sizes=SIZES)
        runs.append(results(layer, x, dy))
    assert same_bytes(runs[0][0], runs[1][0])
    wide, narrow = (errors(run, reference_results(layer, x, dy)) for run in runs)
    assert all(b**2 < a**2 + 2**-8 for a, b in zip(wide, narrow, strict=True))  # e4m3 is within 2⁻⁴


@pytest.mark.parametrize("recipe", ["bf16", Recipe(gradient_rounding="nearest")])
def test_freeing_early_spares_a_retained_graph(recipe):
    layer = make_layer(recipe, BEST_DEVICE)
    loss, parameters = layer(torch.randn(9, 64, device=BEST_DEVICE)).sum(), list(layer.parameters())
    assert all_same(torch.autograd.grad(loss, parameters, retain_graph=True), torch.autograd.grad(loss, parameters))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
