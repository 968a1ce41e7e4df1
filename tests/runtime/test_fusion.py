"""Where two results must have the same bits, it is not left to the compiler which multiplies and adds it fuses."""

import json

import pytest

from tests.processes import python
from tests.sides import needs_triton

# These give their reference's bytes, and so each other's, as for h in the forward and in the backward.
QUANTIZING = {
    "activate_backward_quantized", "activate_quantized", "columns_amax", "decode_columns", "fold_factors", "gather",
    "gather_transposed", "narrow", "outer_scales", "pack_quantized", "quantize_columns", "quantize_rows",
    "quantize_stack",
}  # fmt: skip
REPLAYING = {"top_k_forward", "weigh"}  # a replayed routing has the weights of the recorded one
EXACT = QUANTIZING | REPLAYING


@pytest.mark.slow
@needs_triton
def test_exact_kernels_have_only_the_fused_multiply_adds_that_their_source_states():
    report = json.loads(python("-m", "tests.runtime.fusion", *EXACT, "weights_backward"))
    assert set(report["launched"]) >= EXACT
    differing = {key.split()[0]: key for key, (launched, stated) in report["fused"].items() if launched != stated}
    assert differing.pop("weights_backward")  # which is free to fuse, and shows that the comparison would notice
    assert not differing, "write tl.fma, or launch with enable_fp_fusion=False"
