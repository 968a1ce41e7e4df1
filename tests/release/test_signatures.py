"""Outside programs are written against these names."""

import dataclasses
import importlib
import json
import re
from pathlib import Path

import pytest

from tests.processes import ROOT
from tests.release.signatures import breaks, describe, entries_of, public_fields, public_objects

each_release = pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*/signatures.json")), ids=lambda path: path.parent.name
)


@each_release
def test_no_released_name_or_call_is_broken(path):
    assert list(breaks(json.loads(path.read_text()), describe())) == []


@each_release
def test_each_name_can_still_be_imported_from_the_module_that_defined_it(path):
    released, objects = json.loads(path.read_text()), dict(public_objects())
    homes = {name: entry["module"] for name, entry in released.items() if "module" in entry}
    assert len(homes) > 40
    for name, module in homes.items():
        assert getattr(importlib.import_module(module), name.rpartition(".")[2]) is objects[name]


def test_the_tables_that_the_released_example_script_imports_are_there():
    from moedist.recipe import FORMATS, NAMES

    assert FORMATS["nvfp4_fp8grad"] == ("nvfp4", "e4m3") and "bf16" in set(NAMES) - set(FORMATS)


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint.checkpoints_of",
        "compare.read_variants",
        "metrics.read_records",
        "presets.CONFIGS",
        "report.describe_step",
        "resume.Start",
        "schema.build",
        "settings.ModelSettings",
        "settings.OptimizerSettings",
        "settings.ParallelSettings",
        "settings_file.read_settings",
    ],
)
def test_the_trainer_s_released_modules_can_be_imported(name):
    module, member = name.split(".")
    assert hasattr(importlib.import_module(f"moedist.train.{module}"), member)


def released(x, y=1, *, z=None): ...


@pytest.mark.parametrize(
    ("changed", "allowed"),
    [
        (lambda x, y=1, *, z=None: 0, True),
        (lambda x, y=1, more=2, *, other=3, z=None: 0, True),
        (lambda x=0, y=1, z=None, **options: 0, True),
        (lambda x, y=1: 0, False),
        (lambda x, y=2, *, z=None: 0, False),
        (lambda x, y, *, z=None: 0, False),
        (lambda x, more=2, y=1, *, z=None: 0, False),
        (lambda x, *, y=1, z=None: 0, False),
        (lambda x, /, y=1, *, z=None: 0, False),
        (lambda w, y=1, *, z=None: 0, False),
        (lambda x, y=1, *, z=None, needed: 0, False),
        (int, False),
    ],
)
def test_additions_to_a_function_are_allowed_and_breaks_are_not(changed, allowed):
    assert (
        list(breaks(entries_of("f", released), entries_of("f", changed) | entries_of("new", released))) == []
    ) == allowed


def test_a_class_s_fields_and_members_are_pinned():
    def example(*fields, **members):
        cls = dataclasses.make_dataclass("Example", fields, namespace=members)
        cls.__module__ = "moedist"
        return entries_of("Example", cls)

    then = example("size", ("bits", int, 4), width=property(len))
    assert not list(
        breaks(then, example("size", ("bits", int, 4), ("more", int, 0), width=property(len), run=released))
    )
    assert list(breaks(then, example("size", ("bits", int, 8)))) == [
        "Example: bits no longer defaults to 4",
        "Example.width is no longer a property",
    ]


def test_every_public_name_and_field_is_in_the_docs():
    pages = [path.read_text() for path in (ROOT / "docs").glob("*.md")]
    code = [span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL)]
    words = set(re.findall(r"\w+", " ".join(code)))
    names = [name for name, _ in public_objects()]
    names += [f"{name}.{field.name}" for name, value in public_objects() for field in public_fields(value)]
    assert [name for name in names if name.rpartition(".")[2] not in words] == []
