"""Compiling csrc/ with NVRTC, which needs no GPU and no CUDA toolkit, through a cache on disk."""

import functools
import hashlib
import os
import uuid
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from moedist.runtime.disk import cache_folder, drafting, shipped_folder

CSRC = shipped_folder("csrc")
OPTIONS = ("-std=c++17", "-Xptxas=-v")
DIGEST_BYTES = 32


class Program(NamedTuple):
    """A CUDA kernel to compile: the function `name` in csrc/`name`.cu, with these macros defined."""

    name: str
    macros: tuple[tuple[str, object], ...]

    @property
    def definitions(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.macros]


@functools.cache
def bindings() -> ModuleType:
    try:
        import cuda.bindings.driver
        import cuda.bindings.nvrtc
    except ImportError as error:
        raise RuntimeError(
            "frozen weights on a GPU need an NVIDIA GPU and cuda-bindings, which CUDA builds of torch bring"
        ) from error
    return cuda.bindings


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """Raise if a call of the CUDA bindings failed, and return the value that follows its status, if any."""
    if result[0]:
        raise RuntimeError(f"{doing} failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


def architecture(capability: tuple[int, int]) -> str:
    """Name the compile target. From Hopper on it is the "a" variant, which has all of the GPU's own instructions."""
    return f"sm_{capability[0]}{capability[1]}{'a' if capability[0] >= 9 else ''}"


def is_portable(target: str) -> bool:
    """Whether the target gives only PTX, which the driver compiles for whichever later GPU loads it."""
    return target.startswith("compute_")


def version() -> str:
    return ".".join(map(str, bindings().nvrtc.nvrtcVersion()[1:]))


def target_for(capability: tuple[int, int]) -> str:
    """The GPU's own target, or if this NVRTC is too old to know it, the portable one of the nearest generation."""
    known = checked(bindings().nvrtc.nvrtcGetSupportedArchs(), "asking NVRTC for its targets")
    wanted = 10 * capability[0] + capability[1]
    if wanted in known:
        return architecture(capability)
    return f"compute_{max(number for number in known if number < wanted and number % 10 == 0)}"


def portable_reason(capability: tuple[int, int]) -> str:
    return f"NVRTC {version()} does not know {architecture(capability)}"


def cubin(program: Program, target: str) -> bytes:
    """Return machine code, or a portable target's PTX, from the cache if it is there.

    Processes that miss together all compile, with no lock.
    """
    sources = {path.name: path.read_bytes() for path in sorted(CSRC.glob("*.cu*"))}
    inputs = repr((program, target, OPTIONS, sources, bindings().nvrtc.nvrtcVersion()[1:]))
    path = cache_folder() / f"{program.name}-{target}-{hashlib.sha256(inputs.encode()).hexdigest()[:32]}"
    if (image := _read(path)) is None:
        built = build(program, target)
        image = built.ptx.encode() if is_portable(target) else built.cubin
        _write(path, image)
    return image


class Build(NamedTuple):
    cubin: bytes
    ptx: str  # with its final NUL, which the driver needs
    log: str  # the compiler's log, with register and spill counts


def build(program: Program, target: str) -> Build:
    nvrtc, path = bindings().nvrtc, CSRC / f"{program.name}.cu"
    options = [f"-arch={target}", *OPTIONS, f"-DPORTABLE={is_portable(target):d}", f"-I{CSRC}", *program.definitions]
    handle = checked(nvrtc.nvrtcCreateProgram(path.read_bytes(), path.name.encode(), 0, [], []), "starting NVRTC")

    def fetch(what: str) -> bytes:
        buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size")(handle), f"reading NVRTC's {what}"))
        checked(getattr(nvrtc, f"nvrtcGet{what}")(handle, buffer), f"reading NVRTC's {what}")
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [os.fsencode(option) for option in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {path} with {' '.join(options)} ({status.name}):\n{log}")
        return Build(fetch("CUBIN"), fetch("PTX").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _read(path: Path) -> bytes | None:
    """Read a cached image, or None. The file starts with the image's SHA-256, so a truncated one is compiled again."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    image = stored[DIGEST_BYTES:]
    return image if hashlib.sha256(image).digest() == stored[:DIGEST_BYTES] else None


def _write(path: Path, image: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafting(path, f".{uuid.uuid4().hex}") as draft:
            draft.write_bytes(hashlib.sha256(image).digest() + image)
    except OSError as error:
        message = f"cannot cache kernels in {path.parent} ({error.strerror}); set XDG_CACHE_HOME to a writable folder"
        warnings.warn(message, stacklevel=1)
