"""What is known of Triton beforehand, against what it compiles. Nothing here runs a kernel."""

import pytest

from moedist.runtime import gpu
from moedist.runtime.kernels import triton_support
from tests.processes import python

triton = pytest.importorskip("triton", reason="this torch comes without Triton")


@pytest.mark.slow
@pytest.mark.other_target
@pytest.mark.parametrize("capability", triton_support.NARROW_SINCE, ids="{0[0]}.{0[1]}".format)
def test_a_gemm_takes_the_narrowest_instruction_that_triton_has_or_is_refused_beforehand(capability):
    printed = python("-m", "tests.runtime.blackwell", *map(str, capability))
    if capability == (11, 0) and triton.knobs.nvidia.ptxas_blackwell.version.startswith("12."):
        assert "does not know sm_110a" in printed
    elif triton_support.narrow_obstacle(capability):
        assert "f32.f16.f16.f32" in printed
    else:
        assert ("block_scale" if gpu.NO_GPU._replace(capability=capability).has_fp4 else "f8f6f4") in printed
