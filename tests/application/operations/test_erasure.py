import json
import multiprocessing
from pathlib import Path

import msgspec
import pytest

from support.adapters import die
from support.conversation import (
    assistant,
    calls,
    result,
    sql,
    system,
    texts,
    turns,
    user,
    valid_renderings,
)
from support.traces import SECRET, traces
from turnledger import (
    Conflict,
    Erased,
    InvalidArgument,
    Ledger,
    Receipt,
    SessionErased,
    SessionNotFound,
    SessionQuarantined,
)
from turnledger.extend import Aggregate, Event, Source, StreamId
from turnledger.testing.workers import Worker


class Quoted(Event, frozen=True):
    event_type = "acme.quoted"

    text: str
    source: Source

    def sources(self):
        return (self.source,)


class Quotes(Aggregate):
    kind = "acme.quotes"
    events = (Quoted,)

    def __init__(self):
        self.texts = []

    def apply(self, event):
        self.texts.append(event.data and event.data.text)


def everything_readable(ledger):
    sessions = ledger.sessions(limit=None)
    handles = [ledger.session(info.id) for info in sessions]
    shown = [(ledger.markdown(s.id), s.history(), s.injected, s.title, s.labels) for s in handles]
    return repr([sessions, shown, ledger.events(), ledger.search(SECRET)])


def spread_a_secret(ledger):
    """It goes everywhere that text can: metadata, calls, keys, summaries, forks and rewrites."""
    s = SECRET
    session = ledger.acting_as(s).create("s", user=s, title=s, labels={s: s})
    session.inject(s)
    session.append(user(f"{s} " * 5000, name=s), calls("a", name=s), key=s)
    session.resolve("a")
    session.resolve("a", result=s)
    for n in range(2):
        session.append(assistant(s), *turns(1, start=n))
        session.compact(keep_turns=1)
    session.rewrite([*session.context(), user(s), assistant(s)], reason=s)
    session.fork("f").archive(reason=s)
    ledger.create("bystander", user="bob").append(user("unharmed"))
    quoted = Quoted(s, Source.of(4, stream=StreamId("default", "session", "s")))
    ledger.aggregate(Quotes, "q").execute(lambda _: [quoted])


def test_after_erasing_a_user_no_file_or_dump_holds_a_trace(durable_url, tmp_path):
    with Ledger(durable_url) as ledger, Ledger(durable_url) as another:
        spread_a_secret(ledger)
        another.rebuild()
        assert traces(durable_url, tmp_path)
        receipt = ledger.erase(user=SECRET)
        assert traces(durable_url, tmp_path) == 0
        assert [(part.id, part.whole) for part in receipt.parts] == [
            ("f", True),
            ("s", True),
            ("q", False),
        ]
        assert SECRET not in repr(receipt) + everything_readable(another)
        assert [hit.session_id for hit in another.search("unharmed")] == ["bystander"]
        assert another.verify().ok
        assert traces(durable_url, tmp_path) == 0


@pytest.mark.every_store
def test_erasing_a_message_follows_it_into_summaries_forks_and_edits(ledger):
    session = ledger.create("s")
    session.append(user(SECRET), assistant("noted"))
    edited = session.fork("edited")
    edited.rewrite([msgspec.structs.replace(session.context()[0], name="me")])
    for n in range(2):
        session.append(*turns(1, start=n))
        session.compact(keep_turns=1)
    session.fork("f").append(user("mine"))

    receipt = ledger.erase(session_id="s", versions=[2])
    assert {part.id: part.versions for part in receipt.parts} == {
        "s": ((2, 2), (6, 6), (9, 9)),
        "edited": ((5, 5),),
    }
    assert SECRET not in everything_readable(ledger)
    restored, *recent = texts(ledger.resume("f").context())
    assert "q0" in restored and SECRET not in restored and recent == ["q1", "a1", "mine"]
    assert ledger.verify().ok
    ledger.resume("s").append(user("goes on"))


@pytest.mark.parametrize("version", range(1, 9))
def test_a_session_resumes_and_renders_whichever_event_is_erased(ledger, version):
    session = ledger.create("s", user="alice")
    session.append(system("rules"), user("q"), calls("a", "b"))
    session.start_call("a")
    session.append(result("a"), result("b"), assistant("ok"))
    ledger.erase(session_id="s", versions=[version])
    resumed = ledger.for_user("alice").resume("s")
    assert [m.version for m in resumed.context() if m.erased] == [version] * (version not in (1, 5))
    valid_renderings(resumed)
    resumed.append(*turns(2))
    resumed.compact(keep_turns=1)
    assert ledger.resume("s").user == "alice"
    assert [info.id for info in ledger.sessions(user="alice")] == ["s"]
    assert ledger.erase(user="alice").parts[0].whole


def test_erasing_a_delivered_context_takes_its_injection_too(ledger):
    session = ledger.create("s")
    session.inject(SECRET)
    session.append(user("q"))
    assert ledger.erase(session_id="s", versions=[3]).parts[0].versions == ((2, 3),)
    assert SECRET not in everything_readable(ledger)


@pytest.mark.every_store
def test_a_forks_inherited_message_is_erased_where_it_is_held(ledger):
    ledger.create("s").append(user(SECRET))
    ledger.resume("s").fork("f")
    assert [part.id for part in ledger.erase(session_id="f", versions=[2]).parts] == ["s"]
    assert SECRET not in everything_readable(ledger)


@pytest.mark.every_store
def test_a_fork_outlives_its_parent_without_what_it_inherited(ledger):
    parent = ledger.create("s", user="alice", title=SECRET, labels=[SECRET])
    parent.append(user(SECRET))
    parent.fork("f").append(assistant("the fork's own"))
    ledger.erase(session_id="s")
    ledger.create("s").append(user("a stranger"))
    assert SECRET not in everything_readable(ledger)
    assert texts(ledger.for_user("alice").resume("f").context()) == ["[erased]", "the fork's own"]
    assert [hit.session_id for hit in ledger.search("own", user="alice")] == ["f"]
    assert ledger.verify().ok


@pytest.mark.every_store
def test_an_erased_session_is_gone_and_its_id_starts_a_new_stream(ledger):
    for text in ("first", "second"):
        session = ledger.session("s", create=True)
        assert session.append(user(text)).version == 2
        assert (texts(session.history()), ledger.info("s").title) == ([text], text)
        session.archive()
        ledger.acting_as("dpo").erase(session_id="s", reason="ticket 9")
        for read in (ledger.resume, ledger.replay, ledger.info, ledger.transcript):
            with pytest.raises(SessionErased):
                read("s")
        assert (ledger.sessions(), ledger.erase(session_id="s").events) == ([], 0)
    last = ledger.events(session_id="s")[-1]
    assert (last.type, last.actor, last.data.reason) == ("erased", "dpo", "ticket 9")
    assert ledger.verify().ok


@pytest.mark.every_store
def test_erasing_by_date_takes_old_sessions_whole_and_the_old_part_of_others(ledger, clock):
    ledger.create("old").append(user(SECRET))
    session = ledger.create("long", user="alice")
    session.append(user(SECRET))
    ledger.for_tenant("other").create("old").append(user("theirs"))
    clock.advance(100)
    session.append(assistant("recent"))
    receipt = ledger.erase(before=clock())
    assert [(p.id, p.versions, p.whole) for p in receipt.parts] == [
        ("long", ((2, 2),), False),
        ("old", ((1, 2),), True),
    ]
    assert SECRET not in everything_readable(ledger)
    assert texts(ledger.for_user("alice").resume("long").context()) == ["[erased]", "recent"]
    assert texts(ledger.for_tenant("other").resume("old").context()) == ["theirs"]
    assert ledger.erase(before=clock()).parts == []


@pytest.mark.parametrize(
    "selectors",
    [
        {},
        {"user": None},
        {"user": ""},
        {"session_id": None},
        {"before": None},
        {"session_id": "s", "user": None},
        {"session_id": "s", "versions": None},
        {"session_id": "s", "versions": []},
        {"session_id": "s", "versions": [9]},
        {"versions": [2]},
    ],
)
def test_an_empty_or_none_selector_is_refused(ledger, selectors):
    ledger.create("s").append(user("kept"))
    with pytest.raises(InvalidArgument):
        ledger.erase(**selectors)
    assert len(ledger.events()) == 2


@pytest.mark.every_store
def test_erasure_keeps_to_its_tenant_and_user(ledger):
    ledger.create("s", user="alice").append(user("kept"))
    for stranger in (ledger.for_tenant("other"), ledger.for_user("bob")):
        assert stranger.erase(user="alice").parts == stranger.erase(before="2100-01-01").parts == []
        with pytest.raises(SessionNotFound):
            stranger.erase(session_id="s")
    assert texts(ledger.resume("s").context()) == ["kept"]


def test_a_dry_run_says_exactly_what_would_go_and_writes_nothing(ledger):
    spread_a_secret(ledger)
    before = ledger.events()
    plan = ledger.erase(session_id="s", dry_run=True)
    assert (plan.dry_run, ledger.events()) == (True, before)
    assert ledger.erase(session_id="s").parts == plan.parts
    assert plan.events == sum(event.erased for event in ledger.events())


def test_other_ledgers_handles_lose_the_text_on_their_next_use(durable_url):
    with Ledger(durable_url) as ledger, Ledger(durable_url) as eraser:
        ledger.create("s").append(user(SECRET), assistant("ok"))
        ledger.resume("s").execute(Quotes, lambda _: [Quoted(SECRET, Source.of(2))])
        session, replay, fork = (
            ledger.resume("s"),
            ledger.replay("s", version=2),
            ledger.resume("s").fork("f"),
        )
        quotes, idle, read = session.state(Quotes), ledger.resume("s"), session.context()
        eraser.erase(session_id="s", versions=[2])
        for handle in (session, replay, fork):
            assert SECRET not in repr([handle.render("anthropic"), handle.context()])
        assert (quotes.texts, session.state(Quotes).texts) == ([SECRET], [None])
        session.rewrite([*read, user("more")])
        assert SECRET not in everything_readable(ledger)

        eraser.erase(session_id="s")
        eraser.create("s")
        for use in (
            session.context,
            lambda: idle.append(user("x")),
            lambda: replay.title,
            idle.fork,
        ):
            with pytest.raises(SessionErased):
                use()


def test_a_message_that_was_erased_cannot_be_written_back_by_a_rewrite(ledger):
    session = ledger.create("s")
    session.append(user(SECRET), assistant("ok"))
    [kept, _] = session.context()
    session.rewrite([])
    ledger.erase(session_id="s", versions=[2])
    with pytest.raises(Erased, match="Version 2"):
        session.rewrite([kept])


@pytest.mark.every_store
def test_a_summary_of_text_that_is_erased_while_it_is_written_is_refused(ledger):
    session = ledger.create("s")
    session.append(user(SECRET), assistant("ok"), *turns(1))
    with pytest.raises(Conflict):
        session.compact(
            lambda r: ledger.erase(session_id="s", versions=[2]) and r.text, keep_turns=1
        )
    assert SECRET not in everything_readable(ledger)


@pytest.mark.every_store
def test_a_summary_that_lands_just_after_an_erasure_is_erased_too(ledger, monkeypatch):
    ledger.create("s").append(user(SECRET), assistant("ok"), *turns(1))
    fork, store = ledger.resume("s").fork("f"), ledger._scope.log.store

    def erase_first(*arguments, **options):
        monkeypatch.undo()
        ledger.erase(session_id="s", versions=[2])
        return store.insert_events(*arguments, **options)

    monkeypatch.setattr(store, "insert_events", erase_first)
    assert fork.compact(keep_turns=1)
    assert SECRET not in everything_readable(ledger)


@pytest.mark.every_store
def test_a_keys_fingerprint_cannot_confirm_a_guess_at_an_erased_message(ledger):
    session = ledger.create("s")
    session.append(user("1234"), assistant("ok"), key="k")
    ledger.erase(session_id="s", versions=[2])
    for guess in ("1234", "9999"):
        assert session.append(user(guess), assistant("ok"), key="k") == Receipt(3, duplicate=True)


def erase_until_killed(report, ready, url, steps):
    ready.wait()
    ledger = Ledger(url)
    store = ledger._scope.log.store

    def counting(step):
        def run(*arguments, **options):
            nonlocal steps
            result, steps = step(*arguments, **options), steps - 1
            if not steps:
                report("killed")
                die()
            return result

        return run

    for name in ("insert_events", "blank", "scrub"):
        setattr(store, name, counting(getattr(store, name)))
    ledger.erase(user=SECRET)


@pytest.mark.long
@pytest.mark.parametrize("steps", [1, 2, 3, 8])
def test_an_erasure_killed_after_any_step_finishes_on_the_next_open(durable_url, tmp_path, steps):
    ready = multiprocessing.get_context("fork").Event()
    with (
        Worker(erase_until_killed, ready, durable_url, steps) as eraser,
        Ledger(durable_url) as watcher,
    ):
        spread_a_secret(watcher)
        watcher.rebuild()
        ready.set()
        assert list(eraser.reports()) == ["killed"]
        eraser.kill()
        assert (watcher.health().unfinished_erasures, watcher.verify().ok) == (1, True)
        with Ledger(durable_url) as reopened:
            assert reopened.health().ok
            assert traces(durable_url, tmp_path) == 0


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM turnledger_events WHERE version = 3",
        "DELETE FROM turnledger_events WHERE version > 5",
        "DELETE FROM turnledger_heads",
        "UPDATE turnledger_heads SET version = 2",
        "UPDATE turnledger_events SET header = x'00' WHERE version IN (1, 4)",
    ],
)
def test_a_quarantined_session_is_erased_and_its_damage_stays_in_evidence(
    on_disk, url, path, damage
):
    on_disk.create("s", user="alice").append(*[user(SECRET)] * 6)
    sql(path, damage)
    assert on_disk.erase(user="alice").parts[0].whole
    assert SECRET not in repr(sql(path, "SELECT * FROM turnledger_events"))
    assert on_disk.create("s").version == 1
    if "SET version" not in damage:
        [warning] = on_disk.verify().warnings
        assert warning.startswith("Session s is damaged")
    assert on_disk.verify(save_anchor="anchor.json").ok


def test_a_session_whose_user_cannot_be_read_is_named_on_the_receipt(on_disk, path):
    on_disk.create("s", user="alice").append(user(SECRET))
    sql(path, "DELETE FROM turnledger_events WHERE version = 1")
    assert on_disk.erase(user="alice").unreadable == ["s"]
    on_disk.erase(session_id="s")
    assert SECRET not in repr(sql(path, "SELECT * FROM turnledger_events"))


def test_one_erasure_does_not_excuse_another_missing_body(on_disk, path):
    on_disk.create("s").append(*turns(2))
    on_disk.erase(session_id="s", versions=[2])
    sql(path, "UPDATE turnledger_events SET body = NULL WHERE version = 4")
    with pytest.raises(SessionQuarantined, match=r"version 4.*no erasure"):
        on_disk.resume("s")


@pytest.mark.parametrize("selectors", [{}, {"versions": [2]}])
def test_import_never_restores_what_was_erased(ledger, selectors):
    Path("chat.json").write_text(json.dumps([{"role": "user", "content": SECRET}]))
    [imported] = ledger.import_file("chat.json")
    Path("export.jsonl").write_bytes(b"".join(ledger.export(session_id=imported.id)))
    ledger.erase(session_id=imported.id, **selectors)
    assert [
        found.new for file in ("chat.json", "export.jsonl") for found in ledger.import_file(file)
    ] == [False] * 2
    assert SECRET not in everything_readable(ledger)


def test_the_command_asks_first_takes_no_prefix_and_gives_a_receipt(cli, on_disk):
    on_disk.create("chat-42").append(user(SECRET))
    assert cli("erase").status == 2
    for refused in (["chat", "--yes"], ["--user", "", "--yes"], ["chat-42"]):
        assert cli("erase", *refused).status == 1
    assert cli("erase", "chat-42", stdin=b"no\n").status == 1
    assert (
        cli("erase", "chat-42", "--dry-run").out
        == "session chat-42: whole\nWould erase 2 events.\n"
    )
    assert SECRET in everything_readable(on_disk)
    receipt = cli("erase", "chat-42", "--version", "2", "--json", stdin=b"y\n").json
    assert (receipt["events"], receipt["parts"][0]["versions"]) == (1, [[2, 2]])
    assert SECRET not in everything_readable(on_disk)


def test_damage_that_comes_after_a_whole_erasure_is_still_a_problem(on_disk, path):
    on_disk.create("s").append(*turns(1))
    on_disk.erase(session_id="s")
    sql(path, "DELETE FROM turnledger_events WHERE stream LIKE '%/s' AND version = 2")
    assert [problem.version for problem in on_disk.verify().problems] == [2]


def test_a_version_that_damage_hides_is_named_on_the_receipt(on_disk, path):
    on_disk.create("s").append(user(SECRET))
    on_disk.resume("s").fork("f")
    sql(path, "UPDATE turnledger_events SET header = x'00' WHERE version = 3")
    assert on_disk.erase(session_id="f", versions=[2]).unreadable == ["f"]


@pytest.mark.parametrize("successors", [None, 0, 2])
def test_reusing_an_id_does_not_let_its_erased_messages_back_in(ledger, successors):
    ledger.create("s").append(user(SECRET))
    read = ledger.resume("s").context()
    ledger.erase(session_id="s")
    if successors is not None:
        ledger.create("s").append(*turns(successors))
    with pytest.raises(Erased):
        ledger.create("t").rewrite(read)


def test_erasing_a_session_that_has_lost_every_event_writes_its_damage_off(on_disk, path):
    on_disk.create("s").append(*turns(1))
    sql(path, "DELETE FROM turnledger_events")
    on_disk.erase(session_id="s")
    report = on_disk.verify()
    assert (report.ok, len(report.warnings)) == (True, 1)
