"""Outside programs are written against these names."""

import dataclasses
import difflib
import re
from pathlib import Path

from tests.processes import ROOT
from tests.public_api import describe, lines_of, public_fields, public_objects


def test_names_and_signatures_are_those_of_the_snapshot():
    pinned = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    changes = "\n".join(difflib.unified_diff(pinned, describe(), "pinned", "found", lineterm=""))
    assert not changes, f"{changes}\nIf that is meant: python -m tests.public_api > tests/public_api.txt"


def test_the_snapshot_shows_kinds_defaults_and_members_but_no_annotations():
    @dataclasses.dataclass
    class Example:
        __module__ = "moedist"
        size: int
        bits: int = dataclasses.field(default=4, kw_only=True)
        _hidden: int = 0

        def run(self, x: int, /, y: str = "a", *, z: float | None = None) -> None: ...

        @property
        def width(self) -> int: ...

    assert [line.strip() for line in lines_of("Example", Example)] == [
        "class Example",
        "field size",
        "keyword field bits = 4",
        "def run(self, x, /, y='a', *, z=None)",
        "property width",
    ]


def test_every_public_name_and_field_is_in_the_docs():
    pages = [path.read_text() for path in (ROOT / "docs").glob("*.md")]
    code = [span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL)]
    words = set(re.findall(r"\w+", " ".join(code)))
    names = [name for name, _ in public_objects()]
    names += [f"{name}.{field.name}" for name, value in public_objects() for field in public_fields(value)]
    assert [name for name in names if name.rpartition(".")[2] not in words] == []
