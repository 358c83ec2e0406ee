import signal
import threading

import psycopg
import pytest
from sqlalchemy import BigInteger, Column

from support.conversation import turns, user
from support.embedder import Topics
from support.postgres import impatient, with_options
from turnledger import Ledger, StoreError
from turnledger.extend import Projection


class Keyless(Projection):
    name = "keyless"

    def __init__(self):
        self.rows = self.table("rows", Column("at", BigInteger))

    def apply(self, connection, events):
        connection.execute(self.rows.delete())
        connection.execute(self.rows.insert(), {"at": events[-1].position})


def test_every_view_works_under_a_publication_of_all_tables(url, admin, schema):
    admin.execute(f"CREATE DATABASE {schema}")
    url = with_options(url, dbname=schema)
    with (
        psycopg.connect(admin.info.dsn, dbname=schema, password=admin.info.password) as published,
        Ledger(url, projections=[Keyless()], embedder=Topics()) as ledger,
    ):
        published.autocommit = True
        published.execute("CREATE PUBLICATION everything FOR ALL TABLES")
        published.execute(f"CREATE TABLE {schema}.turnledger_view_older_v1_labels AS SELECT 1")
        session = ledger.create("s", user="ann", labels={"a": "1"})
        session.append(user("zebra"))
        session.remember("fact")
        assert [view.error for view in ledger.project()] == [None] * 8
        session.label({"a": "2"})
        assert len(ledger.search("zebra", labels={"a": "2"})) == 1
        ledger.erase(user="ann")
        assert [view.error for view in ledger.rebuild()] == [None] * 8


FREEZING = """
    import os, signal, sqlalchemy

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
    def freeze(connection, cursor, statement, parameters, context, many):
        if many and statement.startswith(f"INSERT INTO turnledger_view_{sys.argv[2]}"):
            sys.argv[2] = "thawed"
            print("freezing")
            os.kill(os.getpid(), signal.SIGSTOP)

    ledger = Ledger(sys.argv[1])
    print(len(ledger.sessions()), len(ledger.knowledge()))
"""


def test_a_client_frozen_after_inserting_several_rows_is_cut_off(url, python):
    url = impatient(url, idle_timeout=0.3)
    with Ledger(url) as ledger:
        ledger.project()
        ledger.create(), ledger.create()
        frozen = python(FREEZING, url, "catalog")
        assert frozen.stdout.readline() == "freezing\n"
        assert len(ledger.sessions()) == 2
    frozen.send_signal(signal.SIGCONT)
    assert frozen.communicate(timeout=60)[0] == "2 0\n"


def test_a_frozen_client_holds_up_no_other_tenant_and_no_command(url, python):
    url = with_options(url, idle_timeout=600, lock_timeout=0.2)
    with Ledger(url) as ledger, Ledger(url, views="memory://") as elsewhere:
        ledger.project()
        for text in ("one", "two"):
            elsewhere.create().remember(text)
        assert python(FREEZING, url, "knowledge").stdout.readline() == "freezing\n"
        other = ledger.for_tenant("other")
        other.create().remember("theirs")
        assert len(other.knowledge()) == 1
        assert ledger.create().remember("two").count == 2
        with pytest.raises(StoreError, match="lock_timeout"):
            ledger.knowledge()


def test_a_slow_batch_that_has_asked_for_more_time_is_not_cut_off_by_one_who_waits(url):
    entered, finished = threading.Event(), threading.Event()

    class Slow(Keyless):
        def apply(self, connection, events):
            # As if the server had hung up, so the next try has longer.
            if connection.get_execution_options()["patience"] < 64:
                connection.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")
            entered.set()
            finished.wait(60)
            super().apply(connection, events)

    slow, keyless = Slow(), Keyless()
    url = impatient(url, idle_timeout=0.2, lock_timeout=0.7)
    with Ledger(url, projections=[slow]) as first, Ledger(url, projections=[keyless]) as second:
        first.migrate()
        first.create()
        writer = threading.Thread(target=first.query, args=(slow, print))
        writer.start()
        try:
            assert entered.wait(60)
            with pytest.raises(StoreError, match="lock_timeout"):
                second.query(keyless, print)
        finally:
            finished.set()
            writer.join()


def test_a_list_that_is_up_to_date_takes_three_round_trips(url, tmp_path, monkeypatch):
    drivers, connect, asked = [], psycopg.connect, []
    monkeypatch.setattr(psycopg, "connect", lambda **o: drivers.append(connect(**o)) or drivers[-1])
    with Ledger("memory://", views=url) as ledger:
        for id in "ab":
            ledger.create(id).append(*turns(2))
        expected, log = ledger.sessions(), ledger._scope.log
        ledger.for_tenant("other").create()

        class Counting:
            def _headers(self):
                return self

            def __getattr__(self, name):
                asked.append(name)
                return getattr(log.store, name)

        monkeypatch.setattr(log.feed, "_store", Counting())
        with (tmp_path / "trace").open("w") as trace:
            for driver in drivers:
                driver.pgconn.trace(trace.fileno())
            assert ledger.sessions() == expected
            for driver in drivers:
                driver.pgconn.untrace()
    assert (tmp_path / "trace").read_text().count("ReadyForQuery") == 1
    assert [name for name in asked if name != "log_id"] == ["events_of", "head"]
