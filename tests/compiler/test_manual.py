"""The pages about operations are true."""

import re
from pathlib import Path

from compiler.builder import Builder
from compiler.manual import operations_page

DOCS = Path(__file__).parents[2] / "docs"


def test_the_table_of_operations_is_current():
    advice = "run: python -m compiler.manual > docs/operations.md"
    assert (DOCS / "operations.md").read_text() == operations_page(), advice


def test_the_builders_page_names_every_method():
    named = set(re.findall(r"`(?:b\.)?(\w+)", (DOCS / "builder.md").read_text()))
    assert {name for name in dir(Builder) if not name.startswith("_")} <= named
