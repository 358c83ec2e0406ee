"""When room is short, the guard gives up what costs least, and no more than it must."""

import pytest

from support.conversation import assistant, calls, result, roles, system, user
from support.guarding import Refusal, Scripted, ask, chat, edits, image, prose, replays, too_long
from turnledger import ContextGuard, ContextOverflow, Message, Reasoning, Text, ToolCall


def words(text):
    return len(text.split())


def kinds(message):
    return [block["type"] for block in message["content"]]


def test_a_summary_written_for_a_larger_window_is_clipped_and_erased_with_its_sources(ledger):
    session = ledger.create("s", history=chat(30))
    session.compact(lambda _: f"SECRET {prose(3000)}", keep_turns=0, budget=4000)
    session.append(user("Go on"))
    send = Scripted()
    ask(ContextGuard(2000), session, send)
    summary = ledger.resume("s").context()[0]
    assert summary.clipped and 1000 < words(summary.text) < 2000
    assert words(session.message(summary.version).text) == 3001
    assert replays(ledger) == send.requests
    ledger.erase(session_id="s", versions=[2])
    assert "SECRET" not in str([list(ledger.events()), ledger.resume("s").context()])


def test_the_summary_gives_way_to_a_request_that_nearly_fills_the_window(session):
    session.append(*chat(10), user(prose(1870)))
    ask(ContextGuard(2000, count_tokens=words), session, Scripted())
    assert roles(session.context()) == ["summary", "user", "assistant"]


def test_only_as_many_of_a_requests_images_go_as_must(session):
    session.append(
        Message("user", (Text("Compare"), *(image(side=1000, seed=n) for n in range(4))))
    )
    send = Scripted()
    ask(ContextGuard(5000), session, send)
    assert kinds(send.requests[0]["messages"][0]) == ["text", "text", "image", "image", "image"]


def test_a_requests_image_stays_when_something_else_is_too_large(session):
    write = assistant(tool_calls=[ToolCall("c1", "write", f'{{"text": "{prose(20_000)}"}}')])
    session.append(Message("user", (Text("Copy this"), image())), write, result("c1"))
    send = Scripted()
    ask(ContextGuard(8000), session, send)
    assert "image/png" in str(send.requests)


def test_the_output_limit_is_lowered_before_the_model_loses_its_last_exchange(memory, session):
    write = assistant(tool_calls=[ToolCall("c1", "write", f'{{"text": "{prose(1500)}"}}')])
    session.append(system(prose(3000)), user("Write it"), write, result("c1"))
    send = Scripted()
    ask(ContextGuard(8000, count_tokens=words), session, send, output=4000)
    assert edits(memory) == [] and 2000 <= send.requests[0]["max_tokens"] < 3500


def test_no_request_is_sent_with_room_for_only_a_few_tokens_of_reply(session):
    session.append(user(prose(990)))
    with pytest.raises(ContextOverflow):
        ask(ContextGuard(1000, count_tokens=words), session, Scripted())


def test_an_output_limit_that_fills_the_window_gives_way_before_any_history(memory, session):
    session.append(*chat(3), user("Go on"))
    send = Scripted(too_long())
    ask(ContextGuard(8000, count_tokens=words), session, send, output=8000)
    first, second = (request["max_tokens"] for request in send.requests)
    assert (first < 8000 - 650, second, edits(memory)) == (True, 4000, [])


def test_a_limit_on_results_holds_however_low_it_is(session):
    session.append(user("Look"), calls("c1"), result("c1", prose(180)))
    ask(ContextGuard(8000, count_tokens=words, max_result_tokens=100), session, Scripted())
    assert words(session.context()[2].text) <= 100


def test_a_megabyte_of_text_that_a_proxy_refuses_is_clipped(session):
    session.append(user("Look"), calls("c1"), result("c1", prose(1000) * 160))
    send = Scripted(Refusal("Request Entity Too Large", 413))
    ask(ContextGuard(1_000_000), session, send)
    assert send.sizes[1] < send.sizes[0] / 2


def test_a_refusal_of_reasoning_that_was_not_sent_is_not_retried(session):
    session.append(user("Hi"), Message("assistant", (Reasoning("Hm."), Text("Hello"))), user("So?"))
    send = Scripted(Refusal("Invalid `signature` in `thinking` block"))
    with pytest.raises(Refusal):
        ask(ContextGuard(8000), session, send)
    assert len(send.requests) == 1


def test_system_messages_that_pile_up_are_named_with_the_way_out(session):
    session.append(*(system(f"The time is {n}") for n in range(200)), user("Hi"))
    with pytest.raises(ContextOverflow, match="turn_only=True"):
        ask(ContextGuard(1000), session, Scripted())
