"""The kernels of csrc/ on a CPU: built by the C++ compiler, with this folder's stand-ins for threads and for PTX."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from moedist.runtime import driver, nvrtc
from moedist.runtime.gpu import Gpu

H100 = Gpu("H100", (9, 0), 132, 232448)
ENTRY = """
#include "threads.h"
#include "{name}.cu"
extern "C" const char* launch(int width, int height, int threads, int shared, const intptr_t* args) {{
    return run_grid({name}, width, height, threads, shared, args);
}}
"""


@functools.cache
def built(program, arch):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    with tempfile.TemporaryDirectory() as folder:
        for source in (nvrtc.CSRC, Path(__file__).parent):
            shutil.copytree(source, folder, dirs_exist_ok=True)
        Path(folder, "entry.cpp").write_text(ENTRY.format(name=program.name))
        options = "-std=c++20", "-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-shared", "-fPIC"
        command = "g++", *options, f"-D__CUDA_ARCH__={arch}", *program.definitions, "entry.cpp", "-o", "kernel.so"
        subprocess.run(command, cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    library.launch.restype = ctypes.c_char_p
    return library


def launch(program, grid, threads, shared_bytes, *args, arch=900):
    values = [arg if isinstance(arg, int) else 0 if arg is None else arg.data_ptr() for arg in args]
    failure = built(program, arch).launch(*grid, threads, shared_bytes, (ctypes.c_ssize_t * len(args))(*values))
    assert failure is None, failure


def install(patch, arch=900):
    patch.setattr(driver, "supported_gpu", lambda _: H100)
    patch.setattr(driver, "launch", functools.partial(launch, arch=arch))
