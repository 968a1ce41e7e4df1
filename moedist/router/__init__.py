"""Routing: the fused top-k, the routing bitmap, the permutation that follows from it, and load balancing."""

from moedist.router.maps import (
    bitmap_to_bytemap,
    bitmap_to_indices,
    bytemap_to_bitmap,
    bytemap_to_indices,
    indices_to_bitmap,
    indices_to_bytemap,
)
from moedist.router.route import route
from moedist.router.routing import Routing
from moedist.router.transformer_engine import (
    RoutingMapFormat,
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)

__all__ = [
    "Routing",
    "RoutingMapFormat",
    "bitmap_to_bytemap",
    "bitmap_to_indices",
    "bytemap_to_bitmap",
    "bytemap_to_indices",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
    "indices_to_bitmap",
    "indices_to_bytemap",
    "route",
]
