"""`Label`: what a checkpoint's configs say of its quantization. The tensors decide a format, and must agree with it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moedist.hf.checkpoint.names import paths_to
from moedist.hf.checkpoint.tensor_files import read_json

MODELOPT_FILE = "hf_quant_config.json"
FOUR_OVER_SIX_KEY = "moedist_four_over_six"  # of config.json: the expert modules whose codes were chosen that way
CONFIG_KEYS = ("quantization_config", "compression_config")  # compressed-tensors once used the second
MX_BLOCK, USUAL_BLOCK = (1, 32), (128, 128)
READABLE = "FP8, NVFP4, MXFP4, compressed-tensors' integers and unquantized weights"


@dataclass(frozen=True)
class Scheme:
    """One way in which a label lets weights be stored.

    format: FP8, NVFP4, MXFP4, or INT and a number of bits. If not `readable`, it is the label's own word.
    block: the rows and columns that share a scale, or None if a whole row or matrix does or the format says.
    needs: the optional parts that such a weight must have, as fields of `Parts`.
    """

    format: str
    block: tuple[int, int] | None = None
    needs: tuple[str, ...] = ()
    readable: bool = True

    def __str__(self) -> str:
        return self.format + (" in blocks of {} × {}".format(*self.block) if self.block else "")


FP8, NVFP4, MXFP4, MXFP8 = Scheme("FP8"), Scheme("NVFP4"), Scheme("MXFP4"), Scheme("FP8", MX_BLOCK)
BLOCK_FP8 = Scheme("FP8", USUAL_BLOCK)
# By `quant_method`. Under "fp8", DeepSeek-V4 and others have experts in MXFP4.
METHODS = {"fp8": [FP8, MXFP4], "mxfp8": [MXFP8], "fbgemm_fp8": [FP8], "mxfp4": [MXFP4]}
# By ModelOpt's `quant_algo`.
ALGORITHMS = dict.fromkeys(["NVFP4", "W4A16_NVFP4"], NVFP4) | {"MXFP8": MXFP8}
ALGORITHMS |= dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"], MXFP4)
ALGORITHMS |= dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN"], FP8)
ALGORITHMS |= dict.fromkeys(["FP8_PB_WO", "FP8_PB", "FP8_BLOCK_SCALES"], BLOCK_FP8)
UNQUANTIZED = ("NONE", "UNQUANTIZED", "NO_QUANT")
# By compressed-tensors' `format`, with what it means in a config without groups.
LAYOUTS = {"nvfp4-pack-quantized": [NVFP4], "mxfp4-pack-quantized": [MXFP4], "mxfp8-quantized": [MXFP8]}
LAYOUTS |= {"float-quantized": [FP8], "int-quantized": [Scheme("INT8")], "naive-quantized": [FP8, Scheme("INT8")]}
LAYOUTS |= {"pack-quantized": [], "mixed-precision": [], "dense": []}


@dataclass
class Label:
    """The schemes that a checkpoint may use. An unquantized checkpoint names none.

    layers, patterns: the schemes that are meant for certain layers, by name or by regular expression.
    simulated: whether scales may lie beside weights that are stored with their full values.
    """

    schemes: list[Scheme] = field(default_factory=list)
    layers: dict[str, list[Scheme]] = field(default_factory=dict)
    patterns: list[tuple[re.Pattern[str], Scheme]] = field(default_factory=list)
    simulated: bool = False

    def schemes_for(self, name: str) -> list[Scheme]:
        """List the schemes that a weight may have: those that name its layer, if any do, and otherwise all."""
        named = [each for path in paths_to(name) for each in self.layers.get(path, [])]
        named += [scheme for pattern, scheme in self.patterns if pattern.match(name.removesuffix(".weight"))]
        return named or self.schemes

    def add(self, scheme: Scheme, *targets: str) -> None:
        if scheme not in self.schemes:
            self.schemes.append(scheme)
        for target in targets:
            if target.startswith("re:"):
                self.patterns.append((re.compile(target.removeprefix("re:")), scheme))
            else:
                self.layers.setdefault(target, []).append(scheme)


def label_in(folder: Path) -> Label:
    """Read config.json and ModelOpt's file. A requantized checkpoint has both, each for some of its weights."""
    label = Label()
    found = [(folder / "config.json", each) for each in _quantization_configs(read_json(folder / "config.json"))]
    if (folder / MODELOPT_FILE).exists():
        found.append((folder / MODELOPT_FILE, {"quant_method": "modelopt"} | read_json(folder / MODELOPT_FILE)))
    for path, settings in found:
        try:
            _add(label, settings)
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise ValueError(
                f"the quantization settings in {path} are malformed ({error!r}); restore them, or remove them so "
                "that the tensors alone decide"
            ) from None
    return label


def _quantization_configs(config: dict[str, Any]) -> Iterator[Any]:
    for key, value in config.items():
        if key in CONFIG_KEYS and value:
            yield value
        elif isinstance(value, dict):
            yield from _quantization_configs(value)


def _add(label: Label, settings: dict[str, Any]) -> None:
    method = str(settings.get("quant_method", "")).lower()
    settings = settings | (settings.get("quantization") or {})
    if method == "compressed-tensors":
        _add_compressed_tensors(label, settings)
    elif method.startswith("modelopt") or (not method and "quant_algo" in settings):
        _add_modelopt(label, settings)
    elif method in METHODS:
        block = settings.get("weight_block_size")
        for scheme in METHODS[method]:
            label.add(Scheme("FP8", _pair(block)) if block and scheme.format == "FP8" else scheme)
        _add_modelopt(label, {"quant_algo": settings.get("moe_quant_algo")})  # experts that were quantized again
    else:
        label.add(Scheme(method or "a method without a name", readable=False))


def _pair(block: Any) -> tuple[int, int]:
    sizes = tuple(map(int, block.split("x"))) if isinstance(block, str) else tuple(block)
    if len(sizes) != 2 or min(sizes) < 1:
        raise TypeError(f"{block} is no block of rows and columns")
    return sizes[0], sizes[1]


def _add_modelopt(label: Label, settings: dict[str, Any]) -> None:
    def scheme(entry: dict[str, Any]) -> Scheme:
        algorithm = entry["quant_algo"].upper()
        found = ALGORITHMS.get(algorithm, Scheme(f"ModelOpt's {algorithm}", readable=False))
        size = entry.get("group_size")
        return Scheme("FP8", (size, size)) if found == BLOCK_FP8 and size else found

    layers = settings.get("quantized_layers") or {}
    for layer, entry in layers.items():
        if str(entry["quant_algo"]).upper() not in UNQUANTIZED:
            label.add(scheme(entry), layer)
    overall = str(settings.get("quant_algo")).upper()
    if overall == "MIXED_PRECISION":
        for each in [] if layers else ALGORITHMS.values():
            label.add(each)
    elif overall not in UNQUANTIZED:
        label.add(scheme(settings))


def _add_compressed_tensors(label: Label, settings: dict[str, Any]) -> None:
    if settings.get("transform_config"):
        raise ValueError(
            "the checkpoint is quantized by compressed-tensors with transforms, so its weights are not the model's; "
            "load the checkpoint that it was made from"
        )
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    sparse = (settings.get("sparsity_config") or {}).get("format")
    for layout in {settings.get("format"), sparse, *(group.get("format") for group in groups)} - {None, *LAYOUTS}:
        label.add(Scheme(f"compressed-tensors' {layout}", readable=False))
    for scheme in [] if groups else LAYOUTS.get(settings.get("format", ""), []):
        label.add(scheme)
    for group in groups:
        label.add(_group_scheme(group["weights"]), *group.get("targets", ()))
    label.simulated = settings.get("format") == "dense" or settings.get("quantization_status") == "frozen"


def _group_scheme(weights: dict[str, Any]) -> Scheme:
    bits, kind, size = weights.get("num_bits", 8), weights.get("type", "int"), weights.get("group_size") or 0
    block = _pair(weights["block_structure"]) if weights.get("block_structure") else (1, size) if size > 0 else None
    needs: tuple[str, ...] = () if weights.get("symmetric", True) else ("zero_points",)
    if kind == "int":
        return Scheme(f"INT{bits}", block, needs + (("groups",) if weights.get("actorder") in (True, "group") else ()))
    if kind == "float" and bits == 8:
        return Scheme("FP8", block, needs)
    unknown = Scheme(f"compressed-tensors' {bits}-bit {kind} in groups of {size}", readable=False)
    return {("float", 4, 16): NVFP4, ("float", 4, 32): MXFP4}.get((kind, bits, size), unknown)
