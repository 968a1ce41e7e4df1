"""`Checkpoint`: a folder's weights, under the names and shapes that they would have unquantized."""

import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moedist.hf.export_formats import QUANT_CONFIG_FILE, format_in
from moedist.hf.tensor_files import FLOATS, Files, read_json
from moedist.quant.formats import MXFP4, NVFP4
from moedist.quant.formats.arithmetic import E4M3_NAN, E8M0_NAN
from moedist.quant.qtensor import QTensor

UNUSED = ("input_scale", "input_global_scale", "k_scale", "v_scale", "weight_shape")  # static scales of activations


class Checkpoint:
    def __init__(self, folder: Path):
        if not (folder / "config.json").is_file():
            raise ValueError(f"{folder} has no config.json; it must be a transformers checkpoint")
        config = read_json(folder / "config.json")
        quantization = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
        if (folder / QUANT_CONFIG_FILE).exists():
            quantization = read_json(folder / QUANT_CONFIG_FILE).get("quantization")
        (self.format, self.export), self.files = format_in(quantization), Files(folder)
        self.names: set[str] = set()
        self._quantized: set[str] = set()
        for stored in self.files.names():
            if name := self._quantized_weight_of(stored):
                self._quantized.add(name)
            if name or not (self.format and stored.endswith(UNUSED)):
                self.names.add(name or stored)

    def _quantized_weight_of(self, stored: str) -> str | None:
        if self.format is None:
            return None
        if self.export is None:
            return stored.rpartition("_")[0] if stored.endswith(("_blocks", "_scales")) else None
        format, (layer, _, kind) = self.export, stored.rpartition(".")
        packed = kind == format.codes and (kind != "weight" or self.files.dtype(stored) == "U8")
        return f"{layer}.weight" if packed or kind in (format.scales, format.outer) else None

    def _parts(self, name: str) -> list[str]:
        """The stored names of a quantized weight's codes, its block scales and any outer (global) scale."""
        if (format := self.export) is None:
            return [f"{name}_blocks", f"{name}_scales"]
        return [name.removesuffix("weight") + kind for kind in (format.codes, format.scales, format.outer)]

    def is_quantized(self, name: str) -> bool:
        """Whether a weight is stored in 4 bits. A missing one counts as such, so that the error names its codes."""
        absent = self.export is not None and name not in self.names and name.endswith("weight")
        return absent or name in self._quantized

    def dtype(self) -> torch.dtype:
        """The checkpoint's dtype, taken from its largest unquantized tensor."""
        floats = [name for name in self.files.names() if self.files.dtype(name) in FLOATS]
        largest = max(floats, key=lambda name: math.prod(self.files.shape(name)), default=None)
        return torch.float32 if largest is None else FLOATS[self.files.dtype(largest)]

    def shape(self, name: str) -> tuple[int, ...]:
        """The unquantized shape that the stored tensor suggests. `check` verifies it."""
        if not self.is_quantized(name):
            return self.files.shape(name)
        codes = self.files.shape(self._parts(name)[0])
        if self.export is None and len(codes) == 4:
            return codes[0], codes[2] * MXFP4.block, codes[1]
        return *codes[:-1], 2 * codes[-1]

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise, naming the tensor at fault, unless `read` will give this shape."""
        files = self.files
        if not self.is_quantized(name):
            files.check(name, FLOATS, shape)
        elif self.export is None:  # an MXFP4 stack [E, K, N], stored as its transpose
            codes, scales = self._parts(name)
            blocks = *shape[:-2], shape[-1], shape[-2] // MXFP4.block
            files.check(codes, ["U8"], (*blocks, MXFP4.block // 2))
            files.check(scales, ["U8"], blocks)
        else:
            codes, scales, outer = self._parts(name)
            files.check(codes, ["U8"], (*shape[:-1], shape[-1] // 2))
            files.check(scales, ["F8_E4M3"], (*shape[:-1], shape[-1] // NVFP4.block))
            files.check(outer, FLOATS, (), (1,))

    def check_whole(self, name: str) -> None:
        """Raise unless the parts of a quantized weight agree."""
        if name in self._quantized:
            self.check(name, self.shape(name))

    def read(self, name: str, rows: slice | None = None, device: torch.device | str = "cpu") -> Tensor:
        """Read a tensor that was checked, or `rows` of its first dimension. A quantized one is decoded to float32."""
        if name not in self._quantized:
            return self.files.read(name, rows).to(device)
        parts = self._parts(name)
        codes, scales = (self.files.read(part, rows).view(torch.uint8).to(device) for part in parts[:2])
        if (scales == E8M0_NAN if self.export is None else scales & E4M3_NAN == E4M3_NAN).any():
            raise ValueError(f"{parts[1]} in {self.files.folder} holds NaN")
        packed = partial(QTensor, scales=scales, layout="plain")
        if self.export is None:
            return packed(codes=codes.flatten(-2), outer_scale=None, format=MXFP4.name, outer=None).dequantize().mT
        outer = self.files.read(parts[2]).float().reshape(())
        outer = outer.reciprocal() if self.export.divides else outer
        if not 0 <= outer < torch.inf:
            raise ValueError(f"{parts[2]} in {self.files.folder} gives the scale {outer.item()}; it must be finite")
        return packed(codes=codes, outer_scale=outer.to(device), outer="tensor").dequantize()
