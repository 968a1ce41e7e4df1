"""Permute rows into the order of their experts. Rows may have any stride. comm/sums.py sums them back."""

from torch import Tensor

from moedist.runtime.kernels import with_kernel


@with_kernel(lambda rows, source: rows.new_empty(source.shape[0], rows.shape[1]))
def permute(rows: Tensor, source: Tensor) -> Tensor:
    """out[p] = rows[source[p]], or zeros where the source is −1."""
    out, listed = rows.new_zeros(len(source), rows.shape[1]), source >= 0
    out[listed] = rows[source[listed]]
    return out
