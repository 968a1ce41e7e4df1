"""What both engines' sides do: build a model, mark its parameters, load it, and write down what it then holds."""

import json
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

UNLOADED = 0xFF  # as every byte of a float it is NaN
# From a folder and whether to ask for per-token scales, to the engine's empty model and the call that loads it.
Build = Callable[[Path, bool], AbstractContextManager[tuple[nn.Module, Callable[[], object]]]]


def load_all(engine: str, build: Build) -> None:
    """For each folder of the command line, write ENGINE.json and ENGINE.safetensors beside its `model`."""
    for case in map(Path, sys.argv[1:]):
        try:
            with build(case / "model", case.name.endswith("per-token")) as (model, load):
                for parameter in model.parameters():
                    parameter.data.view(-1).view(torch.uint8).fill_(UNLOADED)
                load()
                tensors = {name: each.detach().contiguous().clone() for name, each in model.named_parameters()}
                save_file(tensors, case / f"{engine}.safetensors")
                report = {"methods": sorted(_expert_methods(model))}
        except Exception:
            report = {"error": traceback.format_exc().splitlines()}
        (case / f"{engine}.json").write_text(json.dumps(report, indent=1))


def _expert_methods(model: nn.Module) -> set[str]:
    """Name the classes that would run the quantized experts, with what they would do to the activations."""
    found = set()
    for name, module in model.named_modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        if ".experts" in name and method is not None and "Unquantized" not in type(method).__name__:
            parts = method, getattr(method, "quant_config", None)
            flags = {key for part in parts for key, value in getattr(part, "__dict__", {}).items() if value is True}
            mode = " per-token" * any("per_token" in key for key in flags) + " a16" * any("a16" in key for key in flags)
            found.add(type(method).__name__ + mode)
    return found
