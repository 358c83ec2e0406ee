import pickle

import pytest

import turnledger
from support.conversation import (
    assistant,
    calls,
    result,
    roles,
    system,
    texts,
    turns,
    user,
    valid_renderings,
)
from turnledger import (
    InvalidArgument,
    InvalidMessage,
    LedgerError,
    Message,
    Receipt,
    SessionArchived,
    SessionExists,
    SessionHeld,
    SessionNotFound,
    Text,
)


@pytest.mark.every_store
def test_creation_is_version_1_and_each_message_is_one_event(ledger):
    session = ledger.create("s")
    assert session.version == 1
    assert session.append(system("be brief"), user("hi")) == Receipt(3)
    assert [(m.version, m.session_id) for m in ledger.resume("s").context()] == [(2, "s"), (3, "s")]


@pytest.mark.every_store
def test_an_id_is_taken_once(ledger):
    ledger.create("s").append(user("mine"))
    with pytest.raises(SessionExists):
        ledger.create("s")
    assert texts(ledger.session("s", create=True).context()) == ["mine"]


def test_a_missing_session_is_made_only_when_asked(ledger):
    with pytest.raises(SessionNotFound):
        ledger.session("s")
    assert not ledger.exists("s")
    assert ledger.session("s", create=True, user="alice").user == "alice"


@pytest.mark.every_store
def test_any_text_is_an_id_and_no_two_collide(ledger):
    ids = [
        "a/b",
        "a%2Fb",
        "A/B",
        "../x",
        "'; DROP TABLE x; --",
        "a\0b",
        "a",
        " ",
        "会话",
        "x" * 256,
    ]
    for id in ids:
        ledger.create(id).append(user(id))
    assert [ledger.resume(id).context()[0].text for id in ids] == ids
    assert sorted(info.id for info in ledger.sessions()) == sorted(ids)
    assert ledger.verify().ok


@pytest.mark.parametrize("id", ["", "x" * 257, 7, b"s"])
def test_an_id_outside_the_limits_is_refused(ledger, id):
    with pytest.raises(InvalidArgument, match="session id"):
        ledger.create(id)
    assert ledger.events() == []


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([result("nobody")], "no open call 'nobody'"),
        ([user(b"bytes")], "no bytes"),
    ],
)
def test_a_commit_that_breaks_a_rule_writes_nothing(ledger, messages, cause):
    session = ledger.create("s")
    with pytest.raises(InvalidMessage, match=cause):
        session.append(user("fine"), *messages)
    assert ledger.session("s").version == session.version == 1


def test_more_of_the_same_response_may_follow_an_open_call(ledger):
    session = ledger.create()
    session.append(user("go"), calls("a"), assistant("and"), calls("b"))
    session.append(result("b"), result("a"))
    assert session.open_calls == []
    valid_renderings(session)


def test_system_messages_may_repeat_and_resume_adds_none(ledger):
    ledger.create("s").append(system("x"), user("q"), assistant("a"), system("x"), user("q"))
    assert roles(ledger.resume("s").context()) == ["system", "user", "assistant", "system", "user"]


def test_injected_context_waits_across_restarts_for_the_next_user_message(ledger):
    ledger.create("s").inject("it is Monday")
    session = ledger.resume("s")
    session.append(system("be brief"))
    assert (roles(session.context()), session.injected) == (["system"], ["it is Monday"])
    session.append(*turns(2))
    assert texts(ledger.resume("s").context())[:4] == ["be brief", "it is Monday", "q0", "a0"]
    assert roles(session.context()).count("context") == 1
    assert session.injected == []


def test_a_session_is_interrupted_while_its_last_turn_lacks_a_reply(ledger):
    session = ledger.create("s")
    seen = [ledger.session("s").interrupted]
    for message in (user("q"), calls("a"), result("a"), assistant("done"), system("x")):
        session.append(message)
        seen.append(ledger.session("s").interrupted)
    assert seen == [False, True, True, True, False, False]


@pytest.mark.every_store
def test_nul_round_trips_exactly_and_differs_from_its_escape(ledger):
    message = Message("user", (Text("a\0b \\u0000"),), extra={"k\0": "\0"})
    ledger.create("s", title="t\0", labels={"l\0": "v\0"}).append(message)
    [read] = ledger.resume("s").context()
    assert (read.text, read.extra) == ("a\0b \\u0000", {"k\0": "\0"})
    [info] = ledger.sessions(labels={"l\0": "v\0"})
    assert info.title == "t\0"
    assert ledger.search("b")[0].text == read.text


@pytest.mark.every_store
def test_a_lone_surrogate_is_stored_as_the_replacement_character(ledger):
    session = ledger.create("s", title="\ud83d")
    session.append(user("go"), calls("a", "b"), result("a", "cut \ud83d"))
    session.resolve("b", result="\udc00")
    session = ledger.resume("s")
    assert (session.title, *texts(session.context())[2:]) == ("\ufffd", "cut \ufffd", "\ufffd")
    valid_renderings(session)


@pytest.mark.every_store
def test_unicode_line_separators_round_trip(ledger):
    text = "a\u2028b\u2029c\u0085d\r\ne"
    ledger.create("s").append(user(text))
    assert texts(ledger.resume("s").context()) == [text]


@pytest.mark.every_store
def test_order_does_not_depend_on_the_clock(ledger, clock):
    session = ledger.create("s")
    for message in turns(3):
        clock.advance(-10)
        session.append(message)
    ledger.create("later")
    assert texts(ledger.resume("s").context()) == texts(turns(3))
    assert [info.id for info in ledger.sessions()] == ["later", "s"]


@pytest.mark.every_store
def test_one_writer_in_one_instant_never_conflicts_with_itself(ledger):
    session = ledger.create()
    assert [session.append(user("x")).version for _ in range(20)] == list(range(2, 22))


def test_changing_a_message_after_appending_it_changes_nothing(ledger):
    extra = {"k": [1]}
    session = ledger.create()
    session.append(Message("user", (Text("x"),), extra=extra))
    extra["k"].append(2)
    assert session.context()[0].extra == {"k": [1]}


def test_archive_is_terminal_but_the_session_still_reads_replays_and_forks(ledger):
    session = ledger.create("s")
    session.append(*turns(1))
    assert session.archive(reason="done") == session.archive() == Receipt(4)
    with pytest.raises(SessionArchived):
        ledger.resume("s")
    for command in (
        lambda: session.append(user("x")),
        lambda: session.adopt([user("x")]),
        lambda: session.inject("x"),
        lambda: session.compact(),
        lambda: session.rewrite([]),
        lambda: session.retract([2]),
        lambda: session.pin(2),
        lambda: session.retitle("x"),
        lambda: session.label(["x"]),
    ):
        with pytest.raises(SessionArchived):
            command()
    assert texts(ledger.session("s").context()) == ["q0", "a0"]
    assert ledger.replay("s", version=3).status == "active"
    assert session.fork().append(user("again")).version == 6


def test_a_command_that_changes_nothing_writes_nothing(ledger):
    session = ledger.create(title="t", labels={"a": "1"})
    session.append(user("x"))
    session.append()
    session.retitle("t")
    session.label({"a": "1"}, remove=["absent"])
    session.unpin(2)
    session.rewrite(session.context())
    assert session.compact() is None
    assert ledger.session(session.id).version == 2


def test_every_error_is_a_ledger_error_with_a_code_of_its_own():
    exported = [getattr(turnledger, name) for name in turnledger.__all__]
    errors = [e for e in exported if isinstance(e, type) and issubclass(e, Exception)]
    assert all(issubclass(error, LedgerError) for error in errors)
    errors.remove(turnledger.CallsOpen)  # To a caller it is the hold that it subclasses.
    assert len({error.code for error in errors}) == len(errors) > 12


def test_an_error_can_cross_a_process_boundary(ledger):
    ledger.create("s").append(calls("a"))
    with pytest.raises(SessionHeld) as held:
        ledger.resume("s")
    copy = pickle.loads(pickle.dumps(held.value))
    assert (str(copy), copy.open_calls, copy.session) == (
        str(held.value),
        held.value.open_calls,
        None,
    )
