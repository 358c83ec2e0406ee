import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from support.agent_files import ClaudeCode, Codex
from support.conversation import sql
from turnledger import (
    AggregateNotFound,
    AsyncLedger,
    InvalidArgument,
    Message,
    SessionNotFound,
    SessionQuarantined,
)
from turnledger.extend import Fold, Owned
from turnledger_domain.session.aggregate import Session


def give(session, *users):
    return session.commit(lambda batch: batch.record(*map(Owned, users))).version


@pytest.mark.parametrize("erased", [[], [1], [3], [1, 3], [3, 1]])
@pytest.mark.every_store
def test_a_session_given_a_user_is_theirs_whatever_is_erased_from_it(ledger, erased):
    session = ledger.create("s", history=[Message.user("refund")])
    assert give(session, "alice") == 3
    session.append(Message.assistant("Done."), Message.user("Thanks."))
    session.compact(keep_turns=1)
    for version in erased:
        ledger.erase(session_id="s", versions=[version])

    assert ledger.for_user("alice").session("s").fork("early", version=2).user == "alice"
    assert {info.id for info in ledger.sessions(user="alice")} == {"s", "early"}
    assert ledger.search("refund", user="alice")
    with pytest.raises(SessionNotFound):
        ledger.for_user("bob").session("s")
    ledger.erase(user="alice")
    assert not ledger.sessions() and ledger.verify().ok


@pytest.mark.parametrize(("user", "given"), [("alice", ["bob"]), (None, ["a", "b"]), (None, [""])])
def test_a_session_never_has_a_second_user_or_a_nameless_one(ledger, user, given):
    with pytest.raises(InvalidArgument):
        give(ledger.create("s", user=user), *given)
    assert ledger.session("s").version == 1


class Nothing(Fold):
    def apply(self, event):
        pass


@pytest.mark.parametrize(
    "claim", [give, lambda session, user: session.execute(Nothing, lambda _: [Owned(user)])]
)
def test_recording_an_owner_is_a_claim_like_any_other(ledger, claim):
    shared = ledger.create("shared", history=[Message.user("Hello")])
    shared.fork("bobs")
    ledger.session("bobs", user="bob")
    with pytest.raises(SessionNotFound):
        claim(shared, "alice")
    assert ledger.info("shared").user is None

    session = ledger.create("s", history=[Message.user("4111-1111")])
    session.fork("fork")
    claim(session, "alice")
    assert {info.id for info in ledger.sessions(user="alice")} == {"s", "fork"}


@pytest.mark.parametrize("create", [False, True])
@pytest.mark.parametrize("claimed", [False, True])
def test_naming_a_user_refuses_anothers_session_and_tells_nothing_of_it(ledger, create, claimed):
    ledger.create("s", user=None if claimed else "alice", title="Divorce")
    version = ledger.session("s", user="alice").version
    with pytest.raises(SessionNotFound) as refused:
        ledger.session("s", create=create, user="bob")
    assert "alice" not in str(refused.value) and "Divorce" not in str(refused.value)
    assert ledger.session("s", create=create, user="alice").version == version == 1 + claimed


@pytest.mark.parametrize("archived", [False, True])
def test_a_claimed_session_is_exported_and_erased_with_its_user(ledger, archived):
    session = ledger.create("s", history=[Message.user("4111-1111")])
    if archived:
        session.archive()
    assert ledger.session("s", user="bob").user == "bob"
    assert ledger.info("s").status == session.status
    assert b"4111-1111" in b"".join(ledger.export(user="bob"))
    ledger.erase(user="bob")
    assert not ledger.exists("s") and ledger.verify().ok
    assert ledger.session("s", create=True, user="alice").context() == []


@pytest.mark.every_store
def test_of_two_who_claim_at_once_one_is_refused(ledger, monkeypatch):
    ledger.create("s")
    both_have_read, seen, claim = Barrier(2), set(), Session.claim

    def in_step(session, user):
        if user not in seen:
            seen.add(user)
            both_have_read.wait(10)
        return claim(session, user)

    monkeypatch.setattr(Session, "claim", in_step)
    with ThreadPoolExecutor() as pool:
        tries = {user: pool.submit(ledger.session, "s", user=user) for user in ("alice", "bob")}
    assert tries.pop(ledger.info("s").user).result().version == 2
    assert [type(lost.exception()) for lost in tries.values()] == [SessionNotFound]


def test_one_users_ledger_claims_nothing_and_opens_nothing_for_another(ledger):
    ledger.create("nobodys"), ledger.create("hers", user="alice")
    for id, user in [("nobodys", None), ("nobodys", "alice"), ("hers", "bob")]:
        with pytest.raises(SessionNotFound):
            ledger.for_user("alice").session(id, user=user)
    assert ledger.info("nobodys").user is None


def test_a_user_who_only_selects_claims_nothing(ledger):
    ledger.create("s"), ledger.work("w").note("learnings", "The tenant's")
    with pytest.raises(SessionNotFound):
        ledger.briefing(user="bob", session_id="s")
    with pytest.raises(AggregateNotFound):
        ledger.work("w", user="bob")
    assert (ledger.info("s").user, ledger.work("w").state.user) == (None, None)


def test_the_async_ledger_claims_and_refuses():
    async def main():
        async with AsyncLedger("memory://") as ledger:
            await ledger.create("s")
            assert (await ledger.session("s", user="alice")).user == "alice"
            with pytest.raises(SessionNotFound):
                await ledger.session("s", create=True, user="bob")

    asyncio.run(main())


def test_damage_shows_only_to_the_owner_and_what_is_salvaged_is_theirs(on_disk, path):
    on_disk.create("s", history=[Message.user("one"), Message.assistant("two")])
    on_disk.session("s", user="alice")
    sql(path, "UPDATE turnledger_events SET body = x'00' WHERE version = 3")
    assert not on_disk.verify().ok
    with pytest.raises(SessionNotFound):
        on_disk.session("s", user="bob")
    with pytest.raises(SessionQuarantined):
        on_disk.session("s", user="alice")
    on_disk.recover("s", salvage=True, new_id="saved")
    assert on_disk.session("saved").user == "alice"


def test_a_fork_from_an_old_handle_has_the_sessions_user(ledger):
    claimed, opened = ledger.create("claimed"), ledger.create("opened", user="alice")
    opened.append(Message.user("Hello"))
    ledger.session("claimed", user="alice")
    ledger.erase(session_id="opened", versions=[1])
    assert [claimed.fork().user, opened.fork().user] == ["alice", "alice"]


def test_a_fork_of_what_one_user_has_since_claimed_goes_to_no_other(ledger):
    ledger.create("s", history=[Message.user("Hello")]).fork("child").fork("grandchild")
    ledger.session("s", user="alice")
    with pytest.raises(SessionNotFound):
        ledger.session("grandchild", user="bob")
    assert ledger.session("grandchild", user="alice").user == "alice"


def test_a_handoff_never_gives_one_user_the_session_of_another(ledger):
    ledger.create("first").handoff("second").handoff("third")
    ledger.session("second", user="alice")
    with pytest.raises(SessionNotFound):
        ledger.session("first", user="bob").handoff()
    assert ledger.session("second", user="alice").handoff().user == "alice"


@pytest.mark.parametrize("writer", [ClaudeCode, Codex])
def test_an_import_claims_its_session_if_that_has_no_user_and_leaves_anothers(ledger, writer):
    file = writer()
    file.turn(1)
    id = file.imported(ledger).id
    assert ledger.for_user("carol").import_file(file.path)[0].id != id
    assert ledger.import_file(file.path, user="alice")[0].id == id
    file.turn(2)
    his = ledger.import_file(file.write(), user="bob")[0].id
    assert (ledger.info(id).user, ledger.info(his).user) == ("alice", "bob")
    assert (ledger.info(id).turns, ledger.info(his).turns) == (1, 2)


def test_the_export_of_a_fork_never_holds_a_parent_that_another_has_claimed(ledger, monkeypatch):
    monkeypatch.setattr("turnledger.core.owners.may_claim", lambda *_: True)  # As in 0.1.0.
    ledger.create("s").fork("his")
    ledger.session("his", user="bob")
    assert list(ledger.export(user="bob"))
    give(ledger.session("s"), "alice")
    ledger.session("s").append(Message.user("4111-1111"))
    with pytest.raises(InvalidArgument, match="another user"):
        ledger.export(user="bob")


def family(ledger):
    first = ledger.create("first", history=[Message.user("My card is 4111-1111")])
    first.fork("fork").fork("twig")
    first.handoff("second").handoff("third").fork("late")


def owners(ledger):
    return {info.id: info.user for info in ledger.sessions() if info.user}


@pytest.mark.parametrize("claimed", ["first", "second", "third"])
def test_a_claim_takes_the_whole_conversation_and_its_forks(ledger, claimed):
    family(ledger)
    assert "4111" in ledger.briefing(query="card")
    ledger.session(claimed, user="alice")
    assert [info.user for info in ledger.sessions()] == ["alice"] * 6
    assert "4111" not in ledger.briefing() + ledger.briefing(query="card")
    ledger.erase(user="alice")
    assert not ledger.sessions() and ledger.verify().ok


@pytest.mark.parametrize("hers", ["twig", "late"])
@pytest.mark.parametrize("wanted", ["first", "second", "third"])
def test_no_other_user_claims_what_a_claimed_fork_came_from(ledger, hers, wanted):
    family(ledger)
    ledger.session(hers, user="alice")
    with pytest.raises(SessionNotFound):
        ledger.session(wanted, user="bob")
    assert owners(ledger) == {hers: "alice"}


def test_each_fork_of_a_shared_session_may_go_to_a_different_user(ledger):
    template = ledger.create("template")
    for name in ("alice", "bob"):
        ledger.session(template.fork(name).id, user=name)
    assert owners(ledger) == {"alice": "alice", "bob": "bob"}


def test_a_reused_id_is_no_relative_of_what_its_erased_session_left(ledger):
    ledger.create("first").handoff("second")
    ledger.erase(session_id="first")
    ledger.create("first").archive()
    ledger.session("second", user="alice"), ledger.session("first", user="bob")
    assert owners(ledger) == {"second": "alice", "first": "bob"}


def test_a_claim_that_was_cut_short_keeps_others_out_and_a_retry_ends_it(ledger):
    ledger.create("first").handoff("second")
    give(ledger.session("second"), "alice")
    with pytest.raises(SessionNotFound):
        ledger.session("first", user="bob")
    ledger.session("second", user="alice")
    assert ledger.info("first").user == "alice"


@pytest.mark.parametrize("fork_is_taken", [False, True])
def test_an_import_claims_by_the_same_rule(ledger, fork_is_taken):
    file = ClaudeCode()
    file.turn(1)
    id = file.imported(ledger).id
    ledger.session(id).fork("fork")
    ledger.session("fork", user="bob" if fork_is_taken else None)
    assert (ledger.import_file(file.path, user="alice")[0].id != id) == fork_is_taken
    assert ledger.info("fork").user == ("bob" if fork_is_taken else "alice")
