import msgspec
import pytest

from support.conversation import (
    assistant,
    calls,
    context,
    result,
    system,
    texts,
    turns,
    user,
    valid_renderings,
)
from turnledger import (
    InvalidArgument,
    InvalidMessage,
    Message,
    SessionExists,
    Text,
)


@pytest.fixture
def session(ledger):
    session = ledger.create("s", user="alice", labels=["vip"])
    session.append(user("q"), calls("a"), result("a", "secret"), assistant("ok"))
    return session


@pytest.mark.every_store
def test_a_fork_copies_nothing_and_numbers_on_from_its_parent(ledger, session):
    fork = session.fork("f", version=4)
    fork.append(assistant("other"))
    session.append(user("parent goes on"))
    assert [(e.version, e.type) for e in ledger.events(session_id="f")] == [
        (5, "forked"),
        (6, "appended"),
    ]
    fork = ledger.resume("f")
    assert [(m.session_id, m.version) for m in fork.history()] == [
        ("s", 2),
        ("s", 3),
        ("s", 4),
        ("f", 6),
    ]
    assert (fork.parent, fork.forked_at, fork.user, fork.labels) == ("s", 4, "alice", {"vip": ""})
    assert texts(ledger.replay("f", version=2).context()) == ["q"]


@pytest.mark.every_store
def test_forks_of_forks_and_of_their_inherited_part_resume_and_verify(ledger, session):
    for n in range(30):
        session = session.fork(f"f{n}")
        session.append(*turns(1, start=n))
        if n % 7 == 0:
            session.compact(keep_turns=3)
    assert ledger.resume("f29").context() == session.context()
    assert texts(session.fork("early", version=2).context()) == ["q"]
    assert (ledger.info("early").title, ledger.info("early").parent) == ("q", "f29")
    assert ledger.verify().ok


def test_a_fork_cannot_cut_an_exchange_take_an_id_or_start_from_nowhere(ledger, session):
    with pytest.raises(InvalidMessage, match="would cut a tool exchange"):
        session.fork("f", version=3)
    with pytest.raises(SessionExists):
        session.fork("s")
    for version in (0, 6, -1, "2"):
        with pytest.raises(InvalidArgument):
            session.fork("f", version=version)
    assert not ledger.exists("f")


def test_a_rewrite_changes_the_context_keeps_the_history_and_copies_nothing(ledger, session):
    q, call, answer, reply = session.context()
    redacted = msgspec.structs.replace(answer, content=result("a", "[hidden]").content)
    session.rewrite([system("new"), q, call, redacted, reply], reason="redaction")
    assert [m.version for m in ledger.resume("s").context()] == [6, 2, 3, 7, 5]
    assert texts(session.history()) == ["q", "", "secret", "ok", "new", "[hidden]"]
    assert ledger.events(session_id="s")[6].sources[0].versions == ((4, 4),)
    assert texts(ledger.replay("s", version=7).context()) == ["q", "", "secret", "ok"]
    valid_renderings(session)


@pytest.mark.parametrize(
    ("choose", "cause"),
    [
        (lambda m: m[:2], "would have no result"),
        (lambda m: [m[0], m[0]], "twice"),
        (lambda m: [Message("summary", (Text("forged"),))], "only compaction"),
    ],
)
def test_a_refused_rewrite_writes_nothing(ledger, session, choose, cause):
    with pytest.raises(InvalidMessage, match=cause):
        session.rewrite(choose(session.context()))
    assert ledger.session("s").version == 5


def test_adopt_keeps_and_marks_what_does_not_fit(ledger):
    session = ledger.create("s")
    session.adopt([result("x", "stray"), user("q"), calls("a"), user("moved on"), assistant("ok")])
    session = ledger.resume("s")
    assert [bool(m.misfit) for m in session.context()] == [True, False, False, True, False]
    assert all("stray" in text for text in valid_renderings(session))
    session.rewrite(session.context()[:-1])
    assert len(session.context()) == 4


def test_a_foreign_summary_enters_as_a_compaction_labelled_with_its_origin(ledger):
    summary = Message("summary", (Text("so far"),), origin="codex")
    ledger.create("s", history=[system("rules"), *turns(2), summary, *turns(1, start=2)])
    assert texts(ledger.resume("s").context()) == ["rules", "so far", "q2", "a2"]
    [entry] = [entry for entry in ledger.transcript("s") if entry.kind == "compaction"]
    assert (entry.note, entry.replaced) == ("codex", (3, 4, 5, 6))


def test_retracting_a_result_reopens_its_call_as_far_along_as_it_had_got(ledger):
    session = ledger.create("s")
    session.append(*turns(2), user("q"), calls("a"))
    key = session.start_call("a").key
    answer = session.append(result("a")).version
    session.retract([answer])
    assert [(c.key, c.state) for c in ledger.session("s").open_calls] == [(key, "started")]
    assert ledger.info("s").status == "held"
    session.adopt([result("a")])
    assert ledger.resume("s").context()[-1].misfit is None


def test_retracting_everything_leaves_a_usable_session_with_its_history(ledger, session):
    session.retract(session.context())
    assert session.retract([2]).version == 6
    session.append(user("afresh"))
    assert texts(ledger.resume("s").context()) == ["afresh"]
    assert len(session.history()) == 5
    with pytest.raises(InvalidArgument, match="no version 99"):
        session.retract([99])


def test_a_fork_cannot_start_halfway_through_a_step(session):
    session.append(context("note"), user("q"))
    session.rewrite([user("instead")])
    for version in (6, 8):
        with pytest.raises(InvalidMessage, match="Fork before or after"):
            session.fork(version=version)
    assert texts(session.fork(version=7).context())[-2:] == ["note", "q"]
