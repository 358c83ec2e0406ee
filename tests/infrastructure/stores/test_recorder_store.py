import sqlite3
import threading
import traceback

import pytest
from eventsourcing.persistence import DataError, IntegrityError, OperationalError
from eventsourcing.popo import POPOAggregateRecorder, POPOApplicationRecorder
from eventsourcing.sqlite import SQLiteApplicationRecorder, SQLiteDatastore

from support.conversation import sql, texts, turns, user
from turnledger import InvalidArgument, Ledger, SessionQuarantined, StoreError, Unsupported
from turnledger.testing.support import commit
from turnledger_infrastructure.stores.recorder import RecorderStore


@pytest.fixture
def wrapped(path):
    datastore = SQLiteDatastore(str(path), originator_id_type="text")
    recorder = SQLiteApplicationRecorder(datastore)
    recorder.create_table()
    with Ledger(RecorderStore(recorder, close=datastore.close)) as ledger:
        ledger.create("s").append(*turns(1))
        ledger.resume("s").append(*turns(1, start=1))
        yield ledger


def test_erasure_is_refused_before_anything_is_written(wrapped, path):
    before = sql(path, "SELECT * FROM stored_events")
    with pytest.raises(Unsupported):
        wrapped.erase(session_id="s")
    assert sql(path, "SELECT * FROM stored_events") == before


@pytest.mark.parametrize(
    ("statement", "version"),
    [
        ("""UPDATE stored_events SET state = CAST(replace(state, '"q1"', '"q9"') AS BLOB)""", 4),
        ("DELETE FROM stored_events WHERE originator_version = 3", 3),
    ],
)
def test_a_changed_or_missing_event_is_still_named(wrapped, path, statement, version):
    sql(path, statement)
    assert [(p.session_id, p.version) for p in wrapped.verify().problems] == [("s", version)]
    with pytest.raises(SessionQuarantined, match=f"version {version}"):
        wrapped.resume("s")


def test_a_tail_cut_at_the_end_of_a_commit_and_of_the_log_cannot_be_seen(wrapped, path):
    sql(path, "DELETE FROM stored_events WHERE originator_version > 3")
    assert (texts(wrapped.resume("s").context()), wrapped.verify().ok) == (["q0", "a0"], True)


@pytest.mark.parametrize(
    ("raised", "seen", "retryable"),
    [
        (IntegrityError, IntegrityError, None),
        (OperationalError, StoreError, True),
        (DataError, StoreError, False),
        (sqlite3.DatabaseError, StoreError, False),
    ],
)
def test_a_recorders_errors_are_mapped_and_never_quote_content(raised, seen, retryable):
    class Failing(POPOApplicationRecorder):
        def insert_events(self, stored_events, **kwargs):
            raise raised(stored_events[0].state)

    bodies = [b"private"]
    with pytest.raises(seen) as error:
        commit(RecorderStore(Failing()), "a", 0, bodies)
    assert getattr(error.value, "retryable", None) == retryable
    assert "private" not in "".join(traceback.format_exception(error.value))


def test_a_recorder_that_cannot_serve_is_refused_at_once(path):
    with pytest.raises(InvalidArgument, match="originator_id_type"):
        RecorderStore(SQLiteApplicationRecorder(SQLiteDatastore(str(path))))
    with pytest.raises(InvalidArgument, match="ApplicationRecorder"):
        RecorderStore(POPOAggregateRecorder())


def test_the_owner_is_told_once_when_the_ledger_closes():
    closings = []
    ledger = Ledger(RecorderStore(POPOApplicationRecorder(), close=lambda: closings.append(1)))
    ledger.create("s").append(user("hello"))
    ledger.close()
    ledger.close()
    assert closings == [1]


def test_closing_waits_for_a_call_that_is_using_the_recorder():
    entered, finish, order = threading.Event(), threading.Event(), []

    class Slow(POPOApplicationRecorder):
        def max_notification_id(self):
            entered.set()
            finish.wait(60)
            order.append("read")

    store = RecorderStore(Slow(), close=lambda: order.append("closed"))
    threads = [threading.Thread(target=work) for work in (store.max_notification_id, store.close)]
    threads[0].start()
    entered.wait(60)
    threads[1].start()
    threads[1].join(0.05)
    finish.set()
    for thread in threads:
        thread.join()
    assert order == ["read", "closed"]
