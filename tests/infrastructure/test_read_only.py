"""A store in a folder that its reader cannot write, as a mounted backup is."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.conversation import user
from turnledger import Ledger, StoreError
from turnledger.testing.workers import Worker
from turnledger_infrastructure.stores.urls import path_in

NOBODY = 65534


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # Only root can reach pytest's own.
        yield Path(name)


@contextmanager
def shut(folder):
    """An encrypted store's keyring is shut with it."""
    keys = os.environ.get("TURNLEDGER_KEYRING")
    roots = [folder, path_in(keys).parent] if keys else [folder]

    def allow(files, folders):
        for root in roots:
            for path in (root, *root.rglob("*")):
                path.chmod(folders if path.is_dir() else files)

    is_root = os.getuid() == 0
    allow(0o444, 0o555)
    if is_root:  # No mode stops root.
        os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        allow(0o644, 0o755)


def answers(ledger):
    said = [message.text for message in ledger.session("s").context()]
    return [said, len(ledger.search("zebra")), len(ledger.sessions()), ledger.verify().ok]


@pytest.mark.parametrize("kind", ["sqlite", "jsonl"])
def test_it_is_read_and_searched_and_shows_what_its_owner_does_later(folder, kind):
    url = f"{kind}:///{folder}/log"

    def work(report):
        with Ledger(url) as owner:
            owner.create("s", history=[user("zebra one")])
            answers(owner)
        with shut(folder):
            reader = Ledger(url)
            report(answers(reader))
            with pytest.raises(StoreError, match=r"could not be written|keyring.* readonly"):
                reader.create("t")
        with Ledger(url) as owner:
            owner.session("s").append(user("zebra two"))
            owner.erase(session_id="s", versions=[2])
        with shut(folder):
            report(answers(reader))
        with Ledger(url) as owner:
            owner.session("s").append(user("zebra three"))
            with shut(folder):
                report(answers(reader))

    with Worker(work) as worker:
        assert list(worker.reports()) == [
            [["zebra one"], 1, 1, True],
            [["[erased]", "zebra two"], 1, 1, True],
            [["[erased]", "zebra two", "zebra three"], 2, 1, True],
        ]
