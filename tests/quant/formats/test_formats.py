"""Device code takes formats, layouts, score functions and activations by name, and knows no others."""

import traceback
from dataclasses import replace

import pytest
import torch

from moedist.config import RouterConfig
from moedist.experts.activation.functions import PARTS
from moedist.experts.activation.plain import activate_all
from moedist.quant.formats import NVFP4
from moedist.quant.formats.layout import LAYOUTS
from moedist.quant.outputs import Outputs
from moedist.quant.quantizer import quantize
from moedist.quant.rows import quantize_rows
from moedist.router.topk import top_k_forward
from tests.sides import kernels


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize_rows(x, Outputs("plain", None, replace(NVFP4, name="nvfp6"))), "format='nvfp6'"),
        (lambda x: quantize_rows(x, Outputs("sideways")), "unknown layout"),
        (lambda x: top_k_forward(x, 2, RouterConfig(score_function="tanh")), "unknown score function"),
        (lambda x: activate_all(x, "mish"), "unknown activation"),
    ],
)
def test_a_name_that_only_the_host_knows_fails_in_the_kernel(call, message, monkeypatch):
    with kernels() as device:  # Triton copies a table at its first use, and would refuse the real one ever after
        quantize_rows(torch.ones(4, 32, device=device), Outputs("blocked"))
    monkeypatch.setitem(LAYOUTS, "sideways", LAYOUTS["blocked"])
    monkeypatch.setitem(PARTS, "mish", 2)
    monkeypatch.setattr("moedist.config.SCORE_FUNCTIONS", ("tanh",))
    with kernels() as device, pytest.raises(Exception) as caught:  # Triton's errors have no common class
        call(torch.ones(4, 32, device=device))
    assert message in "".join(traceback.format_exception(caught.value, limit=0))


def test_a_qtensor_of_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="format='nvfp6'"):
        replace(quantize(torch.ones(4, 32), "nvfp4"), format="nvfp6").dequantize()
