import pytest
import torch

from moedist import router
from tests.sides import BEST_DEVICE, same_bytes


def test_a_worked_example():
    indices = torch.tensor([[9, 2, 9, -1], [10, 99, -5, 10]], dtype=torch.int8, device=BEST_DEVICE)
    bitmap = router.indices_to_bitmap(indices, 10)
    assert bitmap.tolist() == [[0b100, 0b10], [0, 0]]
    assert router.indices_to_bytemap(indices, 10).nonzero().tolist() == [[0, 2], [0, 9]]
    assert router.bitmap_to_indices(bitmap, 3).tolist() == [[2, 9, -1], [-1, -1, -1]]


@pytest.mark.parametrize("shape", [(1,), (5, 8), (2, 3, 33), (0, 9), (2, 2048)])
def test_every_conversion_has_its_inverse(shape, device):
    experts, top_k = shape[-1], min(shape[-1], 5)
    indices = torch.rand(shape, device=device).topk(top_k).indices
    bytemap = torch.zeros(shape, dtype=torch.bool, device=device).scatter(-1, indices, True)
    bitmap = router.bytemap_to_bitmap(bytemap)
    assert same_bytes(router.indices_to_bitmap(indices, experts), bitmap)
    assert same_bytes(router.indices_to_bytemap(indices, experts), bytemap)
    assert same_bytes(router.bitmap_to_bytemap(bitmap, experts), bytemap)
    assert same_bytes(router.bitmap_to_indices(bitmap, top_k), indices.sort().values)
    assert same_bytes(router.bytemap_to_indices(bytemap, top_k), indices.sort().values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: router.bitmap_to_bytemap(torch.ones(2, 2).byte(), 17), r"num_experts=17.*\[..., 3\]"),
        (lambda: router.bitmap_to_bytemap(torch.ones(2, 8).bool(), 8), "torch.bool.*torch.uint8"),
        (lambda: router.bytemap_to_bitmap(torch.ones(2, 8)), "torch.float32.*torch.bool"),
        (lambda: router.indices_to_bitmap(torch.ones(2, 8), 8), "torch.float32.*torch.int64"),
        (lambda: router.indices_to_bitmap([1], 8), "is a list"),
        (lambda: router.bytemap_to_indices(torch.ones(2, 8).bool(), 2), "8 experts.*top_k=2"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
