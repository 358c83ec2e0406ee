"""Work on a whole log stays in proportion to it. These count reads, and time nothing."""

from collections import Counter

import pytest

from support.conversation import sql, turns, user
from turnledger import Ledger
from turnledger_infrastructure.record import feed
from turnledger_infrastructure.stores import base
from turnledger_infrastructure.stores.sqlite.store import SqliteStore
from turnledger_projections.runner import builder


class Watched(SqliteStore):
    def __init__(self, path):
        super().__init__(path)
        self.counts, self.most_bytes = Counter(), 0

    def read(self, stream, *arguments, **options):
        rows = super().read(stream, *arguments, **options)
        self.counts[stream.rpartition("/")[2]] += len(rows)
        self.most_bytes = max(self.most_bytes, sum(len(row[4] or b"") for row in rows))
        return rows

    def select_notifications(self, *arguments, **options):
        page = super().select_notifications(*arguments, **options)
        self.counts["in order"] += len(page)
        self.most_bytes = max(self.most_bytes, sum(len(found.state) for found in page))
        return page

    def events_of(self, *arguments, **options):
        page = super().events_of(*arguments, **options)
        self.counts["in order"] += len(page.events)
        self.most_bytes = max(self.most_bytes, sum(len(found.state) for found in page.events))
        return page

    def streams_of(self, *arguments):
        self.counts["listings"] += 1
        return super().streams_of(*arguments)

    def streams(self):
        self.counts["listings"] += 1
        return super().streams()


@pytest.fixture
def store(path):
    return Watched(path)


@pytest.fixture
def ledger(store):
    with Ledger(store) as ledger:
        yield ledger


def copy(ledger):
    with Ledger("memory://") as destination:
        assert ledger.copy_to(destination).ok


@pytest.mark.parametrize(
    ("work", "passes"),
    [(Ledger.rebuild, 1), (copy, 2), (lambda ledger: ledger.erase(user="nobody"), 2)],
)
def test_the_order_is_walked_no_more_often_than_needed(ledger, store, work, passes):
    """An erasure looks for a user as an owner, and then as an actor."""
    ledger.create("s").append(*turns(100))
    store.counts.clear()
    work(ledger)
    assert store.counts["in order"] // 201 == passes


@pytest.mark.parametrize("work", [Ledger.verify, Ledger.rebuild, copy])
def test_large_messages_are_read_a_few_at_a_time(ledger, store, monkeypatch, work):
    for module in (base, feed):
        monkeypatch.setattr(module, "_MOST_BYTES", 20_000)
    ledger.create("s").append(*[user("x" * 5000)] * 100)
    store.most_bytes = 0
    work(ledger)
    assert 0 < store.most_bytes < 100_000


def test_a_chain_of_forks_is_not_climbed_again_for_each(ledger, store):
    session = ledger.create("root")
    for number in range(30):
        session = session.fork(f"fork {number}")
    store.counts.clear()
    assert ledger.verify().ok
    assert max(count for name, count in store.counts.items() if name != "in order") <= 4


def test_verifying_one_session_reads_no_other_that_is_damaged(ledger, store, path):
    for id in ("sound", "damaged"):
        ledger.create(id).append(user("q"))
    sql(
        path,
        "UPDATE turnledger_events SET body = NULL WHERE stream LIKE '%/damaged' AND version = 2",
    )
    assert ledger.info("damaged").status == "damaged"
    store.counts.clear()
    assert ledger.verify(session_id="sound").ok
    assert (store.counts["damaged"], ledger.views()[0].lag) == (0, 0)


def test_a_view_looks_through_every_stream_once_however_many_gaps(ledger, store, path, monkeypatch):
    monkeypatch.setattr(builder, "_BATCH", 2)
    kept, removed = ledger.create("kept"), ledger.create("removed")
    for message in turns(5):
        removed.append(message)
        kept.append(message)
    sql(path, "DELETE FROM turnledger_events WHERE stream LIKE '%removed'")
    assert (ledger.info("removed").status, store.counts["listings"]) == ("damaged", 1)
