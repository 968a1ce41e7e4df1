"""A small comparison of the FP4 kernels with the decode path, for GPUs on which they have never been tested."""

import functools

import torch

from moedist.gemm import block_scaled
from moedist.gemm.decoding import k_grouped_gemm_decoded, m_grouped_gemm_decoded
from moedist.quant import quantize
from moedist.quant.formats import Format
from moedist.runtime.replay.recording import on_real_tensors

ENDS, N, K = (130, 130, 171), 160, 288  # several tiles and steps, none of them whole, and an empty group
LIMIT = 1e-3  # both paths sum the same exact products, in another order


@functools.cache
def native_failure(format: Format, layout: str, device: torch.device) -> str | None:
    """Why the FP4 kernels cannot be trusted here, or None. It waits for the device, and draws no random state."""
    with on_real_tensors():
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            """Draw values of widely varying magnitudes, so that a scale read from the wrong place shows."""
            values = torch.randn(2, *shape, generator=generator, dtype=torch.float32, device="cpu")
            return (values[0] * values[1].exp()).to(device)

        x, dy, ends = draw(ENDS[-1], K), draw(ENDS[-1], N), torch.tensor(ENDS, dtype=torch.int32, device=device)
        outer = "group" if format.has_outer_scale else None
        pack = functools.partial(quantize, format=format.name, layout=layout, outer=outer)
        rows = pack(x, offsets=ends), pack(draw(len(ENDS), N, K))
        columns = pack(dy, offsets=ends, transpose=True), pack(x, offsets=ends, transpose=True)
        epilogue = draw(ENDS[-1]), draw(len(ENDS), N)  # a factor and a bias
        wanted = (
            m_grouped_gemm_decoded(*rows, torch.bfloat16, torch.float32, *epilogue),
            k_grouped_gemm_decoded(*columns, torch.bfloat16, torch.float32),
        )
        try:
            results = (
                block_scaled.m_grouped_gemm_fp4(*rows, torch.float32, *epilogue),
                block_scaled.k_grouped_gemm_fp4(*columns, torch.float32),
            )
        except Exception as error:  # Triton's errors have no common class
            return f"they failed with {type(error).__name__}: {error}"
        errors = torch.stack([(got - want).norm() / want.norm() for got, want in zip(results, wanted, strict=True)])
        worst = errors.max().item()
    return None if worst < LIMIT else f"their result differs from the decode path's by {worst:.2g}"
