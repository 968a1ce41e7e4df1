"""Outputs of other libraries, which are kept outside the project."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from moedist import RouterConfig

FOLDER = Path(os.environ.get("MOEDIST_GOLDEN", Path(__file__).parents[2] / "shared" / "golden"))


def cases(name, wanted):
    """Parametrize a test's `case` over the cases of `name`.json that `wanted` accepts."""
    if not FOLDER.is_dir():
        return pytest.mark.parametrize("case", [None])
    chosen = [case | {"file": name} for case in json.loads((FOLDER / f"{name}.json").read_text()) if wanted(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[case["name"] for case in chosen])


@functools.cache
def tensors_of(name):
    if not FOLDER.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no golden files in {FOLDER}; set MOEDIST_GOLDEN")
    return load_file(FOLDER / f"{name}.safetensors")


def load(case, device="cpu"):
    tensors = tensors_of(case and case["file"])
    return {role: tensors[key].clone().to(device) for role, key in case["tensors"].items()}


def assert_close(got, want):
    """The tolerance of the router's cases."""
    torch.testing.assert_close(got, want, rtol=1e-5, atol=2e-6)


def rule(case):
    args = case["args"]
    names = ("score_function", "use_pre_softmax", "num_groups", "group_topk", "scaling_factor")
    return RouterConfig(**{name: args[name] for name in names if args.get(name) is not None})
