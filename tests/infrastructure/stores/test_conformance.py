"""The kit, run on every store that ships."""

import os

import pytest
from eventsourcing.sqlite import SQLiteApplicationRecorder, SQLiteDatastore

from support.postgres import with_options
from turnledger.testing import StoreConformance
from turnledger_infrastructure.stores.opening import open_store
from turnledger_infrastructure.stores.recorder import RecorderStore


class TestMemory(StoreConformance):
    lacks = {"persistence": "it lasts as long as its ledger"}

    def open_store(self, location):
        return open_store("memory://", create=True)


class TestSqlite(StoreConformance):
    def open_store(self, location):
        return open_store(f"sqlite:///{location}/ledger.db", create=True)


@pytest.mark.long
def test_the_kit_races_processes_where_there_is_no_fork(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "fork")
    TestSqlite().test_processes_racing_from_first_start_never_share_a_version(tmp_path)


class TestJsonl(StoreConformance):
    def open_store(self, location):
        return open_store(f"jsonl:///{location}", create=True)


class TestPostgres(StoreConformance):
    @pytest.fixture(autouse=True)
    def schemas(self, postgres_url, location):
        self.url, self.own = postgres_url, location

    def open_store(self, location):
        if location == self.own:
            return open_store(self.url, create=True)
        return open_store(with_options(self.url, schema=location.name), create=True)


class TestWrappedRecorder(StoreConformance):
    lacks = {
        "erasure": "a recorder cannot change a record",
        "heads": "the last event stands as the head",
        "positions": "a recorder gives positions only with notifications",
        "log_id": "a recorder has nowhere to keep one",
    }

    @pytest.fixture(autouse=True)
    def table(self, location):
        # The library's own first start is not safe against a second one.
        self.open_store(location).close()

    def open_store(self, location):
        datastore = SQLiteDatastore(
            str(location / "events.db"), originator_id_type="text", lock_timeout=60
        )
        recorder = SQLiteApplicationRecorder(datastore)
        recorder.create_table()
        return RecorderStore(recorder, close=datastore.close)
