"""Load checkpoints with SGLang's own configs, models and loaders on a CPU, which poses as a B200 where they ask."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from harness.engines.loading import load_all

PER_TOKEN = "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION"


def _pose_as_b200() -> None:
    sys.modules["vllm"] = sys.modules["vllm._custom_ops"] = mock.Mock()  # its source of a rotary kernel, off CUDA
    from sglang.srt.layers import quantization
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.runtime_context import override_platform

    override_platform(is_blackwell=True).install()
    torch.cuda.get_device_capability = mock.Mock(return_value=(10, 0))
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:-1])  # the last is the device


def _put_gates_first(model: nn.Module) -> None:
    """Undo the order in which some methods load their halves, which is that of FlashInfer's kernels."""
    for module in model.modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        for name, stack in module.named_parameters(recurse=False):
            if name.startswith("w13_") and stack.ndim == 3 and getattr(method, "load_up_proj_weight_first", False):
                stack.data = torch.cat(stack.chunk(2, 1)[::-1], 1)


@contextlib.contextmanager
def build(folder: Path, per_token: bool) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.model_loader.loader import get_model_loader, resolve_model_shared_experts
    from sglang.srt.runtime_context import SpawnRanks, get_model, publish
    from sglang.srt.server_args import ServerArgs

    os.environ[PER_TOKEN] = str(int(per_token))
    options = {"skip_tokenizer_init": True, "context_length": 64, "disable_radix_cache": True}
    arguments = ServerArgs(model_path=str(folder), device="cpu", **options)
    publish(arguments, role="weight_cache_daemon", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    if not dist.is_initialized():
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel()
        initialize_dp_attention(arguments)
    config, load_config = ModelConfig.from_server_args(arguments), LoadConfig()
    loader = get_model_loader(load_config, config)
    with get_model().override(shared_experts=resolve_model_shared_experts(config, load_config)):
        model = loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))

        def load() -> None:
            weights = (each for file in sorted(folder.glob("*.safetensors")) for each in load_file(file).items())
            loader.load_weights_only(model, weights, torch.device("cpu"))
            _put_gates_first(model)

        yield model, load


if __name__ == "__main__":
    _pose_as_b200()
    load_all("sglang", build)
