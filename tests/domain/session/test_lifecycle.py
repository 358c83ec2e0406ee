import pytest

from support.conversation import calls, turns, user
from support.rules import adopt, after, append, session_with
from turnledger import SessionArchived, SessionHeld, SessionNotFound
from turnledger_domain.folds import Owned
from turnledger_domain.session.events import Archived, Labelled, Retitled

ARCHIVED = session_with(*turns(1)).given(Archived("done"))


def archive(session):
    return session.archive("done")


def test_a_session_is_archived_once_and_never_with_a_call_open():
    session_with().when(archive).then(Archived("done")).when(archive).then()
    session_with(calls("a")).when(archive).then_refused(SessionHeld)


@pytest.mark.parametrize(
    "command",
    [
        append(user("x")),
        adopt(user("x")),
        lambda s: s.inject("x"),
        lambda s: s.start_call("a", after(0), 60, False),
        lambda s: s.renew_lease("a", after(0), 60),
        lambda s: s.request_approval("a", ""),
        lambda s: s.pause_call("a", ""),
        lambda s: s.end_wait("a"),
        lambda s: s.decide("a", True, ""),
        lambda s: s.resolve("a", "x", False),
        lambda s: s.resolve_abandoned(after(0)),
        lambda s: s.plan_compaction(1, 500),
        lambda s: s.clip({}),
        lambda s: s.rewrite([], ""),
        lambda s: s.retract([2], ""),
        lambda s: s.stage(user("x"), None),
        lambda s: s.place([2], ""),
        lambda s: s.pin(2, True),
        lambda s: s.retitle("x"),
        lambda s: s.label({"x": ""}, ()),
    ],
)
def test_an_archived_session_takes_no_command_even_when_erased(command):
    ARCHIVED.when(command).then_refused(SessionArchived, match=r"archived \(done\)")
    ARCHIVED.erased().when(command).then_refused(SessionArchived)


def test_a_title_or_a_label_is_recorded_only_if_it_changes():
    session = session_with().given(Retitled("t"), Labelled({"a": "1", "b": "2"}))
    session.when(lambda s: s.retitle("t")).then()
    session.when(lambda s: s.retitle("u")).then(Retitled("u"))
    session.when(lambda s: s.label({"a": "1"}, ["absent"])).then()
    session.when(lambda s: s.label({"a": "1", "c": "3"}, ["b"])).then(Labelled({"c": "3"}, ("b",)))


def test_even_an_archived_session_takes_a_user_and_never_a_second():
    claimed = ARCHIVED.when(lambda s: s.claim("alice")).then(Owned("alice"))
    claimed.when(lambda s: s.claim("alice")).then()
    claimed.when(lambda s: s.claim("bob")).then_refused(SessionNotFound)
