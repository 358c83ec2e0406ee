from contextlib import closing
from uuid import uuid4

import pytest
from eventsourcing.persistence import IntegrityError, StoredEvent
from eventsourcing.tests import persistence as library

from turnledger import StoreError
from turnledger_infrastructure.stores.base import Advance, Head
from turnledger_infrastructure.stores.postgres.store import PostgresStore


class OnPostgres:
    @pytest.fixture(autouse=True)
    def _empty_store(self, postgres_url):
        self.url = postgres_url

    def new_originator_id(self):
        return uuid4().hex

    def create_recorder(self):
        return self.enterContext(closing(PostgresStore(self.url)))


class TestOrder(OnPostgres, library.ApplicationRecorderTestCase): ...


class TestCommits(OnPostgres, library.NonInterleavingNotificationIDsBaseCase): ...


@pytest.fixture
def store(postgres_url):
    with closing(PostgresStore(postgres_url)) as store:
        yield store


def record(version, state=b"h\nb", stream="s"):
    return StoredEvent(originator_id=stream, originator_version=version, topic="t", state=state)


@pytest.mark.parametrize(
    ("versions", "expected"),
    [([2], None), ([2], Head(1, b"other")), ([2], Head(0, b"one")), ([2, 1], Head(1, b"one"))],
)
def test_records_and_head_commit_together_or_not_at_all(store, versions, expected):
    store.insert_events([record(1)], advance=Advance("s", None, Head(1, b"one")))
    with pytest.raises(IntegrityError):
        store.insert_events(
            list(map(record, versions)), advance=Advance("s", expected, Head(2, b""))
        )
    assert (store.head("s"), store.read("s", 0, 9)) == (Head(1, b"one"), [(1, 1, "t", b"h", b"b")])
    assert store.insert_events([record(2)]) == [2]


@pytest.mark.parametrize("states", [[b"h"], [b"h\n"], [b"", b"h", b"\0\xff\n\n\0"]])
def test_a_missing_body_stays_distinct_from_an_empty_one(store, states):
    records = [record(version, state) for version, state in enumerate(states)]
    store.insert_events(records)
    assert store.select_events("s") == records


def test_blanking_removes_the_bodies_named_and_nothing_else(store):
    store.insert_events([*map(record, range(1, 6)), record(1, stream="other")])
    for runs in ((), ((1, 2), (4, 4)), ((2, 2), (9, 2**62))):
        store.blank("s", runs)
    store.scrub(["s"])
    states = [found.state for found in store.select_notifications(None, 10)]
    assert states == [b"h", b"h", b"h\nb", b"h", b"h\nb", b"h\nb"]


def test_a_commit_that_fails_after_its_row_was_sent_is_not_acknowledged(store):
    with store._database.connection() as driver:
        driver.execute(
            store._database.sql("""
                CREATE FUNCTION {}.refuse() RETURNS trigger LANGUAGE plpgsql
                    AS $$ BEGIN RAISE 'refused at commit'; END $$;
                CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON {}.turnledger_events
                    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {}.refuse()
            """)
        )
    with pytest.raises(StoreError, match="refused at commit"):
        store.insert_events([record(1)])
    assert store.read("s", 0, 9) == []
