import runpy
import sqlite3
from contextlib import closing

import pytest
from eventsourcing.domain import Aggregate
from eventsourcing.system import Follower, ProcessApplication

from support.adapters import database_url, die  # noqa: F401
from support.conversation import mend, spoil, turns, user
from support.manual import ROOT
from turnledger import InvalidArgument, Ledger, LogRewound, Message, SessionQuarantined, Usage
from turnledger.extend import message_of
from turnledger.integrations.eventsourcing import follow_ledger
from turnledger.testing.workers import Worker
from turnledger_infrastructure.record.feed import LogFeed

EXAMPLE = runpy.run_path(str(ROOT / "examples/forward_events.py"))


class Collector(Follower):
    def __init__(self, ledger=None, env=None, **options):
        super().__init__(env)
        self.seen = []
        follow_ledger(self, ledger, "log", **options)

    def policy(self, event, processing):
        self.seen.append(event)

    def pull(self):
        self.seen = []
        self.pull_and_process("log")
        return self.seen


class Noted(Aggregate):
    def __init__(self, position):
        self.position = position


class Noter(ProcessApplication):
    dies_at = None

    def policy(self, event, processing):
        self.position = event.position
        processing.collect_events(Noted(event.position))
        if self.dies_at == (event.position, "before"):
            die()

    def _take_snapshots(self, processing):
        if self.dies_at == (self.position, "after"):
            die()


def kept_in(path):
    return {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(path)}


def run(work, *arguments):
    with Worker(work, *arguments) as worker:
        return list(worker.reports())


def test_a_process_application_takes_each_event_once_across_kills(database_url, tmp_path):  # noqa: F811
    with Ledger(database_url) as ledger:
        for tenant in "ab":
            ledger.for_tenant(tenant).create().append(*turns(20))

    def work(report, dies_at):
        noter = Noter(kept_in(tmp_path / "noter.db"))
        noter.dies_at = dies_at
        follow_ledger(noter, Ledger(database_url), "log", all_tenants=True)
        noter.pull_and_process("log")
        noted = noter.recorder.select_notifications(None, 1000)
        report([noter.mapper.to_domain_event(each).position for each in noted])

    for moment in [(1, "before"), (5, "after"), (6, "before"), (70, "after")]:
        assert run(work, moment) == []
    assert run(work, None) == [list(range(1, 83))]


def test_the_example_bills_each_call_once_though_killed_after_a_report(url, tmp_path):
    with Ledger(url) as ledger:
        ledger.create().append(*[Message.assistant("Hi", usage=Usage(10))] * 3)

    def work(report, is_killed):
        billing = EXAMPLE["Billing"](sqlite3.connect(tmp_path / "billing.db"))
        send = billing.report
        billing.report = lambda *row: (send(*row), is_killed and die())
        EXAMPLE["Forwarder"](Ledger(url), billing, str(tmp_path / "f.db")).pull_and_process(
            "ledger"
        )
        report(billing.totals())

    assert run(work, True) == []
    assert run(work, False) == [{"default": 30}]


@pytest.mark.parametrize("grown", [0, 2, 9])
@pytest.mark.parametrize("how", ["restored", "replaced"])
def test_it_notices_another_log_however_far_that_has_grown(on_disk, path, tmp_path, how, grown):
    env, session = kept_in(tmp_path / "follower.db"), on_disk.create("s")
    if how == "restored":
        with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect("other.db")) as backup:
            live.backup(backup)
    session.append(*turns(1))
    assert len(Collector(on_disk, env).pull()) == 3
    with Ledger("sqlite:///other.db") as other:
        other.session("s", create=True).adopt([user("Since")] * grown)
        with pytest.raises(LogRewound, match="position 3"):
            Collector(other, env).pull()
    assert Collector(on_disk, env).pull() == []


def test_it_keeps_to_its_tenant_and_user_and_a_place_is_no_other_tenants(ledger, tmp_path):
    for tenant, name in (("other", "ann"), ("default", "ann"), ("default", "bob")):
        ledger.for_tenant(tenant).create(f"{tenant}-{name}", user=name)
    env = kept_in(tmp_path / "follower.db")
    assert [e.session_id for e in Collector(ledger, env).pull()] == ["default-ann", "default-bob"]
    assert [e.session_id for e in Collector(ledger.for_user("ann")).pull()] == ["default-ann"]
    with pytest.raises(LogRewound, match="another tenant"):
        Collector(ledger.for_tenant("other"), env).pull()
    with pytest.raises(InvalidArgument, match="one user"):
        Collector(ledger.for_user("ann"), all_tenants=True)
    with pytest.raises(InvalidArgument, match="already follows"):
        follow_ledger(Collector(ledger), ledger, "log")


def test_an_erasure_is_announced_and_is_no_rewind(ledger):
    ledger.create("s").append(user("secret"))
    early, late = Collector(ledger), Collector(ledger)
    assert message_of(early.pull()[-1]).text == "secret"
    ledger.erase(session_id="s", versions=[2])
    assert [(e.type, e.data.versions) for e in early.pull()] == [("erased", ((2, 2),))]
    assert [e.erased for e in late.pull()] == [False, True, False]
    assert "secret" not in repr(late.seen)


def test_damage_stops_it_with_nothing_missed_unless_it_asks_to_skip(on_disk, path, first_position):
    first, second, third = range(first_position, first_position + 3)
    on_disk.create("bad").append(user("Hi"))
    on_disk.create("good")
    spoil(path, "version = 2")
    strict, told = Collector(on_disk), []
    with pytest.raises(SessionQuarantined, match="bad"):
        strict.pull()
    assert [e.position for e in Collector(on_disk, on_damage=told.append).pull()] == [first, third]
    assert [(problem.stream.id, problem.version) for problem in told] == [("bad", 2)]
    mend(path, "version = 2")
    assert [e.position for e in strict.pull()] == [first, second, third]


def test_topics_are_event_types_and_what_they_pass_over_is_read_once(ledger, monkeypatch):
    session, follower = ledger.create("s"), Collector(ledger)
    follower.topics = ("created", "archived")
    session.append(*turns(50))
    assert [event.type for event in follower.pull()] == ["created"]
    starts, read = [], LogFeed.read
    monkeypatch.setattr(LogFeed, "read", lambda *given: starts.append(given[1]) or read(*given))
    session.archive()
    assert [event.type for event in follower.pull()] == ["archived"]
    assert min(starts) == 101
