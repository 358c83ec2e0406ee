from contextlib import closing

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.round_trips import TARGETS, requests_by_work
from turnledger.testing.support import commit
from turnledger_infrastructure.stores.base import FIRST, LAST
from turnledger_infrastructure.stores.postgres.store import PostgresStore


def test_a_request_waits_for_the_server_only_a_few_times(postgres_server, schema):
    found = requests_by_work(postgres_server, schema)
    assert {work: len(requests) for work, requests in found.items()} == TARGETS


def test_reading_ahead_changes_no_answer(url):
    version = st.sampled_from([FIRST, 0, 1, 2, 3, 4, 5, 100, 130, 131, LAST])
    streams = st.sampled_from(["short", "long", "absent"])

    @settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
    @given(streams, version, version, version, st.sampled_from([None, 1, 2]), st.booleans())
    def check(stream, ahead, first, last, limit, desc):
        def ask():
            return store.head(stream), store.read(stream, first, last, limit, desc=desc)

        with store._reading_ahead(stream, ahead):
            answer = ask()
        assert answer == ask()

    with closing(PostgresStore(url)) as store:
        commit(store, "short", 0, [b"{}"] * 3), commit(store, "long", 0, [b"{}"] * 130)
        check()


def test_after_one_fresh_answer_no_older_one_is_given(url):
    store, other = PostgresStore(url), PostgresStore(url)
    with closing(store), closing(other), store._reading_ahead("s"):
        commit(other, "s", 0, [b"{}"])
        assert store.head("s") is None
        assert store.max_notification_id() == 1
        assert store.head("s").version == 1
