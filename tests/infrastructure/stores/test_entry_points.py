"""Another distribution adds a URL scheme."""

import os
import sys

import pytest

from support import warm

MODULE = """
from pathlib import Path
from eventsourcing.sqlite import SQLiteApplicationRecorder, SQLiteDatastore
from turnledger import StoreNotFound
from turnledger_infrastructure.stores.recorder import RecorderStore

def open_url(url, *, create):
    name = url.partition("://")[2]
    if not create and not Path(name).exists():
        raise StoreNotFound("There is no acme store there.")
    datastore = SQLiteDatastore(name, originator_id_type="text")
    recorder = SQLiteApplicationRecorder(datastore)
    recorder.create_table()
    return RecorderStore(recorder, close=datastore.close)
"""


@pytest.fixture
def turnledger(tmp_path):
    site = tmp_path / "site"
    info = site / "acme_store-1.0.dist-info"
    info.mkdir(parents=True)
    (site / "acme_store.py").write_text(MODULE)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-store\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[turnledger.stores]\nacme = acme_store:open_url\nsqlite = acme_store:never_loaded\n"
    )

    def run(url, *arguments):
        command = [sys.executable, "-m", "turnledger", "--store", url, *arguments]
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return warm.run(command, env=environment, capture_output=True, text=True)

    return run


def test_an_installed_scheme_opens_and_is_told_whether_to_create(turnledger):
    assert "no acme store" in turnledger("acme://log.db", "list").stderr
    assert turnledger("acme://log.db", "new", "chat-42").returncode == 0
    assert "chat-42" in turnledger("acme://log.db", "list").stdout


def test_a_built_in_scheme_cannot_be_taken_over(turnledger):
    assert turnledger("sqlite:///log.db", "new", "chat-42").returncode == 0
