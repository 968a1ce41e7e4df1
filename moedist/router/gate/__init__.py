"""moedist's own router: the `Gate` module, its autograd function and its GEMMs."""

from moedist.router.gate.module import Gate, has_gate, named_gates

__all__ = ["Gate", "has_gate", "named_gates"]  # released pickles also look for `Gate` here
