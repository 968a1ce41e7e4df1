"""Writing tokens into their rows on the wire, quantized on the way."""

from torch import Tensor

from moedist.comm.layout import Packed
from moedist.quant.formats import Format
from moedist.quant.outputs import Outputs
from moedist.quant.qtensor import fields_of
from moedist.quant.rows import quantize_rows
from moedist.runtime.kernels import with_kernel

Run = tuple[int, int]  # the first of some consecutive tokens, and their number


@with_kernel(lambda *_: None)
def pack_rows(
    out: Packed, x: Tensor, bitmap: Tensor | None, weights: Tensor | None, position: Tensor | None, run: Run,
    seed: Tensor | None,
) -> None:  # fmt: skip
    """Write each token t of `run`, with its bitmap and weights, to the rows `position[t]` of `out` that are not −1.

    Without `position` it goes to row t. All tensors are contiguous. A `seed` makes the rounding stochastic, with the
    bits that `quantize_rows` would draw for all of x.
    """
    form, tokens = out.layout.form, slice(run[0], sum(run))
    rows = quantize_rows(x, Outputs("plain", None, form), seed=seed).packed if isinstance(form, Format) else x
    packed = Packed(out.data.new_zeros(run[1], out.data.shape[1]), out.layout)
    fields = [*fields_of(packed.rows), packed.bitmap, packed.weights]
    for field, values in zip(fields, [*fields_of(rows), bitmap, weights], strict=True):
        if values is not None:
            field.copy_(values[tokens])
    if position is None:
        out.data[tokens] = packed.data
        return
    for slot in position[tokens].T:
        out.data[slot[slot >= 0]] = packed.data[slot >= 0]
