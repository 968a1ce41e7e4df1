"""Load checkpoints with vLLM's own configs, models and loaders on a CPU. Only its choice of kernels is replaced."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import nn

from harness.engines.loading import load_all

PER_TOKEN = {"moe": {"activation": "nvfp4_per_token"}}


def _without_kernels() -> None:
    """Let every kind of experts take the backend that it has for Marlin or Triton, which needs no GPU until it runs."""
    from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, nvfp4, unquantized
    from vllm.platforms.cpu import CpuPlatform

    choices = {
        (nvfp4, "select_nvfp4_moe_backend"): nvfp4.NvFp4MoeBackend.MARLIN,
        (fp8, "select_fp8_moe_backend"): fp8.Fp8MoeBackend.TRITON,
        (mxfp4, "select_mxfp4_moe_backend"): mxfp4.Mxfp4MoeBackend.MARLIN,
        (mxfp4, "select_deepseek_v4_mxfp4_moe_backend"): mxfp4.Mxfp4MoeBackend.MARLIN,
        (unquantized, "select_unquantized_moe_backend"): unquantized.UnquantizedMoeBackend.TRITON,
    }
    for (module, name), backend in choices.items():
        chosen = backend, mock.Mock(is_monolithic=lambda: False)
        original = getattr(module, name)
        for user in [each for each in list(sys.modules.values()) if vars(each).get(name) is original]:
            setattr(user, name, mock.Mock(return_value=chosen))
    CpuPlatform.check_and_update_config = mock.Mock()  # it asks for kernels that the CUDA wheel lacks
    CpuPlatform.supported_quantization = []


@contextlib.contextmanager
def build(folder: Path, per_token: bool) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    options: dict[str, Any] = {"quantization_config": PER_TOKEN} if per_token else {}
    arguments = EngineArgs(str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, **options)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not dist.is_initialized():
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(vllm_config=config, model_config=config.model_config)
        yield model, partial(loader.load_weights, model, config.model_config)


if __name__ == "__main__":
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    _without_kernels()
    load_all("vllm", build)
