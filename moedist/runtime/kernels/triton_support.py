"""What the installed Triton cannot compile for a GPU, found without trying. Triton is imported only if it matters."""

import functools
import subprocess

# For each compute capability, the first version of Triton that uses its FP8 and FP4 matrix instructions. An earlier one
# widens FP8 and MXFP4 to 16 bits, and fails to compile NVFP4.
NARROW_SINCE = {(11, 0): (3, 7), (12, 1): (3, 8)}


def _dotted(numbers: tuple[int, int]) -> str:
    return f"{numbers[0]}.{numbers[1]}"


def narrow_obstacle(capability: tuple[int, int]) -> str | None:
    """Why this Triton cannot use the FP8 and FP4 tensor cores that such a GPU has, or None."""
    if (needed := NARROW_SINCE.get(capability)) is None:
        return None
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) >= needed:
        return None
    return (
        f"FP8 and FP4 instructions on compute capability {_dotted(capability)} need Triton {_dotted(needed)} or later, "
        f"and this is {triton.__version__}"
    )


def require_assembler(capability: tuple[int, int]) -> None:
    """Raise if Triton's ptxas is older than the GPU, so that no kernel can be compiled.

    Every supported ptxas knows the GPUs up to Hopper.
    """
    if capability < (10, 0):
        return
    import triton

    ptxas, target = triton.knobs.nvidia.ptxas_blackwell, f"sm_{capability[0]}{capability[1]}a"
    if subprocess.run([ptxas.path, f"--gpu-name={target}", "--version"], capture_output=True).returncode:
        raise RuntimeError(
            f"Triton {triton.__version__} cannot compile for compute capability {_dotted(capability)}, since its "
            f"ptxas {ptxas.version} does not know {target}; use a later torch with its Triton, or set "
            "TRITON_PTXAS_BLACKWELL_PATH to the ptxas of a later CUDA"
        )


@functools.cache
def check_current_device(index: int) -> None:
    """`require_assembler` for Triton's current device, which has this index."""
    import triton

    if (target := triton.runtime.driver.active.get_current_target()).backend == "cuda":
        require_assembler(divmod(target.arch, 10))
