"""A small comparison of the FP4 kernels with the decode path, for cards on which they have never been tested."""

import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes

from moedist.gemm import native
from moedist.gemm.decoded import multiply_decoded, sum_outer_decoded
from moedist.quant import quantize

ENDS, N, K = (130, 130, 171), 160, 288  # several tiles and steps, none of them whole, and an empty group
LIMIT = 1e-3  # both paths sum the same exact products, in another order


@functools.cache
def native_failure(format: str, layout: str, device: torch.device) -> str | None:
    """Why the FP4 kernels cannot be trusted here, or None. It waits for the device, and draws no random state."""
    with _disable_current_modes():
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            """With a spread of magnitudes, so that a scale read from the wrong place shows."""
            values = torch.randn(2, *shape, generator=generator, dtype=torch.float32, device="cpu")
            return (values[0] * values[1].exp()).to(device)

        x, dy, ends = draw(ENDS[-1], K), draw(ENDS[-1], N), torch.tensor(ENDS, dtype=torch.int32, device=device)
        pack = functools.partial(quantize, format=format, layout=layout, outer="group" if format == "nvfp4" else None)
        rows = pack(x, offsets=ends), pack(draw(len(ENDS), N, K))
        columns = pack(dy, offsets=ends, transpose=True), pack(x, offsets=ends, transpose=True)
        epilogue = draw(ENDS[-1]), draw(len(ENDS), N)  # a factor and a bias
        wanted = (
            multiply_decoded(*rows, torch.bfloat16, torch.float32, *epilogue),
            sum_outer_decoded(*columns, torch.bfloat16, torch.float32),
        )
        try:
            results = (
                native.multiply_codes(*rows, torch.float32, *epilogue),
                native.sum_outer_codes(*columns, torch.float32),
            )
        except Exception as error:  # Triton's errors have no common class
            return f"they failed with {type(error).__name__}: {error}"
        errors = torch.stack([(got - want).norm() / want.norm() for got, want in zip(results, wanted, strict=True)])
        worst = errors.max().item()
    return None if worst < LIMIT else f"their result differs from the decode path's by {worst:.2g}"
