import ast
import importlib
import inspect
import json
import re
import tomllib

import pytest
import torch

from moedist import Recipe
from moedist.quant import quantize
from moedist.quant.formats import FORMATS
from moedist.recipe import RECIPES
from tests.processes import ROOT, python
from tests.rounded import as_run, through_e4m3
from tests.sides import error, move, needs_triton

SOURCES = sorted((ROOT / "moedist").rglob("*.py"))
LEVELS = [
    {"runtime"},
    {"quant"},
    {"recipe"},
    {"config"},
    {"router", "gemm"},
    {"comm", "w4a16"},
    {"experts"},
    {"hf.blocks", "hf.compat", "hf.registry"},  # what `MoE.from_block` reads a block with
    {"layer"},
    {"model"},
    {"parallel"},
    {"hf"},
    {"train", "titan", "__main__"},
]
COMPAT = {*(ROOT / "moedist" / "runtime" / "compat").glob("*.py"), ROOT / "moedist" / "hf" / "compat.py"}


def nodes_of(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def test_imports_run_one_way():
    levels = {name: number for number, names in enumerate(LEVELS) for name in names}

    def place(parts):
        return ".".join(parts[1:3]) if ".".join(parts[1:3]) in levels else parts[1]

    for path in set(SOURCES) - {ROOT / "moedist" / "__init__.py"}:
        own = place(path.relative_to(ROOT).with_suffix("").parts)
        for node in (node for node in nodes_of(path, ast.ImportFrom) if node.module.startswith("moedist")):
            other = place([*node.module.split("."), node.names[0].name])
            alike = levels[other] == levels[own] and other.split(".")[0] == own.split(".")[0]
            assert alike or levels[other] < levels[own], f"{path} imports {node.module}"


@pytest.mark.slow
def test_private_names_of_other_libraries_go_through_the_compat_modules():
    """Ours are those that the package defines. Overrides, and their calls through `super`, are among them."""
    ours = {"_replace", "_make", "_asdict", "_exit"}  # public in the standard library
    for path in SOURCES:
        ours |= {node.name for node in nodes_of(path, ast.FunctionDef)}
        ours |= {node.target.id for node in nodes_of(path, ast.AnnAssign) if isinstance(node.target, ast.Name)}
    for path in set(SOURCES) - COMPAT:
        used = {node.attr for node in nodes_of(path, ast.Attribute) if ast.unparse(node.value) != "self"}
        for node in nodes_of(path, ast.ImportFrom):
            used |= {*node.module.split("."), *(name.name for name in node.names)}
        for call in nodes_of(path, ast.Call):
            if ast.unparse(call.func) in ("getattr", "hasattr") and isinstance(call.args[1], ast.Constant):
                used.add(call.args[1].value)
        assert {name for name in used - ours - {"_fields"} if re.fullmatch(r"_[^_].*", name)} == set(), path


def test_no_code_compares_the_name_of_a_recipe_or_a_format():
    # The same words are values of `matmul`, and of a checkpoint's own config.
    others = {"choice != 'bf16'", "choice == 'fp8'", "self.matmul in ('fp4', 'fp8')", "method == 'mxfp4'"}
    for path in SOURCES:
        for node in nodes_of(path, ast.Compare):
            words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            assert not words & {*RECIPES, *FORMATS} or ast.unparse(node) in others, f"{path}: {ast.unparse(node)}"


def test_each_recipe_has_its_preset():
    presets = {path.stem: path.read_text() for path in (ROOT / "configs" / "recipe").glob("*.yaml")}
    assert presets == {name: f"name: {name}\n" for name in RECIPES}


def test_only_the_wire_calls_all_to_all():
    callers = {
        path.name
        for path in SOURCES
        if re.search(r"(dist\.all_to_all_single|\.functional_all_to_all)\(", path.read_text())
    }
    assert callers == {"wire.py"}


def test_the_readme_s_example_runs():
    names = {}
    exec((ROOT / "README.md").read_text().split("```python")[1].split("```")[0], names)
    assert all(parameter.grad.any() for parameter in names["layer"].parameters())


def test_the_quantization_page_s_example_runs():
    names = {}
    exec((ROOT / "docs" / "quantization.md").read_text().split("```python")[1].split("```")[0], names)
    torch.manual_seed(0)  # the example's draws again, and so its stochastic rounding
    x, dy, _ = (torch.randn_like(names[name]) for name in ("x", "dy", "w"))
    operands = (
        quantize(dy, "nvfp4", rounding="stochastic", **names["columns"]),
        quantize(x, "nvfp4", **names["columns"]),
    )
    values = through_e4m3 if as_run(Recipe(), x.device).matmul == "fp8" else lambda q: q.dequantize(torch.float64)
    left, right = (values(move(q, "cpu")).tensor_split(q.offsets.tolist(), 1)[:-1] for q in operands)
    assert error(names["dw"], torch.stack([one @ other.T for one, other in zip(left, right, strict=True)])) < 0.01


def test_the_formats_page_s_example_dequantizes_by_hand():
    names = {}
    exec((ROOT / "docs" / "formats.md").read_text().split("```python")[1].split("```")[0], names)
    assert names["values"].any() and torch.equal(names["values"], names["q"].dequantize())


def test_the_inference_page_s_example_runs():
    names = {}
    exec((ROOT / "docs" / "inference.md").read_text().split("```python")[1].split("```")[0], names)
    assert names["logits"].shape == (8, 1000) and names["logits"].isfinite().all()


def test_the_contributing_page_s_rule_trains_the_gate():
    names = {}
    exec((ROOT / "docs" / "contributing.md").read_text().split("```python")[1].split("```")[0], names)
    assert all(parameter.grad.any() for parameter in names["layer"].parameters())


def test_the_contributing_page_names_files_that_exist():
    named = re.findall(r"`((?:\w+/)+(?:[a-z_]+\.\w+)?)`", (ROOT / "docs" / "contributing.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not any((at / name).exists() for at in (ROOT, ROOT / "moedist"))] == []


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES} | {
        "moedist.configs",
        "moedist.csrc",
    }


@pytest.mark.slow
def test_the_layer_runs_on_a_cpu_without_triton_hydra_or_transformers():
    code = """
import sys
sys.modules.update(triton=None, hydra=None, omegaconf=None, transformers=None)
import moedist, torch
y = moedist.MoE(moedist.MoEConfig(32, 32, 4, 2))(torch.randn(5, 32))
y.sum().backward()
print(tuple(y.shape))
"""
    assert python("-c", code) == "(5, 32)\n"


@needs_triton
def test_every_reference_has_a_launcher_of_the_same_signature():
    checked = 0
    for path in (path for path in SOURCES if "@with_kernel(" in path.read_text()):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        launchers = importlib.import_module(f"{name}_kernel")
        for op in vars(importlib.import_module(name)).values():
            if hasattr(op, "__wrapped__") and op.__module__ == name:
                assert inspect.signature(getattr(launchers, op.__name__)) == inspect.signature(op)
                checked += 1
    assert checked == sum(path.read_text().count("@with_kernel(") for path in SOURCES)


@pytest.mark.slow
@needs_triton
def test_the_short_way_and_a_replay_launch_what_triton_would():
    report = json.loads(python("-W", "error:moedist", "-m", "tests.runtime.launches"))
    assert report["ours"] == report["replays"] == report["watched"] * 2 == report["tritons"] * 2
    assert report["searches"] == len({launch["kernel"] for launch in report["tritons"]}) == 10
    assert report["recordings"] == 11  # one more, for a buffer of another shape
