import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from support import warm
from support.conversation import (
    assistant,
    calls,
    result,
    texts,
    turns,
    user,
)
from turnledger import (
    Conflict,
    KeyReused,
    Ledger,
    Receipt,
    SessionHeld,
)
from turnledger.testing.workers import Worker, team
from turnledger_domain.session.aggregate import Session

pytestmark = pytest.mark.every_store


def test_of_two_writers_one_wins_and_the_other_writes_nothing(ledger):
    first, second = ledger.create("s"), ledger.resume("s")
    first.append(user("first"))
    for _ in range(2):
        with pytest.raises(Conflict) as conflict:
            second.append(user("second"))
    assert conflict.value.retryable
    assert second.context() == []
    second.refresh()
    second.append(user("second"))
    assert texts(ledger.resume("s").context()) == ["first", "second"]


@pytest.mark.parametrize(
    "command",
    [
        lambda s: s.adopt([user("x")]),
        lambda s: s.rewrite([]),
        lambda s: s.retract([2]),
        lambda s: s.compact(keep_turns=0),
        lambda s: s.archive(),
        lambda s: s.append(result("a")),
    ],
)
def test_whatever_rests_on_an_old_conversation_conflicts(ledger, command):
    session = ledger.create("s")
    session.append(*turns(1))
    ledger.resume("s").append(calls("a"))
    with pytest.raises(Conflict):
        command(session)
    assert ledger.session("s").version == 4


def test_commits_that_leave_the_conversation_alone_cause_no_conflict(ledger):
    session = ledger.create("s")
    session.append(user("q"))
    other = ledger.resume("s")
    other.label(["vip"])
    other.retitle("Title")
    other.pin(2)
    other.inject("note")
    session.append(user("r"))
    assert (session.labels, texts(session.context())) == ({"vip": ""}, ["q", "note", "r"])


def test_labelling_from_an_old_handle_does_not_excuse_its_next_append(ledger):
    old = ledger.create("s")
    ledger.resume("s").append(user("unseen"))
    old.label(["vip"])
    with pytest.raises(Conflict):
        old.append(assistant("reply to nothing"))


def test_a_repeated_key_returns_the_first_receipt_from_any_handle(ledger):
    session = ledger.create("s")
    stale = ledger.resume("s")
    assert session.append(*turns(1), key="k") == Receipt(3)
    session.append(user("more"))
    session.archive()
    for handle in (session, stale, ledger.session("s")):
        assert handle.append(*turns(1), key="k") == Receipt(3, duplicate=True)
        with pytest.raises(KeyReused):
            handle.append(user("other"), key="k")
    assert ledger.session("s").version == 5


def test_a_retry_whose_first_try_landed_can_carry_straight_on(ledger):
    retrying = ledger.create("s")
    ledger.resume("s").append(user("q"), key="k")
    assert retrying.append(user("q"), key="k").duplicate
    assert retrying.append(assistant("a")).version == 3


def test_a_key_holds_for_1000_commits_whatever_was_compacted():
    with Ledger("memory://") as ledger:
        session = ledger.create("s")
        session.append(user("first"), key="first")
        for number in range(997):
            session.append(*turns(1), key=f"k{number}")
            if number in (400, 990):
                session.compact(keep_turns=1)
        assert session.append(user("first"), key="first") == Receipt(2, duplicate=True)
        assert ledger.resume("s").append(user("first"), key="first") == Receipt(2, duplicate=True)


@pytest.mark.long
def test_threads_share_a_ledger(ledger, first_position):
    ledger.create("shared")

    def work(name):
        own = ledger.create(name)
        for number in range(10):
            own.append(user(f"{name} {number}"))
            assert ledger.info(name).messages == number + 1
            while True:
                with suppress(Conflict):
                    ledger.resume("shared").append(user(f"{name} {number}"))
                    break

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, "abcdef"))
    assert len(set(texts(ledger.resume("shared").context()))) == 60
    assert [event.position - first_position for event in ledger.events()] == list(range(127))


def python(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return warm.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def race(report, meet, url, name):
    meet()
    ledger = Ledger(url)
    session, done = ledger.session("s", create=True), 0
    while done < 20:
        try:
            session.append(user(name), assistant(name))
            done += 1
            ledger.sessions()
        except Conflict:
            session.refresh()
    report("done")


@pytest.mark.long
def test_processes_racing_from_first_start_never_interleave_a_turn(durable_url):
    with team(race, [(durable_url, name) for name in "abcd"]) as racers:
        assert [list(racer.reports()) for racer in racers] == [["done"]] * 4
    with Ledger(durable_url) as ledger:
        said = texts(ledger.resume("s").context())
        assert said[::2] == said[1::2]
        assert sorted(said) == sorted("abcd" * 40)
        assert ledger.info("s").messages == 160


def write(report, url):
    session = Ledger(url).session("s", create=True)
    while True:
        report(session.append(*[user("x" * 5000)] * 5).version)


def test_a_killed_writer_loses_nothing_acknowledged_and_leaves_no_half_commit(durable_url):
    for commits in (1, 7, 30):
        with Worker(write, durable_url) as writer:
            versions = [writer.next_report() for _ in range(commits)]
            writer.kill()
            acknowledged = [*versions, *writer.reports()][-1]
        with Ledger(durable_url) as ledger:
            assert ledger.resume("s").version in (acknowledged, acknowledged + 5)
            assert ledger.verify().ok


TORN = """
import os, sys
from turnledger import *
session = Ledger(sys.argv[1]).create("s")
session.append(Message.user("acknowledged"))
print(os.path.getsize(sys.argv[2]), flush=True)
session.append(Message.assistant("x" * 100_000))
os._exit(0)
"""


def test_a_torn_write_is_dropped_and_the_session_resumes(url, path):
    with python(TORN, url, f"{path}-wal") as writer:
        whole = int(writer.stdout.readline())
    os.truncate(f"{path}-wal", whole + 50_000)
    with Ledger(url) as ledger:
        session = ledger.resume("s")
        assert (texts(session.context()), session.interrupted) == (["acknowledged"], True)
        assert session.append(assistant("again")).version == 3
        assert ledger.verify().ok


def die_in_a_tool(report, url):
    session = Ledger(url).create("s")
    session.append(user("pay"), calls("a", name="pay"))
    report(session.start_call("a").key)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_during_a_tool_leaves_the_session_held_with_the_same_key(durable_url):
    with Worker(die_in_a_tool, durable_url) as agent:
        [key] = agent.reports()
    with Ledger(durable_url) as ledger, pytest.raises(SessionHeld) as held:
        ledger.resume("s")
    assert [(c.name, c.state, c.key) for c in held.value.open_calls] == [("pay", "started", key)]


def test_a_handle_that_is_interrupted_takes_no_event_twice(ledger, monkeypatch):
    session, follow = ledger.create("s"), Session.follow

    def interrupted(state, *arguments):
        unknown = follow(state, *arguments)
        if state.version == 3:
            monkeypatch.undo()
            raise KeyboardInterrupt
        return unknown

    monkeypatch.setattr(Session, "follow", interrupted)
    with pytest.raises(KeyboardInterrupt):
        session.append(user("refund it"), calls("c1"))
    session.refresh()
    assert [call.id for call in session.open_calls] == ["c1"]
