"""Routing: the fused top-k, its bitmap, and what follows from the bits."""

from moedist.router.route import route
from moedist.router.routing import Routing

__all__ = ["Routing", "route"]
