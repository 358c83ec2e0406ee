from datetime import timedelta

import pytest

from support.conversation import (
    assistant,
    texts,
    turns,
    user,
)
from turnledger import (
    InvalidArgument,
    SessionNotFound,
)


@pytest.mark.every_store
def test_a_time_names_the_last_version_recorded_by_then(ledger, clock):
    start, session = clock(), ledger.create("s")
    for n in range(5):
        clock.advance(60)
        session.append(*turns(1, start=n))
    versions = [
        ledger.replay("s", at=start + timedelta(seconds=s)).version for s in (0, 59, 60, 200, 999)
    ]
    assert versions == [1, 1, 3, 7, 11]
    assert ledger.replay("s", at="2026-03-01T15:02:00+01:00").version == 5
    with pytest.raises(InvalidArgument, match="did not exist"):
        ledger.replay("s", at="2020-01-01")
    with pytest.raises(InvalidArgument, match="must be a time"):
        ledger.replay("s", at="yesterday")


def test_a_replay_has_no_commands_and_stays_where_it_is(ledger):
    session = ledger.create("s")
    session.append(user("q"))
    replay = ledger.replay("s")
    session.append(assistant("a"))
    assert texts(replay.context()) == texts(replay.history()) == ["q"]
    assert not hasattr(replay, "append")
    with pytest.raises(InvalidArgument, match="versions 1 to 3"):
        ledger.replay("s", version=4)


@pytest.mark.every_store
def test_events_say_who_did_what_and_when(ledger, clock):
    ledger.acting_as("api").create("s")
    clock.advance(10)
    ledger.acting_as("operator").resume("s").retitle("T")
    ledger.create("other")

    def found(**filters):
        return [(e.session_id, e.type, e.actor) for e in ledger.events(**filters)]

    assert found(session_id="s") == [("s", "created", "api"), ("s", "retitled", "operator")]
    assert found(actor="operator") == found(type="retitled") == [("s", "retitled", "operator")]
    assert len(found(since=clock())) == 2
    assert len(found(until=clock() - timedelta(seconds=1))) == 1


@pytest.mark.every_store
@pytest.mark.parametrize("session_id", [None, "s"])
def test_pages_of_events_join_up(ledger, session_id):
    ledger.create("s").append(*turns(600))
    pages = [ledger.events(session_id=session_id, limit=401)]
    while pages[-1].cursor:
        pages.append(ledger.events(session_id=session_id, limit=401, cursor=pages[-1].cursor))
    assert [event.version for page in pages for event in page] == list(range(1, 1202))


def test_diff_compares_versions_and_sessions(ledger):
    session = ledger.create("s")
    session.append(*turns(2))
    fork = session.fork("f", version=3)
    fork.append(user("q1"), assistant("different"))
    session.compact(lambda _: "summary", keep_turns=1)
    session.retitle("T")

    over_time = ledger.diff(ledger.replay("s", version=5), "s")
    assert (texts(over_time.removed), texts(over_time.added)) == (["q0", "a0"], ["summary"])
    assert (over_time.kept, over_time.changed) == (2, {"title": (None, "T")})
    apart = ledger.diff(ledger.replay("s", version=5), fork)
    assert (texts(apart.removed), texts(apart.added), apart.kept) == (["a1"], ["different"], 3)
    assert not ledger.diff("s", session)


@pytest.mark.every_store
def test_a_tenant_sees_nothing_of_another(ledger):
    ledger.create("s").append(user("default's words"))
    acme = ledger.for_tenant("acme")
    assert (acme.sessions(), acme.search("words"), acme.events()) == ([], [], [])
    assert acme.verify().events == 0
    for read in (acme.resume, acme.replay, acme.transcript, acme.info, acme.markdown):
        with pytest.raises(SessionNotFound):
            read("s")
    assert acme.create("s").context() == []


@pytest.mark.every_store
def test_a_user_finds_nobody_elses_session(ledger):
    ledger.create("hers", user="alice").append(user("private words"))
    bob = ledger.for_user("bob")
    bob.create("his").fork("his too").append(user("other words"))
    assert (
        {s.id for s in bob.sessions()} == {e.session_id for e in bob.events()} == {"his", "his too"}
    )
    assert [hit.session_id for hit in bob.search("words")] == ["his too"]
    assert bob.sessions(user="alice") == bob.search("words", user="alice") == []
    assert (bob.verify().streams, bob.exists("hers")) == (2, False)
    for read in (
        bob.resume,
        bob.replay,
        bob.transcript,
        bob.info,
        lambda id: bob.session(id, create=True),
        lambda id: bob.events(session_id=id),
        lambda id: bob.search("words", session_id=id),
        lambda id: bob.verify(session_id=id),
    ):
        with pytest.raises(SessionNotFound):
            read("hers")
    with pytest.raises(InvalidArgument):
        bob.create(user="alice")


@pytest.mark.parametrize("name", [None, ""])
def test_a_scope_needs_a_name(ledger, name):
    for scope in (ledger.for_tenant, ledger.for_user, ledger.acting_as):
        with pytest.raises(InvalidArgument):
            scope(name)
