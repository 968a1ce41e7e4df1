"""The lifetime of a transfer's buffers. The meta device stands in for a GPU, and a mock for its process group."""

from unittest import mock

import pytest
import torch

from moedist.comm import wire


@pytest.mark.parametrize(("device", "waited", "waits"), [("cpu", False, 0), ("meta", True, 1), ("meta", False, 1)])
def test_a_gpu_s_stream_waits_once_for_a_transfer_even_if_it_is_dropped(device, waited, waits):
    """On a CPU the host itself would wait, for a peer that may have failed."""
    with mock.patch.object(wire.dist, "all_to_all_single") as start:
        transfer = wire.Transfer(torch.empty(3, 8, device=device), [1, 2], [1, 4], mock.Mock(rank=lambda: 0))
    if waited:
        assert transfer.wait().shape == (5, 8)
    del transfer
    assert start.return_value.wait.call_count == waits
