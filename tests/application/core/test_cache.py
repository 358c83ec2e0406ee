"""A new handle reads only what is new, and is never wrong for it."""

import random
import sqlite3
from contextlib import closing

import pytest

from turnledger import Ledger, Message, SessionErased, SessionNotFound, SessionQuarantined, ToolCall
from turnledger.core import cache

TURN = Message.user("question"), Message.assistant("answer")


def rows_read(ledger, work):
    store, rows = ledger._scope.log.store, []
    read = store.read
    store.read = lambda *given, **options: rows.extend(found := read(*given, **options)) or found
    try:
        work()
    finally:
        del store.read
    return len(rows)


def test_a_request_costs_the_same_however_long_the_history():
    ledger, costs = Ledger("memory://"), []
    for turns in (60, 600):
        session = ledger.create(id := f"s{turns}", user=id)
        for number in range(turns):
            session.append(*TURN, key=f"k{number}")
            if number % 30 == 29:
                session.compact()

        def request(id=id):
            again = ledger.session(id, user=id)
            again.append(*TURN, key=f"new{again.version}")
            again.checkpoint(goal=str(again.version))
            again.compact(keep_turns=1)
            ledger.briefing(user=id)

        request()
        costs.append(rows_read(ledger, request))
    assert costs[1] <= costs[0] * 1.2


def test_a_cached_handle_equals_a_fresh_one_whatever_other_processes_do(url):
    chance = random.Random(7)
    steps = [
        lambda s, _: s.append(Message.user(f"said {s.version}"), Message.assistant("ok")),
        lambda s, _: s.append(
            Message.assistant(tool_calls=[ToolCall("c", "t")]), Message.tool_result("c", "r")
        ),
        lambda s, _: s.compact(keep_turns=1),
        lambda s, _: s.checkpoint(completed=[f"step {s.version}"]),
        lambda s, _: s.label({"at": str(s.version)}),
        lambda s, _: s.retract(
            s.context()[-1:] if not any(m.result for m in s.context()[-1:]) else []
        ),
        lambda s, ledger: ledger.erase(session_id="s", versions=[chance.randint(1, s.version)]),
    ]

    def seen(s):
        return s.context(), s.version, s.labels, s.user, s.note(), s.status

    with Ledger(url) as ours, Ledger(url) as theirs:
        ours.create("s", user="alice")
        for _ in range(150):
            ledger = chance.choice([ours, theirs])
            chance.choices(steps, [6, 2, 2, 3, 1, 1, 1])[0](ledger.session("s"), ledger)
            assert seen(ours.session("s")) == seen(ours.replay("s"))


def test_erased_text_leaves_the_cache_and_other_tenants_stay_in_it(url):
    with Ledger(url) as ours, Ledger(url) as theirs:
        for ledger in (ours, other := ours.for_tenant("other")):
            ledger.create("s", history=TURN * 50)
            ledger.resume("s")
        theirs.erase(session_id="s")
        assert rows_read(other, lambda: other.resume("s")) < 20
        assert [key[0] for key in ours._scope.log.cache._kept] == ["other"]
        with pytest.raises(SessionErased):
            ours.resume("s")
        theirs.create("s")
        assert ours.resume("s").context() == []


def test_the_cache_opens_nobody_elses_session():
    ledger = Ledger("memory://")
    ledger.create("s", user="alice", history=TURN)
    ledger.resume("s")
    for reach in (
        lambda: ledger.for_user("bob").resume("s"),
        lambda: ledger.session("s", user="bob"),
        lambda: ledger.for_user("bob").session("s", user="alice"),
        lambda: ledger.for_tenant("other").resume("s"),
    ):
        with pytest.raises(SessionNotFound):
            reach()
    ledger.acting_as("bot").resume("s").append(*TURN)
    assert ledger.events(session_id="s")[-1].actor == "bot"


def test_damage_that_verify_finds_is_not_hidden_by_the_cache(on_disk, path):
    on_disk.create("s", history=TURN)
    on_disk.resume("s")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE turnledger_events SET body = x'7b7d' WHERE version = 2")
    assert not on_disk.verify().ok
    with pytest.raises(SessionQuarantined):
        on_disk.resume("s")


def test_a_store_that_is_restored_is_read_afresh(on_disk, url, path, tmp_path):
    on_disk.create("s")
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        lost = on_disk.resume("s")
        lost.append(*TURN * 10)
        lost.checkpoint(goal="lost")
        assert on_disk.resume("s").note().goal == "lost"
        backup.backup(live)
    with Ledger(url) as other:
        other.resume("s").append(*[Message.user("anew")] * 30)
    assert {m.text for m in on_disk.resume("s").context()} == {"anew"}
    assert not on_disk.resume("s").note().goal


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 500_000)
    ledger = Ledger("memory://")
    for number in range(20):
        ledger.resume(ledger.create(str(number), history=[Message.user("x" * 50_000)]).id)
    assert [key[2] for key in ledger._scope.log.cache._kept] == ["16", "17", "18", "19"]
