"""`Parts`: the tensors that together stand for one quantized weight, under the names that their makers give them."""

import re
from typing import NamedTuple

from moedist.hf.checkpoint.tensor_files import FP8, Files

CODE_DTYPES = (*FP8, "U8", "I8", "I32")
# How the name of each part goes on from the weight's. One that starts with "/" takes the place of a last ".weight".
SPELLINGS = {
    "codes": ("_packed", "_blocks"),
    "scales": (
        "_scale", "_scale_inv", "_scales", "_weight_scale", "_weight_scale_inv", ".scale", "/scale", "/qscale_weight",
    ),
    "outer": ("_scale_2", "_weight_scale_2", ".scale2"),
    "divisor": ("_global_scale", "_weight_global_scale"),
    "zero_points": ("_zero_point", "_weight_zero_point"),
    "groups": ("_g_idx",),
    "shape": ("_shape", ".original_shape"),
}  # fmt: skip
# Static scales of activations and of the KV cache. Training has no use for them, and makes them stale.
ACTIVATION_SCALE = re.compile(
    r"[._]((input|output|activation|q|k|v|kv|prob)_(global_)?(scale(_ub)?|zero_point|amax)|qscale_act|[kv]_bias)$"
)
SHARD = re.compile(r"\.shard_\d+\.weight$")  # a part of a large embedding, whose parts share one scale
ANY_SCALE = re.compile(r"(scale|zero|amax|absmax|g_idx|quant)[^.]*$")


class Parts(NamedTuple):
    """The stored names of a weight's tensors.

    outer, divisor: the outer (global) scale, or its reciprocal.
    groups: the group that each column belongs to, if groups are not runs of columns.
    shape: the weight's shape, as a tensor.
    """

    codes: str
    scales: str | None = None
    outer: str | None = None
    divisor: str | None = None
    zero_points: str | None = None
    groups: str | None = None
    shape: str | None = None

    def names(self) -> list[str]:
        return [name for name in self if name is not None]


def spelled(weight: str, ending: str) -> str:
    return weight + ending if ending[0] != "/" else f"{weight.removesuffix('.weight')}.{ending[1:]}"


def parts_around(files: Files, codes: str) -> tuple[str, Parts]:
    """Return the name that a tensor of codes would have as an unquantized weight, and the parts that lie beside it."""
    weight = next((codes.removesuffix(end) for end in SPELLINGS["codes"] if codes.endswith(end)), codes)
    found = {
        part: next((name for end in endings if (name := spelled(weight, end)) in files), None)
        for part, endings in SPELLINGS.items()
        if part != "codes"
    }
    if found["scales"] is None and (shared := SHARD.sub(".weight_scale", weight)) != weight and shared in files:
        found["scales"] = shared
    return weight, Parts(codes, **found)


def usual_name(files: Files, weight: str, parts: Parts, part: str) -> str:
    """Return the name that a missing part would have, going by the checkpoint's other weights."""
    if part == "outer" and parts.codes.endswith("_packed"):
        part = "divisor"
    if part == "scales" and parts.codes.endswith("_blocks"):
        return f"{weight}_scales"
    kind, names = weight.rpartition(".")[2], files.names()
    others = [name for name in names if name.endswith(kind) and files.dtype(name) in CODE_DTYPES]
    used = (end for end in SPELLINGS[part] if any(spelled(other, end) in files for other in others))
    return spelled(weight, next(used, SPELLINGS[part][0]))
