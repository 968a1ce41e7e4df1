"""The kernels of csrc/ on a CPU: built by the C++ compiler, with this folder's stand-ins for threads and for PTX."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from moedist.runtime.gpu import Gpu
from moedist.runtime.kernels import driver, nvrtc

H100 = Gpu("H100", (9, 0), 132, 232448)
ENTRY = """
#include "standard.h"
#include "threads.h"
#include "{name}.cu"
extern "C" const char* launch(int width, int height, int threads, int shared, const intptr_t* args) {{
    return run_grid({name}, width, height, threads, shared, args);
}}
"""
OPTIONS = "-std=c++20", "-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-fPIC"


@functools.cache
def sources():
    """A folder of csrc/ and the stand-ins, with the standard headers precompiled: they are most of a kernel's build."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tempfile.TemporaryDirectory()
    for source in (nvrtc.CSRC, Path(__file__).parent):
        shutil.copytree(source, folder.name, dirs_exist_ok=True)
    subprocess.run(["g++", *OPTIONS, "standard.h"], cwd=folder.name, check=True)
    return folder


@functools.cache
def built(program, arch):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "entry.cpp").write_text(ENTRY.format(name=program.name))
        command = "g++", *OPTIONS, f"-I{sources().name}", f"-D__CUDA_ARCH__={arch}", *program.definitions
        subprocess.run([*command, "-shared", "entry.cpp", "-o", "kernel.so"], cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    library.launch.restype = ctypes.c_char_p
    return library


def start(program, grid, threads, shared_bytes, _types, values, arch=900):
    failure = built(program, arch).launch(*grid, threads, shared_bytes, (ctypes.c_ssize_t * len(values))(*values))
    assert failure is None, failure


def install(patch, arch=900):
    patch.setattr(driver, "supported_gpu", lambda _: H100)
    patch.setattr(driver, "start", functools.partial(start, arch=arch))
