from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

from support.postgres import with_options
from turnledger import InvalidArgument, Ledger, Message, SessionNotFound, ToolCall
from turnledger.core import owners
from turnledger_domain.values import MAX_FORK_DEPTH, MAX_LABEL_LENGTH, MAX_LABELS


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return import_module("benchmarks.tenants")


@pytest.fixture
def counts(benchmark):
    with benchmark.counting() as counts:
        yield counts


@pytest.fixture
def counted(counts, url):
    with Ledger(url) as ledger:
        yield ledger


def rows_for(counts, work):
    counts.clear()
    work()
    return counts["rows"]


@pytest.mark.parametrize("kind", ["sqlite", "jsonl", "postgres"])
def test_no_operation_reads_more_as_other_tenants_grow_tenfold(benchmark, kind, tmp_path, request):
    place = tmp_path
    if kind == "postgres":  # The planner rightly scans a table of a few pages, if it is let.
        server = request.getfixturevalue("postgres_server")
        place = with_options(server.url, options="-cenable_seqscan=off")
    found = benchmark.compare(kind, place, sessions=4, length=60)
    ratios = {name: benchmark.worst_ratio(*counts) for name, counts in found.items()}
    assert {name: ratio for name, ratio in ratios.items() if ratio > benchmark.TARGET} == {}


def test_a_handle_does_not_read_every_erasure_that_it_missed(counted, counts):
    session, other = counted.create("chat"), counted.for_tenant("other")
    session.append(Message.user("secret"))
    counted.erase(session_id="chat", versions=[2])
    for _ in range(20):
        other.erase(session_id=other.create().id)
    assert rows_for(counts, session.context) < 20
    assert "secret" not in repr(session.context())


def test_a_claimed_session_is_its_users_to_export_and_follow(ledger):
    session = ledger.create("chat", history=[Message.user("early")])
    ledger.create("own", user="alice")
    following = ledger.for_user("alice").follow(timeout=0)
    assert next(following).stream.id == "own"
    owners.claim(session._stream, "alice")
    session.append(Message.user("late"))
    assert [event.type for event in following] == ["turnledger.owned", "appended"]
    assert b"early" in b"".join(ledger.export(user="alice"))


def test_a_session_whose_opening_was_erased_is_still_exported_with_its_user(ledger):
    ledger.create("chat", user="alice", history=[Message.user("kept")])
    ledger.erase(session_id="chat", versions=[1])
    assert b"kept" in b"".join(ledger.export(user="alice"))


def test_an_id_that_is_used_again_and_again_costs_no_more(counted, counts):
    costs = []
    for _ in range(8):
        counted.create("chat")
        costs.append(rows_for(counts, lambda: counted.resume("chat")))
        counted.erase(session_id="chat")
    assert costs[-1] == costs[1]


def test_a_fork_costs_no_more_for_the_forks_before_its_last_rewrite(counted, counts):
    session, costs = counted.create(), []
    for _ in range(12):
        session = session.fork()
        session.rewrite([Message.user(f"refund {session.version}")])
        costs.append(rows_for(counts, session.fork))
    assert costs[-1] == costs[3]


def test_a_transcript_page_reads_no_more_rows_for_the_forks_before_it(counted, counts):
    session, costs = counted.create(), []
    for depth in range(1, 61):
        session = session.fork()
        session.append(Message.user(f"refund {depth}"))
        if depth in (20, 60):
            page = partial(counted.transcript, session.id, limit=3)
            counted.project()
            last = rows_for(counts, partial(page, before=session.version + 1))
            assert [entry.message.text for entry in page()] == [f"refund {n}" for n in (1, 2, 3)]
            costs.append((last, rows_for(counts, page)))
    assert costs[0] == costs[1]
    whole = counted.transcript(session.id)
    for entry in whole[::7]:
        at = whole.index(entry)
        assert list(page(start=entry.version)) == list(whole[at : at + 3])
        assert list(page(before=entry.version)) == list(whole[max(at - 3, 0) : at])


@pytest.mark.parametrize("forks", [False, True])
def test_paging_back_reads_no_more_rows_as_a_session_grows(counted, counts, forks):
    alice = counted.for_user("alice")
    session, costs = alice.create(), []
    for length in range(1, 61):
        session = session.fork() if forks else session
        session.append(Message.user(f"refund {length}"), Message.assistant("Done."))
        session.compact(keep_turns=0)
        if length in (20, 60):
            page = partial(alice.transcript, session.id, last=3)
            counted.project()
            newest = rows_for(counts, page)
            costs.append((newest, rows_for(counts, partial(page, cursor=page().cursor))))
    assert costs[0] == costs[1]


def test_listing_open_calls_goes_through_their_message_once(monkeypatch):
    with Ledger("memory://") as ledger:
        calls = [ToolCall(f"c{number}", "refund") for number in range(50)]
        session = ledger.create()
        session.append(Message.user("go"), Message.assistant("", tool_calls=calls))
        listed, listing = [], Message.tool_calls.fget
        counting = property(lambda message: listed.append(1) or listing(message))
        monkeypatch.setattr(Message, "tool_calls", counting)
        assert (len(session.open_calls), len(listed)) == (50, 1)


@pytest.mark.long
def test_the_deepest_fork_can_be_searched_and_is_not_forked_again():
    with Ledger("memory://") as ledger:
        session = ledger.create()
        for _ in range(MAX_FORK_DEPTH):
            session = session.fork()
            session.rewrite([Message.user(f"refund {session.version}")])
        session.append(Message.assistant("invoice"))
        assert len(ledger.search("invoice", session_id=session.id)) == 1
        with pytest.raises(InvalidArgument, match="2,000 forks deep"):
            session.fork("deeper")
        assert not ledger.exists("deeper")
        assert ledger.create(history=session.context()).fork().version


def labels(count):
    return {f"name{number}": "value" for number in range(count)}


def test_a_session_with_all_the_labels_allowed_is_listed_searched_and_handed_off(ledger):
    most = labels(MAX_LABELS) | {"name0": "x" * MAX_LABEL_LENGTH}
    session = ledger.create("chat", labels=most, history=[Message.user("refund")])
    assert [info.id for info in ledger.sessions(labels=most)] == ["chat"]
    assert len(ledger.search("refund", labels=most)) == 1
    session.label({"another": ""}, remove=["name1"])
    assert len(session.handoff().labels) > MAX_LABELS


@pytest.mark.parametrize("past", [{"another": ""}, {"name0": "x" * (MAX_LABEL_LENGTH + 1)}])
def test_labels_past_a_limit_are_refused_before_anything_is_written(on_disk, past, first_position):
    session = on_disk.create("chat", labels=labels(MAX_LABELS))
    for command in (
        lambda: on_disk.create(labels=labels(MAX_LABELS) | past),
        lambda: session.label(past),
        lambda: session.fork(labels=past),
    ):
        with pytest.raises(InvalidArgument, match=r"256 labels|limit of 16,384"):
            command()
    assert on_disk.health().head == first_position


def test_a_stored_session_past_the_limits_opens_and_goes_on(on_disk, monkeypatch):
    stored = labels(MAX_LABELS + 9) | {"long": "x" * (MAX_LABEL_LENGTH + 1)}
    with monkeypatch.context() as earlier:
        earlier.setattr("turnledger_domain.values.MAX_LABELS", 999)
        earlier.setattr("turnledger_domain.values.MAX_LABEL_LENGTH", 99_999)
        on_disk.create("chat", labels=stored)
    session = on_disk.resume("chat")
    assert session.fork().labels == stored
    session.label({"name0": "changed"}, remove=["name1"])
    assert len(session.labels) == len(stored) - 1


def test_a_user_cannot_tell_by_erasing_whether_an_id_was_ever_used(ledger):
    ledger.create("bobs", user="bob")
    ledger.erase(session_id=ledger.create("gone", user="bob").id)
    for id in ("bobs", "gone", "never"):
        with pytest.raises(SessionNotFound, match=f"has no session {id}"):
            ledger.for_user("alice").erase(session_id=id)
    assert ledger.erase(session_id="gone").events == 0
