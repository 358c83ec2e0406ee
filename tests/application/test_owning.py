import pytest

from turnledger import InvalidArgument, Message, SessionNotFound
from turnledger.extend import Owned


def give(session, *users):
    return session.commit(lambda batch: batch.record(*map(Owned, users))).version


@pytest.mark.parametrize("erased", [[], [1], [3], [1, 3], [3, 1]])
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
