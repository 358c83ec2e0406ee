"""What users can depend on changes only on purpose, and is in the manual."""

import difflib
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import turnledger

HERE = Path(__file__).parent
RECORDED = (HERE / "surface.txt").read_text("utf-8").splitlines()
MODULE = re.compile(r"^turnledger\.(?:extend\.|testing\.|integrations\.\w+\.)?")


@pytest.mark.long
def test_the_snapshot_is_up_to_date(tmp_path):
    subprocess.run([sys.executable, HERE, tmp_path / "now.txt"], check=True)
    now = (tmp_path / "now.txt").read_text("utf-8").splitlines()
    if diff := list(difflib.unified_diff(RECORDED, now, "surface.txt", "now", n=0, lineterm="")):
        advice = "If this is meant, run `.venv/bin/python -m tests.surface`."
        advice += " A break also needs its upgrade step in CHANGELOG.md."
        pytest.fail("\n".join([*diff, advice]), pytrace=False)


def test_every_public_name_is_in_the_reference():
    pages = "".join(
        (HERE.parents[1] / "docs" / p).read_text("utf-8") for p in ("api.md", "errors.md")
    )
    name = re.compile(MODULE.pattern + r"(\w+)")
    names = {found[1] for found in map(name.match, RECORDED) if found}
    assert names and sorted(names - set(re.findall(r"`(\w+)", pages))) == []


def test_the_signatures_in_the_reference_are_the_real_ones():
    page = (HERE.parents[1] / "docs" / "api.md").read_text("utf-8")
    shown = set(re.findall(r"`([\w.]+\([^`]*\))`", page)) - {"help(name)"}
    real = {MODULE.sub("", line) for line in RECORDED}
    assert len(shown) > 100 and sorted(shown - real) == []


def test_every_error_code_belongs_to_an_error_that_can_be_imported():
    errors = [turnledger.LedgerError]
    for error in errors:
        errors += (e for e in error.__subclasses__() if e.__module__.startswith("turnledger"))
        assert "code" not in vars(error) or getattr(turnledger, error.__name__) is error


def test_a_framework_can_read_the_hints_of_a_method_that_is_given_as_a_tool():
    for cls in filter(inspect.isclass, (getattr(turnledger, n) for n in turnledger.__all__)):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if not name.startswith("_"):
                typing.get_type_hints(method)
