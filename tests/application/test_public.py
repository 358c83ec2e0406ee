"""What an end user is shown gives away nothing that is another's, or the host's."""

import json
import pickle
import re
from functools import partial
from http import HTTPStatus

import pytest

import turnledger
from support.conversation import FORMATS, assistant, calls, context, result, sql, system, user
from support.provider_server import Call, ProviderServer, Said, least_request, reply_events
from turnledger import (
    InvalidArgument,
    LedgerError,
    Message,
    Reasoning,
    StoreError,
    Text,
    text_delta,
    to_public,
)


def every_error():
    """With those that are private, and any that is added later."""
    for name in turnledger.__all__:
        getattr(turnledger, name)
    errors = [LedgerError]
    for error in errors:
        errors += (e for e in error.__subclasses__() if e.__module__.startswith("turnledger"))
    return list(dict.fromkeys(errors))


def answer_to(work):
    with pytest.raises(LedgerError) as raised:
        work()
    return raised.value.http_status, to_public(raised.value)


@pytest.mark.parametrize("kind", every_error(), ids=lambda kind: kind.__name__)
def test_every_error_has_a_status_and_a_text_that_holds_nothing_of_its_own(kind):
    error = kind.__new__(kind, "SECRET")
    error.reply = error.session_id = error.reason = "SECRET"
    assert HTTPStatus(error.http_status) >= 400
    assert re.fullmatch(r"[A-Z][A-Za-z ',.]+\.", kind.public_text)
    assert to_public(error)["text"] == kind.public_text
    assert "SECRET" not in json.dumps(to_public(error))
    assert error.http_status in (409, 502, 503) or not error.retryable


def test_a_busy_store_is_unavailable_and_a_broken_one_is_a_fault():
    busy = pickle.loads(pickle.dumps(StoreError("busy", retryable=True)))
    assert (busy.http_status, StoreError("broken").http_status) == (503, 500)


READS = {
    "resume": lambda ledger, id: ledger.resume(id),
    "session": lambda ledger, id: ledger.session(id),
    "info": lambda ledger, id: ledger.info(id),
    "transcript": lambda ledger, id: ledger.transcript(id, last=5, version=99),
    "events": lambda ledger, id: ledger.events(session_id=id),
    "replay": lambda ledger, id: ledger.replay(id, version=99),
    "calls": lambda ledger, id: ledger.calls(id),
    "export": lambda ledger, id: list(ledger.export(session_id=id)),
    "erase": lambda ledger, id: ledger.erase(session_id=id),
}


def test_another_users_session_in_any_state_looks_like_none(on_disk, path):
    alice, bob = on_disk.for_user("alice"), on_disk.for_user("bob")
    ids = ("open", "held", "archived", "erased", "preserved", "damaged")
    sessions = {id: alice.create(id, history=[user("Hello")]) for id in ids}
    sessions["held"].append(calls("c1"))
    sessions["archived"].archive()
    on_disk.erase(session_id="erased")
    on_disk.preserve(session_id="preserved", reason="case")
    sql(path, "DELETE FROM turnledger_events WHERE stream LIKE '%damaged' AND version = 2")
    assert answer_to(lambda: alice.resume("damaged"))[1]["code"] == "session_quarantined"
    for name, read in READS.items():
        # Erasing can be retried, and an erased session no longer has a user to check.
        asked = [id for id in ("missing", *ids) if (name, id) != ("erase", "erased")]
        answers = {id: answer_to(partial(read, bob, id)) for id in asked}
        assert answers["missing"][0] == 404
        assert answers == dict.fromkeys(answers, answers["missing"]), name


def test_a_refused_erasure_does_not_tell_of_the_legal_hold(ledger):
    ledger.create(user="alice")
    ledger.preserve(user="alice", reason="case 17")
    status, said = answer_to(lambda: ledger.erase(user="alice"))
    assert status == 409 and not re.search("preserv|hold|case", json.dumps(said))


def test_a_user_sees_the_conversation_and_nothing_of_the_hosts(ledger):
    session = ledger.acting_as("SECRET").create("s", labels={"tier": "SECRET"})
    session.append(system("SECRET"), context("SECRET"), user("Refund it"), calls("c1"))
    session.request_approval("c1", reason="SECRET")
    [call] = session.open_calls
    assert to_public(call) == {
        "type": "call",
        "key": call.key,
        "name": "refund",
        "state": "waiting",
    }
    session.decide("c1", approved=True, reason="SECRET")
    session.append(result("c1", "SECRET"))
    session.append(Message("assistant", (Reasoning("SECRET"), Text("Done"))))
    session.remember("SECRET")
    session.append(user("Thanks"), assistant("Bye"))
    session.compact(lambda request: "SECRET", keep_turns=1)
    ledger.erase(session_id="s", versions=[4], reason="SECRET")

    events = [*filter(None, map(to_public, ledger.events(session_id="s")))]
    entries = [*filter(None, map(to_public, ledger.transcript("s")))]
    assert not re.search("SECRET|order", json.dumps(events))
    assert entries == [event for event in events if event["type"] == "message"]
    assert [(e["text"], e["tools"]) for e in entries[:3]] == [
        ("[erased]", []),
        ("", ["refund"]),
        ("Done", []),
    ]
    others = [event for event in events if event not in entries]
    assert [event["type"] for event in others] == ["approval_requested", "call_decided", "erased"]
    assert others[-1]["versions"][0] == [4, 4]


def test_what_has_no_public_form_is_refused():
    with pytest.raises(InvalidArgument, match=r"not ValueError.*msgspec\.to_builtins"):
        to_public(ValueError("SECRET"))


@pytest.mark.parametrize("format", FORMATS)
def test_a_streams_deltas_add_up_to_the_replys_words(format):
    said = Said("It has shipped, at last.", [Call("c1", "track", {"order": 17})], thinking="Hm.")
    with ProviderServer(lambda *_: said) as server:
        created = list(server.create(format)(**least_request(format), stream=True))
        with server.stream(format)(**least_request(format)) as managed:
            for events in (reply_events(format, said), created, managed):
                assert "".join(map(text_delta, events)) == said.text
