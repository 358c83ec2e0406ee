import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import BigInteger, Column, select

from support.conversation import assistant, turns, user
from support.embedder import Topics
from turnledger import Ledger, ProjectionFailed
from turnledger.extend import AnyText, Projection, message_of
from turnledger_infrastructure.record.feed import LogFeed
from turnledger_projections.runner import builder


class Everything(Projection):
    name = "everything"
    poison = None

    def __init__(self):
        self.order = []
        self.rows = self.table("rows", Column("tenant", AnyText), Column("at", BigInteger))

    def apply(self, connection, events):
        for event in events:
            if (message := message_of(event)) and message.text == self.poison:
                raise ValueError
            connection.execute(self.rows.insert().values((event.tenant, event.position)))
        self.order += [event.position for event in events]

    def read(self, connection):
        return sorted(map(tuple, connection.execute(select(self.rows))))


class Apart(Everything):
    name = "apart"
    per_tenant = True


@pytest.fixture
def fed(monkeypatch):
    """How many events of each tenant have been read for views."""
    counts, read = Counter(), LogFeed.read

    def counting(*given):
        batch = read(*given)
        counts.update(event.tenant for event in (batch.events if batch else ()))
        return batch

    monkeypatch.setattr(LogFeed, "read", counting)
    return counts


def answers(ledger):
    listed = ledger.sessions()
    histories = [ledger.transcript(info.id) for info in listed]
    found = ledger.search("zebra train", limit=50)
    return listed, histories, found, ledger.knowledge(), ledger.usage(), ledger.tool_calls()


def test_a_query_reads_no_other_tenants_events(any_url, fed):
    with Ledger(any_url, embedder=Topics()) as ledger:
        for _ in range(2):
            ledger.for_tenant("big").create().append(*turns(20))
            ledger.create().append(user("zebra"))
            answers(ledger)
        assert fed == {"default": 4 * 7}
        assert {view.lag for view in ledger.views()} == {82}
        answers(ledger.for_tenant("big"))
        assert {view.lag for view in ledger.views()} == {0}


@pytest.mark.usefixtures("as_if_many")
def test_any_mix_of_queries_workers_and_erasures_equals_a_rebuild(any_url, monkeypatch):
    monkeypatch.setattr(builder, "_BATCH", 5)
    chance, embedder = random.Random(1), Topics()
    with Ledger(any_url, embedder=embedder) as ledger:
        tenants = [ledger.for_tenant(name) for name in "abc"]
        sessions = [(tenant, tenant.create(user="ann")) for tenant in tenants]
        for step in range(14):
            tenant, session = chance.choice(sessions)
            session.refresh()
            said = session.append(user(f"zebra n{step}"), assistant("train")).version - 1
            session.remember(f"fact {step % 5}", key="k")
            if step % 4 == 0:
                sessions.append((tenant, session.fork()))
            if step % 3 == 0:
                chance.choice(tenants).search("pony")
            if step % 7 == 3:
                tenant.erase(session_id=session.id, versions=[said])
            if step % 10 == 5:
                ledger.project()
        incremental = list(map(answers, tenants))
        embedded = Counter(text for text in embedder.seen if text.startswith("zebra n"))
        assert set(embedded.values()) == {1}
        assert {view.lag for view in ledger.views()} == {0}
        ledger.rebuild()
        assert list(map(answers, tenants)) == incremental


@pytest.mark.usefixtures("as_if_many")
def test_workers_and_queries_at_once_apply_each_event_once(
    durable_url, monkeypatch, first_position
):
    monkeypatch.setattr(builder, "_BATCH", 4)
    names = ["a", "b", "c", "d"]

    def work(name):
        apart = Apart()
        with Ledger(durable_url, tenant=name or "none", projections=[apart]) as ledger:
            for number in range(1, 5):
                if name is None:
                    assert not any(view.error for view in ledger.project())
                    continue
                ledger.create().append(*[user(f"zebra {name}")] * 4)
                ledger.query(apart, apart.read)
                found = ledger.search("zebra", limit=99)
                assert [hit.text for hit in found] == [f"zebra {name}"] * 4 * number

    apart = Apart()
    with Ledger(durable_url, projections=[apart]) as ledger:
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(work, [*names, None]))
        assert sorted(at - first_position for _, at in ledger.query(apart, apart.read)) == [
            *range(80)
        ]


def test_a_view_that_does_not_opt_in_gets_every_tenant_in_order(any_url):
    everything = Everything()
    with Ledger(any_url, projections=[everything]) as ledger:
        for name in "abab":
            ledger.for_tenant(name).create()
        rows = ledger.for_tenant("a").query(everything, everything.read)
        assert (rows, everything.order) == ([("a", 1), ("a", 3), ("b", 2), ("b", 4)], [1, 2, 3, 4])


@pytest.mark.parametrize("worker", [Ledger.project, Ledger.rebuild])
def test_a_view_that_fails_for_one_tenant_goes_on_for_the_others(any_url, worker, first_position):
    apart = Apart()
    apart.poison = "bad"
    with Ledger(any_url, projections=[apart]) as ledger:
        bad, good = ledger.for_tenant("bad"), ledger.for_tenant("good")
        bad.create().append(user("bad"))
        good.create()
        if worker is Ledger.rebuild:
            with pytest.raises(ProjectionFailed):
                ledger.rebuild()
        else:
            ledger.project()
        third = first_position + 2
        assert apart.order == [third]
        good.create()
        assert good.query(apart, apart.read) == [("good", third), ("good", third + 1)]
        with pytest.raises(ProjectionFailed):
            bad.query(apart, apart.read)
        assert (ledger.health().ok, ledger.views()[-1].lag) == (False, 2)
        apart.poison = None
        assert len(bad.query(apart, apart.read)) == 4
        assert (ledger.health().ok, ledger.views()[-1].lag) == (True, 0)


def test_a_restored_log_is_noticed_by_a_tenant_that_lost_nothing(url, path, first_position):
    with Ledger(url) as ledger:
        ledger.create("s")
        ledger.search("zebra")
    backup = path.read_bytes()
    with Ledger(url, tenant="other") as ledger:
        ledger.create("lost").append(user("zebra"))
        ledger.search("zebra")
    path.write_bytes(backup)
    with Ledger(url) as ledger:
        ledger.resume("s").append(user("pony"), assistant("pony"))
        assert len(ledger.search("pony")) == 2
        assert ledger.for_tenant("other").search("zebra") == []
        assert f"position {first_position + 2}" in ledger.health().warnings[0]
