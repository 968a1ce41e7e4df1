import ast
import importlib
import inspect
import json
import tomllib

from tests.processes import ROOT, python
from tests.sides import needs_triton

SOURCES = sorted((ROOT / "moedist").rglob("*.py"))
LEVELS = [
    {"backend", "checks", "text_fields", "launch", "sizes", "labels", "shards", "wrappers", "disk"},
    {"nvrtc"},
    {"driver"},
    {"recipe"},
    {"config"},
    {"router", "quant"},
    {"gemm", "comm"},
    {"frozen"},
    {"experts"},
    {"blocks", "upcycle"},
    {"layer"},
    {"balance", "replay", "reuse", "switch", "freezing"},
    {"parallel"},
    {"hf"},
    {"train", "paths"},
    {"__main__"},
]


def test_imports_run_one_way():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    for path in set(SOURCES) - {ROOT / "moedist" / "__init__.py"}:
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("moedist"):
                other = [*node.module.split("."), node.names[0].name][1]
                assert other == own or level[other] < level[own], f"{path} imports {node.module}"


def test_only_the_wire_calls_all_to_all():
    assert [path.name for path in SOURCES if "all_to_all_single(" in path.read_text()] == ["wire.py"]


def test_the_readme_s_example_runs():
    names = {}
    exec((ROOT / "README.md").read_text().split("```python")[1].split("```")[0], names)
    assert all(parameter.grad.any() for parameter in names["layer"].parameters())


def test_the_quantization_page_s_example_runs():
    names = {}
    exec((ROOT / "docs" / "quantization.md").read_text().split("```python")[1].split("```")[0], names)
    wanted = names["dy"][:130].T @ names["x"][:130]
    assert (names["dw"][0] - wanted).norm() < 0.25 * wanted.norm()


def test_the_inference_page_s_example_runs():
    names = {}
    exec((ROOT / "docs" / "inference.md").read_text().split("```python")[1].split("```")[0], names)
    assert names["logits"].shape == (8, 1000) and names["logits"].isfinite().all()


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES} | {
        "moedist.configs",
        "moedist.csrc",
    }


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
def test_every_twin_has_a_launcher_of_the_same_signature():
    checked = 0
    for path in (path for path in SOURCES if "@with_kernel" in path.read_text()):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        launchers = importlib.import_module(f"{name}_kernel")
        for op in vars(importlib.import_module(name)).values():
            if hasattr(op, "__wrapped__") and op.__module__ == name:
                assert inspect.signature(getattr(launchers, op.__name__)) == inspect.signature(op)
                checked += 1
    assert checked == sum(path.read_text().count("@with_kernel") for path in SOURCES)


@needs_triton
def test_the_short_way_launches_what_triton_would():
    report = json.loads(python("-m", "tests.launches"))
    assert report["ours"] == report["tritons"] * 2
    assert report["searches"] == len({launch["kernel"] for launch in report["tritons"]}) == 10
