import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnledger import (
    Conflict,
    Erased,
    InvalidArgument,
    InvalidMessage,
    Ledger,
    Media,
    Message,
    Text,
    ToolCall,
    Usage,
)
from turnledger.extend import Event, Fold, original_of, with_original

CALL = Message.assistant(tool_calls=[ToolCall("c1", "refund")])


class Marked(Event, frozen=True):
    event_type = "acme.marked"

    versions: list[int]


class Marks(Fold):
    events = (Marked,)
    versions = ()

    def apply(self, event):
        self.versions = event.data.versions


@pytest.mark.every_store
def test_messages_commands_and_own_events_are_one_commit(ledger):
    session = ledger.create("s")
    session.inject("today is Monday")

    def build(batch):
        batch.record(Marked(batch.adopt([Message.user("hi"), CALL])))
        batch.start_call("c1")

    session.commit(build)

    assert [e.ends_commit for e in ledger.events(session_id="s")][2:] == [False] * 4 + [True]
    loaded = ledger.session("s")
    assert [loaded.message(v).role for v in loaded.state(Marks).versions] == ["user", "assistant"]
    assert [call.state for call in loaded.open_calls] == ["started"]


def test_a_refused_step_leaves_the_log_and_the_handle_as_they_were():
    session = Ledger("memory://").create(history=[CALL])
    session.request_approval("c1")

    def build(batch):
        batch.decide("c1", approved=True)
        batch.append(Message.user("too early"))

    with pytest.raises(InvalidMessage):
        session.commit(build)
    assert (session.version, session.open_calls[0].state) == (3, "waiting")


def test_a_batch_conflicts_with_a_message_that_its_handle_has_not_seen():
    ledger = Ledger("memory://")
    session = ledger.create("s")
    ledger.session("s").append(Message.user("first"))
    with pytest.raises(Conflict):
        session.commit(lambda batch: batch.record(Marked([])))


def test_placing_may_cut_an_exchange():
    ledger = Ledger("memory://")
    session = ledger.create("s", history=[CALL, Message.tool_result("c1", "ok")])
    session.commit(lambda batch: batch.place([batch.stage(Message.user("before")), 2]))
    loaded = ledger.session("s")
    assert ([m.version for m in loaded.context()], loaded.status) == ([4, 2], "held")


def test_a_started_tool_may_stop_to_ask_and_then_needs_a_new_decision():
    ledger = Ledger("memory://")
    session = ledger.create("s", history=[CALL])
    session.decide("c1", approved=True)
    session.start_call("c1")
    session.commit(lambda batch: batch.pause_call("c1"))
    assert (ledger.info("s").status, ledger.session("s").open_calls[0].state) == ("waiting",) * 2
    session.decide("c1", approved=False)


@pytest.mark.parametrize("format", ["anthropic", "openai-chat", "openai-responses"])
def test_a_hosts_call_replays_and_copies_no_message(format):
    ledger, sent = Ledger("memory://"), []
    session = ledger.create("s")
    for turn in range(1, 4):
        session.append(Message.user(f"question {turn}"))
        sent.append({"model": "m", "instructions": "Be brief.", **session.render(format)})
        session.commit(lambda b: b.begin_model_call(format, sent[-1] | {"api_key": "sk-1"}))

        def replied(batch, turn=turn):
            batch.end_model_call(turn, usage=Usage(7, 1))
            batch.append(Message.assistant("answer"))

        session.commit(replied)
    session.compact(lambda request: "earlier", keep_turns=0)

    assert [ledger.request("s", n) for n in (1, 2, 3)] == sent
    assert {(c.outcome, c.usage.total, len(c.versions)) for c in ledger.calls("s")} == {
        ("replied", 8, 1)
    }
    calls = [e.data for e in ledger.events(session_id="s") if e.type.startswith("turnledger.model")]
    stored = [e.data.name for e in ledger.events(type="turnledger.parameter_stored")]
    assert "question" not in str(calls) and stored == ["instructions"]


def test_input_that_is_not_in_the_context_replays_and_is_erased_with_it():
    ledger = Ledger("memory://")
    session = ledger.create("s", history=[Message.user("card xyzzy"), Message.user("thanks")])
    request = {"messages": [Message.user("CARD xyzzy"), session.context()[1]]}
    session.commit(lambda batch: batch.begin_model_call("openai-chat", request))
    assert [m["content"] for m in ledger.request("s", 1)["messages"]] == ["CARD xyzzy", "thanks"]

    ledger.erase(session_id="s", versions=[2])

    assert "xyzzy" not in str([event.data for event in ledger.events(session_id="s")])
    with pytest.raises(Erased):
        ledger.request("s", 1)


def test_a_call_in_the_same_commit_as_its_input_replays_and_leaves_no_digest_of_erased_text():
    def build(batch):
        batch.append(Message.user("pin 1234"))
        batch.begin_model_call("anthropic", {"messages": batch.context()})

    ledger = Ledger("memory://")
    ledger.create("s").commit(build)
    assert ledger.request("s", 1) == ledger.session("s").render("anthropic")
    ledger.erase(session_id="s", versions=[2])
    assert ledger.events(type="turnledger.model_called")[0].erased


def test_only_an_attempt_that_began_can_end():
    with pytest.raises(InvalidArgument, match="no attempt 1"):
        Ledger("memory://").create().commit(lambda batch: batch.end_model_call(1))


WORDS = st.sampled_from(["", "hi", "[1]", "[true]", '{"a":1}', "QUJD", "data:;base64,QUJD"])
JSON = st.recursive(
    WORDS | st.sampled_from([None, 1, True, 1.0]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(JSON, WORDS)
def test_an_original_comes_back_exactly(value, text):
    message = Message("user", (Text(text), Media("image", data="QUJD")))
    session = Ledger("memory://").create(history=[with_original(message, value)])
    assert json.dumps(original_of(session.context()[0])) == json.dumps(value)


def test_an_original_is_the_same_before_and_after_it_is_stored():
    message = with_original(Message.user("a\ud800"), {"said": "a\ud800"})
    [stored] = Ledger("memory://").create(history=[message]).context()
    assert original_of(message) == original_of(stored) == {"said": "a\ufffd"}


def test_an_original_repeats_no_text_and_follows_an_edit():
    message = with_original(Message.user("card xyzzy"), {"said": ["card xyzzy"]})
    assert "xyzzy" not in str(message.shape)
    assert original_of(msgspec.structs.replace(message, content=(Text("x"),))) == {"said": ["x"]}
    assert original_of(msgspec.structs.replace(message, content=())) is None
