"""What the fork server imports without a GPU, so that no process forked from it has to."""

import contextlib
import gc
import importlib

MODULES = [
    "moedist.train.loop",
    "hydra",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.trainer",
]

gc.disable()
for name in MODULES:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
gc.freeze()  # a collection in a fork would copy every page that holds one of these objects
gc.enable()
