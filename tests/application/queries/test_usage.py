"""Each model call counts once, in every figure, whatever happens to it afterwards."""

import random
import runpy
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from msgspec.structs import replace
from sqlalchemy import select

from support.conversation import calls, result, user
from support.guarding import too_long
from support.manual import ROOT
from turnledger import (
    Conflict,
    ContextGuard,
    InvalidArgument,
    Ledger,
    LedgerError,
    Message,
    ReplyIncomplete,
    SessionArchived,
    SessionErased,
    Summary,
    Usage,
)
from turnledger.extend import charge_of
from turnledger_infrastructure.record import writer
from turnledger_projections.runner import builder
from turnledger_projections.usage import UsageView

TokensPerTenant = runpy.run_path(str(ROOT / "examples/own_projection.py"))["TokensPerTenant"]
COUNTS = {"prompt_tokens": 100, "completion_tokens": 10}


def reply(text="Hi", tokens=10, model="m"):
    return Message.assistant(text, model=model, usage=Usage(tokens))


def answer(text="ok"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": COUNTS, "model": "m-2026"}


def ask(session, send=lambda **_: answer()):
    return ContextGuard(8000).call(session, send, format="openai-chat", model="m")


def begin(session):
    request = {"model": "m", "messages": []}
    session.commit(lambda batch: batch.begin_model_call("openai-chat", request))


def totals(ledger, by, **period):
    return {getattr(row, by): (row.calls, row.total) for row in ledger.usage(by=by, **period)}


def spent(ledger):
    """After checking that the catalog and each session's calls agree."""
    rows = totals(ledger, "session", imports=True)
    for info in ledger.sessions(limit=None):
        own = [call for call in ledger.calls(info.id) if call.session_id == info.id]
        assert (len(own), sum(c.usage.total for c in own if c.usage)) == rows.get(info.id, (0, 0))
        assert info.tokens == rows.get(info.id, (0, 0))[1]
    (row,) = ledger.usage(by=(), imports=True)
    return row.calls, row.total


def test_every_attempt_summary_and_extraction_counts_once_in_every_figure(any_url):
    view = TokensPerTenant()
    with Ledger(any_url, projections=[view]) as ledger:
        session = ledger.create("s", user="alice")
        session.append(user("1"))
        ask(session)
        session.append(user("2"))
        ask(session, lambda **_: answer(""))

        def overtaken(**_):
            ledger.session("s").append(user("3"))
            return answer("lost")

        with pytest.raises(Conflict) as lost:
            ask(session, overtaken)
        session.refresh()
        session.append(*Message.parse("openai-chat", lost.value.reply), user("4"))
        with pytest.raises(ZeroDivisionError):
            ask(session, lambda **_: 1 / 0)
        session.bridge(extractor=lambda _: Summary('{"items": []}', usage=Usage(7), model="small"))
        session.compact(
            lambda _: Summary("s", usage=Usage(1, 2, 3, 4), model="small"), keep_turns=0
        )
        assert spent(ledger) == (6, 347)
        assert totals(ledger, "model") == {"m": (1, 0), "m-2026": (3, 330), "small": (2, 17)}
        assert ledger.usage(by="purpose")[2].cache_write_tokens == 4
        assert ledger.query(view, view.read) == {"default": 347}
        ledger.erase(user="alice")
        assert ledger.query(view, view.read) == {"default": 347}
        assert totals(ledger, "purpose") == {
            "extraction": (1, 7),
            "reply": (4, 330),
            "summary": (1, 10),
        }


def test_a_worker_whose_turn_was_taken_over_still_pays(ledger, clock):
    session = ledger.create("s")

    def slow(**_):
        clock.advance(61)
        with ledger.session("s").turn(user("Hello?")):
            return answer()

    with pytest.raises(Conflict), session.turn(user("Hi")):
        ask(session, slow)
    assert spent(ledger) == (1, 110)


def test_an_overflow_and_its_retry_are_two_calls(ledger):
    session, answers = ledger.create("s"), [answer(), too_long()]
    for _ in range(6):
        session.append(user("word " * 200), Message.assistant("ok"))
    session.append(user("And?"))

    def send(**_):
        if isinstance(found := answers.pop(), Exception):
            raise found
        return found

    ask(session, send)
    assert spent(ledger) == (2, 110)


@pytest.mark.parametrize("finish", ["stop", "length", None])
def test_a_stream_counts_however_it_ends(ledger, finish):
    session = ledger.create("s")
    session.append(user("Hi"))
    choice = {"index": 0, "delta": {"role": "assistant", "content": "He"}, "finish_reason": finish}
    chunks = [{"object": "chat.completion.chunk", "choices": [choice], "usage": COUNTS}]
    stream = ContextGuard(8000).stream(session, lambda **_: chunks, format="openai-chat", model="m")
    if finish:
        list(stream)
    else:
        with pytest.raises(ReplyIncomplete):
            list(stream)
    assert spent(ledger) == (1, 110)


def test_a_plain_reply_counts_even_if_it_cost_what_the_last_one_did(ledger):
    session, same = ledger.create("s"), Message.assistant("ok", usage=Usage(100, 10))
    session.append(user("1"))
    ask(session)
    session.append(same, same)
    ask(session, lambda **_: answer(""))
    session.append(same)
    assert spent(ledger) == (5, 550)


@pytest.mark.parametrize("on", ["ending", "message", "both"])
@pytest.mark.parametrize("gap", [None, 0, 40])
def test_a_hosts_own_call_counts_once_wherever_it_gives_the_usage(ledger, on, gap):
    session = ledger.create("s")
    message = Message.assistant("Hi", usage=None if on == "ending" else Usage(10))
    begin(session)

    def end(batch):
        batch.end_model_call(1, usage=None if on == "message" else Usage(10))
        if gap is None:
            batch.append(message)

    session.commit(end)
    if gap is not None:
        for number in range(gap):
            session.retitle(str(number))
        session.append(message)
    assert spent(ledger) == (1, 10)
    assert totals(ledger, "model") == {"m": (1, 10)}
    session.append(user("Again"), reply())
    assert spent(ledger) == (2, 20)


def test_an_attempt_counts_once_whether_it_ends_twice_or_never(ledger):
    session = ledger.create("s")
    begin(session)
    begin(session)
    for _ in range(2):
        session.commit(lambda batch: batch.end_model_call(2, usage=Usage(10)))
    assert spent(ledger) == (2, 10)


MOVES = {
    "fork": lambda ledger, session: session.fork(),
    "handoff": lambda ledger, session: session.handoff(),
    "retry": lambda ledger, session: ledger.session("s").append(user("Hi"), reply(), key="k"),
    "history": lambda ledger, session: ledger.create(history=session.context()),
    "append": lambda ledger, session: ledger.create().append(*session.context()),
    "again": lambda ledger, session: session.adopt(session.context()),
    "stage": lambda ledger, session: session.commit(lambda b: b.stage(b.context()[-1])),
    "edit": lambda ledger, session: session.rewrite(
        [replace(message, name="edited") for message in session.context()]
    ),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_reply_or_a_tool_call_never_counts_again(ledger, move):
    session = ledger.create("s")
    session.append(user("Refund"), calls("c1"), result("c1"))
    session.append(user("Hi"), reply(), key="k")
    MOVES[move](ledger, session)
    assert spent(ledger) == (1, 10)
    assert [(c.session_id, c.version, c.state) for c in ledger.tool_calls()] == [
        ("s", 3, "succeeded")
    ]


def test_a_foreign_history_is_left_off_the_bill_unless_it_is_asked_for(ledger):
    ledger.create("s", history=[user("Hi"), reply()]).append(user("More"), reply(tokens=5))
    assert totals(ledger, "purpose") == {"reply": (1, 5)}
    assert sum(charge.usage.total for e in ledger.events() if (charge := charge_of(e))) == 5
    assert totals(ledger, "purpose", imports=True) == {"import": (1, 10), "reply": (1, 5)}
    assert spent(ledger) == (2, 15)


@pytest.mark.parametrize("which", [{}, {"versions": [3]}], ids=["whole", "part"])
def test_what_a_foreign_history_calls_its_model_is_erased_with_it(on_disk, path, which):
    on_disk.create("s", history=[user("Hi"), reply(model="ZQMARKER")])
    assert totals(on_disk, "model", imports=True) == {"ZQMARKER": (1, 10)}
    on_disk.erase(session_id="s", **which)
    assert totals(on_disk, "model", imports=True) == {None: (1, 10)}
    assert not [
        file for file in path.parent.glob(f"{path.name}*") if b"ZQMARKER" in file.read_bytes()
    ]


def by_the_guard(session, meanwhile):
    ask(session, lambda **_: meanwhile() and answer())


def by_a_stream(session, meanwhile):
    choice = {"index": 0, "delta": {"role": "assistant", "content": "He"}, "finish_reason": "stop"}
    chunks = [{"object": "chat.completion.chunk", "choices": [choice], "usage": COUNTS}]
    guard = ContextGuard(8000)
    list(guard.stream(session, lambda **_: meanwhile() and chunks, format="openai-chat", model="m"))


def by_a_summarizer(session, meanwhile):
    summary = Summary("s", usage=Usage(110), model="m")
    session.compact(lambda _: meanwhile() and summary, keep_turns=0)


def by_a_host(session, meanwhile):
    def end(batch):
        batch.end_model_call(1)
        batch.append(reply(tokens=110))

    begin(session)
    meanwhile()
    for _ in range(2):  # The first may be a Conflict, and a retry must not pay again.
        with suppress(LedgerError):
            session.commit(end)
        with suppress(LedgerError):
            session.refresh()
    session.commit(end)


@pytest.mark.parametrize("ending", ["erased", "archived"])
@pytest.mark.parametrize("call", [by_the_guard, by_a_stream, by_a_summarizer, by_a_host])
def test_a_call_is_paid_for_though_its_session_ends_during_it(ledger, call, ending):
    session = ledger.acting_as("alice").create("s", user="alice")
    session.append(user("word " * 200), Message.assistant("ok"), user("Hi"))
    ends = {
        "erased": lambda: ledger.erase(user="alice"),
        "archived": lambda: ledger.session("s").archive() or True,
    }
    with pytest.raises((SessionErased, SessionArchived, Conflict)):
        call(session, ends[ending])
    for _ in range(2):
        assert totals(ledger, "user") == {"alice" if ending == "archived" else None: (1, 110)}
        assert spent(ledger) == (1, 110) and None not in totals(ledger, "model")
        ledger.rebuild()
    assert ledger.verify().ok
    assert ending == "archived" or "alice" not in repr(ledger.events())


def test_a_late_charge_is_its_tenants_and_goes_with_a_copy(any_url):
    with Ledger(any_url, tenant="acme") as ledger, Ledger("memory://", tenant="acme") as copy:
        session = ledger.create("s")
        with pytest.raises(SessionErased), session.turn(user("Hi")):
            by_the_guard(session, lambda: ledger.erase(session_id="s") and ledger.create("s"))
        ledger.copy_to(copy)
        assert totals(ledger, "session") == totals(copy, "session") == {None: (1, 110)}
        assert ledger.for_tenant("other").usage() == []


@pytest.mark.every_store
def test_counts_outlive_erasure_a_rebuild_and_a_copy_without_the_person(ledger):
    for name in ("alice", "bob", "carol"):
        ledger.create(f"{name}-chat", user=name).append(user("Hi"), reply())
    with Ledger("memory://") as copy:
        ledger.copy_to(copy)
        assert copy.usage(by="user") == ledger.usage(by="user")
        ledger.erase(user="alice")
        ledger.erase(session_id="bob-chat")
        ledger.erase(session_id="carol-chat", versions=[1, 2, 3])
        ledger.copy_to(copy)
        for each in (ledger, copy) * 2:
            rows = [(r.user, r.session, r.total) for r in each.usage(by=("user", "session"))]
            assert rows == [("carol", "carol-chat", 10), (None, None, 20)]
            assert each.for_user("alice").usage() == []
            assert spent(each) == (3, 30)
            view = each._scope.runner.view(UsageView)
            for table in view.projection.metadata.tables.values():
                stored = repr(view.query(lambda db, t=table: db.execute(select(t)).all()))
                assert "carol" in stored and "alice" not in stored and "bob" not in stored
            each.rebuild()
    ledger.create("alice-chat", user="dave").append(reply(tokens=1))
    assert totals(ledger.for_user("dave"), "session") == {"alice-chat": (1, 1)}


def test_a_tenant_and_a_user_see_only_their_own(ledger):
    ledger.create("a", user="alice").append(reply(tokens=1), calls("c1"))
    ledger.create("b").append(reply(tokens=2), calls("c1"))
    ledger.for_tenant("other").create("a", user="alice").append(reply(tokens=4), calls("c1"))
    bob = ledger.for_user("bob")
    assert totals(ledger, "user") == {"alice": (1, 1), None: (1, 2)}
    assert (bob.usage(), bob.tool_calls()) == ([], [])
    ledger.session("b", user="bob")
    assert totals(bob, "session") == {"b": (1, 2)}
    assert [(call.session_id, call.user) for call in bob.tool_calls()] == [("b", "bob")]
    assert ledger.tenants() == ["default", "other"]
    with pytest.raises(InvalidArgument, match="one user"):
        bob.tenants()


@pytest.mark.every_store
def test_days_are_utc_and_a_period_leaves_out_its_end(ledger, clock):
    session, midnight = ledger.create("s"), datetime(2026, 3, 2, tzinfo=UTC)
    for tokens, time in ((1, midnight - timedelta(microseconds=1)), (2, midnight)):
        clock.now = time
        session.append(reply(tokens=tokens))
    first, second = {date(2026, 3, 1): (1, 1)}, {date(2026, 3, 2): (1, 2)}
    assert totals(ledger, "day") == first | second
    tokyo = midnight.astimezone(timezone(timedelta(hours=9)))
    for edge in (midnight, midnight.replace(tzinfo=None), midnight.date(), "2026-03-02", tokyo):
        assert totals(ledger, "day", until=edge) == first
        assert totals(ledger, "day", since=edge) == second


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": ("day", "tenant")}, "Use one of: day, model"),
        ({"since": "last week"}, "since must be a time"),
        ({"since": "2026-03-02", "until": "2026-03-01"}, "is before since"),
    ],
)
def test_a_bad_question_is_refused(ledger, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        ledger.usage(**options)


@pytest.mark.every_store
def test_nonsense_from_a_provider_breaks_no_view(ledger):
    session = ledger.create("s")
    begin(session)
    facts = {"usage": Usage(2**63 - 1, -5, 3), "model": "\0" + "m" * 9000}
    session.commit(lambda batch: batch.end_model_call(1, **facts))
    assert totals(ledger, "model") == {"\0" + "m" * 255: (1, 3)}


@pytest.mark.parametrize("batch", [1, 500])
def test_format_1_is_counted_until_it_is_erased(ledger, monkeypatch, batch):
    monkeypatch.setattr(builder, "_BATCH", batch)
    session = ledger.create("s")
    with monkeypatch.context() as old:
        old.setattr("turnledger.core.commit.Commit", lambda *fields: writer.Commit(*fields[:9]))
        session.append(user("1"))
        ask(session)
        plain = session.append(user("2"), reply()).version
    session.append(user("3"), reply(tokens=1))
    assert spent(ledger) == (3, 121)
    ledger.erase(session_id="s", versions=[plain])
    assert spent(ledger) == (2, 111)
    ledger.erase(session_id="s")
    assert spent(ledger) == (1, 1)


def test_any_mix_of_changes_and_queries_equals_a_rebuild(ledger, monkeypatch):
    monkeypatch.setattr(builder, "_BATCH", 7)
    chance, ids, paid = random.Random(3), [ledger.create().id], 0

    def answers():
        return ledger.usage(by=("user", "session", "model")), ledger.tool_calls(limit=None)

    for step in range(24):
        session, id = ledger.session(chance.choice(ids)), f"c{step % 2}"
        made = session.append(user("Go"), replace(calls(id), usage=Usage(step + 1))).version
        paid += step + 1
        if step % 2:
            answers()
            session.start_call(id)
        last = session.resolve(id, result="done", is_error=step % 3 == 0).version
        if step % 3 == 0:
            answers()
        if step % 4 == 0:
            ids.append(session.fork().id)
        if step % 5 == 4 and session.user is None:
            ids.append(ledger.create(user=f"u{step}").id)
        if step % 6 == 5:
            ledger.erase(session_id=session.id, versions=[chance.choice([made, last])])
    ledger.erase(session_id=ids[-1])
    incremental = answers()
    ledger.rebuild()
    assert answers() == incremental
    assert spent(ledger) == (24, paid)


def test_the_command_gives_the_same_figures(cli, on_disk):
    on_disk.create("s", user="alice").append(user("Hi"), reply(model="m\x1b[2J"))
    on_disk.create("t", user="bob").append(user("Hi"), reply(tokens=5))
    counts = {"output_tokens": 0, "cache_read_tokens": 0, "cache_write_tokens": 0}
    assert cli("usage", "--by", "day,user", "--user", "bob", "--json").json == [
        {"day": "2026-03-01", "user": "bob", "calls": 1, "input_tokens": 5, **counts}
    ]
    shown = cli("usage").out
    assert shown.split()[:4] == ["DAY", "MODEL", "CALLS", "INPUT"] and "\x1b" not in shown
    assert "No model calls" in cli("usage", "--until", "2026-03-01").err
    assert "Use one of" in cli("usage", "--by", "week").err
