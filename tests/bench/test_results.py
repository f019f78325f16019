"""The docs' tables are those of the stored results."""

import runpy
from pathlib import Path

import pytest

RESULTS = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "results.py")


@pytest.mark.parametrize("page", RESULTS["PAGES"], ids=lambda page: page.name)
def test_a_page_is_as_the_command_writes_it(page):
    assert "<!-- end -->" in page.read_text("utf-8")
    assert RESULTS["filled"](page) == page.read_text("utf-8")
