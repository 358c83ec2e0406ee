"""Spares the suite work that tests nothing."""

import gc
import os
import shutil
import tempfile
from itertools import count
from pathlib import Path

import pytest

IN_MEMORY = Path("/dev/shm")
ROOM = 2 * 2**30
NUMBERS = count()


def pytest_configure():
    # An fsync there costs nothing, and only a loss of power would show the difference.
    is_chosen = "TMPDIR" in os.environ or os.environ.get("TURNLEDGER_TEST_FAULTS") == "full"
    if not is_chosen and os.access(IN_MEMORY, os.W_OK) and shutil.disk_usage(IN_MEMORY).free > ROOM:
        tempfile.tempdir = str(IN_MEMORY)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports every SDK, and each full pass of the collector would walk them again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.has_failed = report.failed or getattr(item, "has_failed", False)
    return report


@pytest.fixture
def tmp_path(request, tmp_path_factory):
    """pytest's own lists all the earlier ones to number the next. A failed test's is kept."""
    folder = tmp_path_factory.mktemp(f"test{next(NUMBERS)}", numbered=False)
    yield folder
    if not request.node.has_failed:
        shutil.rmtree(folder, ignore_errors=True)
