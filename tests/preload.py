"""What the fork server imports, so that no process forked from it has to."""

import contextlib
import gc
import importlib
import os

MODULES = [
    "moedist.train.loop",
    "hydra",
    "pytest",
    "sympy.tensor.tensor",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.experimental",
    "torch.utils.serialization",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.trainer",
]

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check starts CUDA, which no fork could then use
gc.disable()
for name in MODULES:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
gc.freeze()  # a collection in a fork would copy every page that holds one of these objects
gc.set_threshold(50_000)
gc.enable()
