"""Runs tests that know nothing of encryption on encrypted stores.

With TURNLEDGER_TEST_KEYRING=1 that is all of them, less those in plain_only.txt. Otherwise the few
in `TELLING` run both ways.
"""

import os
import shutil
from base64 import b64encode
from pathlib import Path
from tempfile import mkdtemp

import pytest

from turnledger import Keyring, KeyringError, wiring

EVERYWHERE = bool(os.environ.get("TURNLEDGER_TEST_KEYRING"))
MASTER = bytes(range(32))

TELLING = (
    "tests/faults/test_kills.py",
    "tests/application/operations/test_removals.py::test_the_last_session",
    "tests/application/operations/test_signed_anchors.py::test_a_signed_anchor",
    "tests/application/operations/test_signed_exports.py::test_a_signed_export",
)

_LISTED = Path(__file__).with_name("plain_only.txt").read_text().splitlines()
PLAIN_ONLY = tuple(f"tests/{line}" for line in _LISTED if line and not line.startswith("#"))


def keyring_variables():
    """For a command that is given an environment of its own. Empty in a test of a plain store."""
    names = "TURNLEDGER_KEYRING", "TURNLEDGER_MASTER_KEY"
    return {name: os.environ[name] for name in names if name in os.environ}


def pytest_generate_tests(metafunc):
    name = metafunc.definition.nodeid
    if not EVERYWHERE and name.startswith(TELLING) and not name.startswith(PLAIN_ONLY):
        metafunc.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted"])


@pytest.fixture
def is_encrypted(request):
    return EVERYWHERE and not request.node.nodeid.startswith(PLAIN_ONLY)


@pytest.fixture
def first_position(is_encrypted):
    """An encrypted store starts with an event of its own."""
    return 2 if is_encrypted else 1


@pytest.fixture(autouse=True)
def _keyring_for_every_ledger(is_encrypted, monkeypatch):
    for name in ("KEYRING", "MASTER_KEY"):
        monkeypatch.delenv(f"TURNLEDGER_{name}", raising=False)
    if not is_encrypted:
        yield
        return
    folder, wire = mkdtemp(prefix="turnledger-keys-"), wiring.wire
    keys = f"sqlite:///{folder}/keys.db"

    def with_keyring(url, *, keyring, **options):
        try:
            return wire(url, keyring=Keyring(keys, master=MASTER), **options)
        except KeyringError as error:
            if "is not encrypted" not in str(error):
                raise
        return wire(url, keyring=None, **options)  # A fixture's, which was there before the test.

    monkeypatch.setattr(wiring, "wire", with_keyring)
    monkeypatch.setenv("TURNLEDGER_KEYRING", keys)
    monkeypatch.setenv("TURNLEDGER_MASTER_KEY", b64encode(MASTER).decode())
    yield
    shutil.rmtree(folder)
