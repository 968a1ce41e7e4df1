"""Deciding a quantized weight's format from the dtypes and shapes of its parts. docs/transformers.md lists them."""

import math

from moedist.hf.checkpoint.labels import MX_BLOCK, USUAL_BLOCK, Scheme
from moedist.hf.checkpoint.parts import Parts, usual_name
from moedist.hf.checkpoint.tensor_files import FLOATS, FP8, Files
from moedist.hf.checkpoint.weights import Fp4Weight, ScaledWeight, Weight, grid_of
from moedist.quant.formats import MXFP4, NVFP4

E8M0 = ("U8", "F8_E8M0")


def quantized_weight(files: Files, name: str, parts: Parts, schemes: list[Scheme]) -> Weight:
    """Decide a weight's format from its parts, and check them against each other and against the label's `schemes`."""
    if parts.scales is None:
        raise files.missing(usual_name(files, name, parts, "scales"))
    dtype = files.dtype(parts.codes)
    if len(files.shape(parts.codes)) < 2:
        raise ValueError(f"{files.describe(parts.codes)}; a quantized weight must be a matrix or a stack of them")
    whole_bytes = files.dtype(parts.scales) in FLOATS and parts.scales.endswith("_scale")  # of INT8, not pairs of FP4
    is_fp4 = dtype == "U8" or (dtype == "I8" and not whole_bytes)
    weight = _fp4(files, name, parts) if is_fp4 else _scaled(files, name, parts, schemes)
    fitting = _with_format(weight.format, schemes, files, parts)
    for part in set.intersection(*(set(scheme.needs) for scheme in fitting)) if fitting else ():
        if getattr(parts, part) is None:
            raise files.missing(usual_name(files, name, parts, part))
    return weight


def _with_format(format: str | None, schemes: list[Scheme], files: Files, parts: Parts) -> list[Scheme]:
    """Pick those of a label's schemes that have this format. Raise if there is a label and none does."""
    fitting = [scheme for scheme in schemes if scheme.format == format]
    if schemes and not fitting:
        raise ValueError(
            f"{files.describe(parts.codes)}, and with {parts.scales} is {format}, but the config says "
            f"{' or '.join(map(str, schemes))}; restore the config that was saved with it, or remove the quantization "
            "settings from config.json and hf_quant_config.json so that the tensors alone decide"
        )
    return fitting


def _misfit(files: Files, parts: Parts, wanted: str) -> ValueError:
    assert parts.scales is not None
    return ValueError(f"{files.describe(parts.codes)} and {files.describe(parts.scales)}, which do not fit; {wanted}")


def _fp4(files: Files, name: str, parts: Parts) -> Fp4Weight:
    assert parts.scales is not None
    codes, scales, outer = files.shape(parts.codes), files.shape(parts.scales), parts.outer or parts.divisor
    format = NVFP4 if outer or files.dtype(parts.scales) == "F8_E4M3" else MXFP4
    if len(codes) == len(scales) + 1:  # gpt-oss gives each block a row of its own
        codes = (*codes[:-2], codes[-2] * codes[-1])
    size = format.block // 2
    plain = len(scales) > 1 and codes == (*scales[:-1], scales[-1] * size)
    turned = len(scales) == 3 and codes == (scales[0], scales[1] * size, scales[2])
    dtypes = E8M0 if format.power_of_two_scales else ("F8_E4M3", "U8")
    if not (plain or turned) or files.dtype(parts.scales) not in dtypes:
        wanted = f"one {' or '.join(dtypes)} scale for every {format.block} values, in rows like those of its codes"
        raise _misfit(files, parts, f"{format.name.upper()} must have {wanted}")
    shape = (codes[0], codes[2], 2 * codes[1]) if turned else (*codes[:-1], 2 * codes[-1])
    if format.has_outer_scale:
        each = [(shape[0], *rest) for rest in ((), (1,), (1, 1), (2,), (2, 1))] if len(shape) == 3 else []
        files.check(outer or usual_name(files, name, parts, "outer"), FLOATS, (), (1,), (1, 1), *each)
    used = Parts(parts.codes, parts.scales, parts.outer, None if parts.outer else parts.divisor, shape=parts.shape)
    return Fp4Weight(files, name, used, shape, format, turned)


def _scaled(files: Files, name: str, parts: Parts, schemes: list[Scheme]) -> ScaledWeight:
    assert parts.scales is not None
    dtype, shape = files.dtype(parts.codes), files.shape(parts.codes)
    bits = None if dtype in FP8 else 8
    if dtype == "I32":
        shape, bits = _unpacked_shape(files, name, parts, schemes)
    elif bits:
        bits = max(_labelled_bits(schemes), default=8)  # narrower codes may also take a byte each
    if files.dtype(parts.scales) not in (*FLOATS, *E8M0):
        raise _misfit(files, parts, "the scales must be floats of 16 bits or more, or powers of two")
    block = _block(files, parts, shape, _with_format(f"INT{bits}" if bits else "FP8", schemes, files, parts))
    if parts.zero_points and files.dtype(parts.zero_points) == "I32":
        rows, columns = grid_of(shape[-2:], block)
        files.check(parts.zero_points, ["I32"], (*shape[:-2], math.ceil(rows * (bits or 8) / 32), columns))
    elif parts.zero_points:
        files.check(parts.zero_points, ("I8", *FP8, *FLOATS), files.shape(parts.scales))
    if parts.groups:
        files.check(parts.groups, ("I32", "I64"), shape[-1:])
    return ScaledWeight(files, name, parts._replace(outer=None, divisor=None), shape, block, bits)


def _labelled_bits(schemes: list[Scheme]) -> list[int]:
    return [bits for bits in range(1, 9) if any(scheme.format == f"INT{bits}" for scheme in schemes)]


def _unpacked_shape(files: Files, name: str, parts: Parts, schemes: list[Scheme]) -> tuple[tuple[int, ...], int]:
    """Find the shape of integers that are packed into 32-bit words along their rows, and the bits of each."""
    words, labelled = files.shape(parts.codes), _labelled_bits(schemes)
    if parts.shape is None and len(labelled) == 1:
        return (*words[:-1], words[-1] * 32 // labelled[0]), labelled[0]
    stored = parts.shape or usual_name(files, name, parts, "shape")
    files.check(stored, ("I32", "I64"), (len(words),))
    shape = tuple(files.read(stored).tolist())
    for bits in (*labelled, 4, 8, 2, 3, 5, 6, 7):
        if words == (*shape[:-1], math.ceil(shape[-1] * bits / 32)):
            return shape, bits
    raise ValueError(f"{files.describe(parts.codes)}, which cannot hold the shape {shape} that {stored} gives")


def _block(files: Files, parts: Parts, shape: tuple[int, ...], schemes: list[Scheme]) -> tuple[int, int]:
    """Find how many rows and columns share a scale. Dividing the two shapes would be wrong if a block is partial."""
    assert parts.scales is not None
    grid, (rows, columns) = files.shape(parts.scales), shape[-2:]
    if math.prod(grid) == 1 and len(grid) < 2:
        return rows, columns
    if grid[: len(shape) - 2] == shape[:-2]:
        grid = grid[len(shape) - 2 :]
    elif math.prod(grid) > 1:
        raise _misfit(files, parts, "a stack must have one scale, or scales for each of its matrices")
    if len(grid) == 4 and grid[1::2] == (1, 1):  # as ModelOpt writes blocks
        grid = grid[::2]
    blocks = [scheme.block for scheme in schemes if scheme.block]
    if grid in ((), (1,)) or (math.prod(grid) == 1 and (not schemes or len(blocks) < len(schemes))):
        return rows, columns
    if grid in ((rows,), (rows, 1)):
        return 1, columns
    if len(shape) == 3 and grid in ((columns,), (1, columns)):  # a stack of [in, out] with a scale for each output
        return rows, 1
    if files.dtype(parts.scales) in E8M0:
        blocks.append(MX_BLOCK)
    elif not schemes and files.dtype(parts.codes) not in FP8 and len(grid) == 2 and columns % grid[1] == 0:
        blocks.append((1, columns // grid[1]))  # compressed-tensors' groups are never partial
    if not any(scheme.block for scheme in schemes):
        blocks.append(USUAL_BLOCK)
    for block in blocks:
        if grid_of((rows, columns), block) == grid:
            return block
    sizes = " or ".join(f"{block[0]} × {block[1]}" for block in blocks)
    raise _misfit(
        files, parts, f"it must have a scale for the matrix, each row or each block of {sizes}, or the config must "
        "give the true size of its blocks",
    )  # fmt: skip
