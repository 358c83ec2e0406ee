"""SIGKILL at random moments: while opening, creating, appending and recovering."""

import random
import time
from contextlib import ExitStack
from importlib import import_module
from itertools import count, groupby

import pytest

from support.conversation import user
from turnledger import Conflict, Ledger
from turnledger.testing.workers import Worker

AT_ONCE = 2


def commit_of(victim, number):
    chance = random.Random(f"{victim} {number}")
    size = chance.randint(1, 4)
    padding = "." * chance.choice([0, 0, 0, 300, 5_000, 40_000])
    return [f"{victim} {number} {part} {padding}" for part in range(size)]


def write(report, url, victim, session_id):
    report("started")
    session = Ledger(url).session(session_id, create=True)
    for number in count():
        while True:
            try:
                receipt = session.append(*map(user, commit_of(victim, number)))
                break
            except Conflict:
                session.refresh()
        report(receipt.version)


def kill_some(url, victims, chance):
    """Return each victim's session, and the versions that it was given."""
    # Now and then they share a session, and every few rounds they start new ones.
    sessions = {victim: f"s{victim // 8}-{chance.randrange(3)}" for victim in victims}
    with ExitStack() as stack:
        workers = {v: stack.enter_context(Worker(write, url, v, sessions[v])) for v in victims}
        for victim, worker in workers.items():
            assert worker.next_report() == "started"
            is_early = chance.random() < 0.15
            versions = [] if is_early else [worker.next_report()]
            time.sleep(chance.uniform(0, 0.03 if is_early else 0.008))
            assert not worker.has_ended, list(worker.reports())
            worker.kill()
            yield victim, sessions[victim], [*versions, *worker.reports()]


def commits_in(ledger, session_id):
    """Check that each is whole, and give its victim, its number and its last version."""
    history = ledger.session(session_id).history()
    for key, group in groupby(history, lambda message: message.text.split()[:2]):
        messages, (victim, number) = list(group), map(int, key)
        assert [message.text for message in messages] == commit_of(victim, number)
        yield victim, number, messages[-1].version


@pytest.fixture(autouse=True)
def warm_parent(kind, tmp_path):
    """Otherwise every victim would spend its short life importing modules."""
    import_module(f"turnledger_infrastructure.stores.{kind}")
    with Ledger(f"sqlite:///{tmp_path}/warm.db") as ledger:
        ledger.create("s").append(user("hello"))


@pytest.mark.long
def test_kills_lose_no_acknowledged_event_and_leave_no_partial_commit(
    kind, store_url, times, chance, figures, first_position
):
    kills, acknowledged, sessions = times(short=12, full=1000), {}, set()
    for first in range(0, kills, AT_ONCE):
        for victim, id, versions in kill_some(store_url, range(first, first + AT_ONCE), chance):
            acknowledged[victim] = versions
            sessions.add(id)

    with Ledger(store_url) as ledger:
        stored = {victim: [] for victim in acknowledged}
        for id in filter(ledger.exists, sessions):
            for victim, number, version in commits_in(ledger, id):
                assert number == len(stored[victim])
                stored[victim].append(version)
        for victim, versions in acknowledged.items():
            assert versions in (stored[victim], stored[victim][:-1])
        ledger.create("after")
        report = ledger.verify()
        assert report.problems == []
        assert ledger.events(session_id="after")[0].position == report.events + first_position - 1

    given, kept = (sum(map(len, each.values())) for each in (acknowledged, stored))
    figures(
        f"{kind}: {kills} kills, {given} acknowledged commits all kept, "
        f"{kept - given} unacknowledged but whole, none partial"
    )
