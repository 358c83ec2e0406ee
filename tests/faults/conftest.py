"""`make test` runs these briefly, and `make faults` at full length.

TURNLEDGER_TEST_SEED chooses other moments and other bytes.
"""

import os
import random

import pytest

FULL = os.environ.get("TURNLEDGER_TEST_FAULTS") == "full"
SEED = os.environ.get("TURNLEDGER_TEST_SEED", "2026")


@pytest.fixture(params=["sqlite", "jsonl", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def store_url(request, kind):
    return request.getfixturevalue(f"{kind}_url")


@pytest.fixture
def times():
    return lambda *, short, full: full if FULL else short


@pytest.fixture
def chance():
    return random.Random(SEED)


@pytest.fixture
def figures(record_property):
    return lambda text: record_property("figures", text)


def pytest_terminal_summary(terminalreporter):
    if FULL:
        terminalreporter.section(f"faults, with seed {SEED}")
        for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
            if text := dict(report.user_properties).get("figures"):
                terminalreporter.line(text)
