"""FlashOptim on the GPU if there is one, and otherwise its own kernels in Triton's interpreter."""

import functools
import importlib.util
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.sides import GPU

needs_flash = pytest.mark.skipif(
    not importlib.util.find_spec("flashoptim") and "CI" not in os.environ, reason="needs the extra `flashoptim`"
)


class _SeesGpu:
    """torch, as FlashOptim alone sees it."""

    cuda = SimpleNamespace(is_available=lambda: True)

    def __getattr__(self, name):
        return getattr(torch, name)


def _lifted(function):
    """A function of libdevice, which the interpreter lacks."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, interpreter_semantic

    def call(*operands):
        left, right = map(interpreter_semantic.to_tensor, operands)
        result = function(left.handle.data, right.handle.data).astype(np.float32)
        return tl.tensor(TensorHandle(result, tl.float32), left.type)

    return call


@functools.cache
def flashoptim():
    """The library, ready to run on `BEST_DEVICE` in this process."""
    library = importlib.import_module("flashoptim")
    module = library.optimizers
    for tuned in (module._triton_quantize_kernel, module._triton_dequantize_kernel):
        tuned.configs = tuned.configs[:1]  # tuning for each size takes minutes where ranks share a GPU
    if GPU:
        return library
    from tests import interpreter

    interpreter.repair()
    interpreter.speed_up()
    module.torch, module._get_sm_count = _SeesGpu(), lambda: 1
    module.libdevice = SimpleNamespace(pow=_lifted(np.power), copysign=_lifted(np.copysign))
    # The interpreter's time goes by blocks, whose size changes no result. With one choice, the autotuner times nothing.
    block, run = {"BLOCK_SIZE_N": 8192}, module._triton_adam_kernel.run
    module._triton_adam_kernel.run = lambda *args, **options: run(*args, **options | block)
    for tuned in (module._triton_quantize_kernel, module._triton_dequantize_kernel):
        tuned.configs = [module.triton.Config(block)]
    set_data = module._MaybeQuantizedTensor.set_data

    def set_data_anywhere(self, data):
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            set_data(self, data)

    module._MaybeQuantizedTensor.set_data = set_data_anywhere
    return library
