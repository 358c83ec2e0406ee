import json
from datetime import UTC, datetime

import pytest

from turnledger_domain.blocks import ToolCall
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_infrastructure.importers.reader import read_conversations

USER = {"type": "user", "content": "hello"}
ASSISTANT = {"type": "assistant", "content": "On it."}


def use(name="f", **keys):
    return {"type": "tool_use", "name": name, **keys}


def result(**keys):
    return {"type": "tool_result", **(keys or {"content": "ok"})}


@pytest.fixture
def messages(read):
    def messages(*lines):
        (conversation,) = read(*lines)
        assert conversation.format == "events"
        return conversation.messages

    return messages


def answered(messages):
    return [message.result.call_id for message in messages if message.result]


def test_text_and_the_calls_after_it_are_one_message(messages):
    system = {"type": "system", "content": "Be brief."}
    assert messages(system, USER, ASSISTANT, use(input={"é": 1}), use("g"), result(), use()) == [
        Message.system("Be brief."),
        Message.user("hello"),
        Message.assistant(
            "On it.", tool_calls=[ToolCall("call_1", "f", '{"é":1}'), ToolCall("call_2", "g")]
        ),
        Message.tool_result("call_1", "ok"),
        Message.assistant(tool_calls=[ToolCall("call_3", "f")]),
    ]


def test_an_assistant_that_only_calls_may_have_null_content(messages):
    assert messages({"type": "assistant", "content": None}, use()) == messages(use())


def test_events_may_come_in_any_container(read):
    lines = [USER, use(), result()]
    assert read(lines) == read({"messages": lines}) == read(*lines)


def test_a_minted_id_collides_with_none_in_the_file(messages):
    found = messages(use(), use(id="call_1"), result(call_id="call_2"))
    assert [call.id for call in found[0].tool_calls] == ["call_3", "call_1"]


def test_a_result_with_no_id_answers_the_oldest_open_call(messages):
    calls = [use(id="a"), use(id="b"), use(id="c")]
    assert answered(messages(*calls, result(id="a"), result(), result())) == ["a", "b", "c"]


def test_a_tools_name_comes_before_age(messages):
    calls = [use("f", id="a"), use("g", id="b"), use("g", id="c")]
    found = messages(*calls, result(name="g"), result(), result(name="g"))
    assert answered(found) == ["b", "a", "c"]


def test_one_tools_result_never_answers_anothers_call(messages):
    found = messages(use("f"), use("g"), result(name="g"), result(name="g"))
    assert pair(found).strays == [2]


def test_a_name_that_no_call_has_falls_back_on_age_with_a_warning(read):
    (found,) = read(use("f", id="a"), result(name="tools.f", content="ok"))
    assert answered(found.messages) == ["a"]
    assert found.warnings[0].startswith("line 2: No call is named 'tools.f'")


@pytest.mark.parametrize("moving_on", [[USER], [result(id="b"), ASSISTANT]])
def test_a_result_does_not_reach_back_into_an_earlier_exchange(messages, moving_on):
    found = messages(use(id="a"), use(id="b"), *moving_on, use(id="c"), result(), result())
    assert answered(found)[-2:] == ["c", "call_1"]


@pytest.mark.parametrize("id", ["id", "tool_use_id", "tool_call_id", "call_id", "toolCallId"])
@pytest.mark.parametrize("output", ["content", "output", "result", "text"])
def test_the_usual_spellings_mean_the_same(messages, id, output):
    found = messages(use(**{id: 7}), result(**{id: "7", output: "ok"}))
    assert found == messages(use(id="7"), result())


def test_a_lines_own_id_gives_way_to_the_calls(messages):
    (found,) = messages(result(id="line-9", call_id="a", content="ok"))
    assert (found.result.call_id, found.extra) == ("a", {"id": "line-9"})


@pytest.mark.parametrize(
    ("keys", "text", "is_error"),
    [
        ({"output": {"rows": [1]}}, '{"rows":[1]}', False),
        ({"output": []}, "[]", False),
        ({"output": 0}, "0", False),
        ({"output": None}, "", False),
        ({"content": [{"type": "text", "text": "ok"}]}, "ok", False),
        ({"content": "no such file", "is_error": True}, "no such file", True),
        ({"error": "no such file"}, "no such file", True),
    ],
)
def test_any_output_becomes_text(messages, keys, text, is_error):
    assert messages(result(id="a", **keys)) == [Message.tool_result("a", text, is_error)]


@pytest.mark.parametrize(
    "ts",
    [
        1_700_000_000.25,
        1_700_000_000_250,
        "1700000000.25",
        "2023-11-14T22:13:20.250Z",
        "2023-11-14T23:13:20.25+01:00",
        "2023-11-14 22:13:20.25",
    ],
)
def test_ts_is_seconds_milliseconds_or_iso_text(messages, ts):
    (found,) = messages({**USER, "ts": ts})
    assert found.sent_at == datetime(2023, 11, 14, 22, 13, 20, 250_000, UTC)


def test_other_keys_are_kept(messages):
    (found,) = messages({**ASSISTANT, "ts": 0, "mood": "calm"}, use(ts=60, retry=2))
    assert (found.extra, found.origin) == ({"mood": "calm"}, None)
    assert found.tool_calls[0].extra == {"retry": 2, "ts": "1970-01-01T00:01:00+00:00"}


def test_unknown_types_are_counted_and_change_nothing_else(read):
    (found,) = read({"type": "start"}, ASSISTANT, {"type": "ping"}, {"type": "Ping"}, use())
    assert found.messages == read(ASSISTANT, use())[0].messages
    assert found.warnings == [
        "line 1: Skipped 1 line of unknown type 'start'.",
        "line 3: Skipped 2 lines, from here on, of unknown type 'ping'.",
    ]


def test_an_object_under_an_unknown_key_is_pointed_out(read):
    (warning,) = read(USER, use(with_={"x": 1}))[0].warnings
    assert warning.startswith("line 2: ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"type": "user", "content": None}, 'needs "content"'),
        ({"type": "user", "body": "hello"}, 'needs "content"'),
        ({"type": "user", "content": [{"type": "image"}]}, 'needs "content"'),
        ({**USER, "text": "goodbye"}, '"content" and "text" differ'),
        ({**USER, "role": "assistant"}, "contradicts"),
        ({**USER, "ts": "01/02/2024"}, "'01/02/2024'"),
        ({**USER, "ts": 1_700_000_000_000_000}, '"ts"'),
        ({**USER, "ts": True}, '"ts"'),
        ({"role": "user", "content": "hello"}, 'with a "type"'),
        ({"type": "tool_use"}, 'needs a "name"'),
        (use(id=["a"]), "id is text or a number"),
        (use(input={"x": float("inf")}), "JSON has no inf"),
        (result(call_id="a", tool_use_id="b"), "differ"),
        (result(is_error="false"), "true or false"),
    ],
)
def test_a_line_that_could_be_misread_is_refused(refusal, line, cause):
    error = refusal(USER, line)
    assert error.startswith("line 2: ")
    assert cause in error


def test_a_result_that_could_answer_an_earlier_call_is_paired_with_a_warning(tmp_path):
    lines = [{"type": "tool_use", "name": name, "input": {}} for name in "abc"]
    lines.insert(2, {"type": "tool_result", "content": "first"})
    lines.append({"type": "tool_result", "content": "whose?"})
    file = tmp_path / "events.jsonl"
    file.write_text("\n".join(map(json.dumps, lines)))
    [warning] = read_conversations(file)[0].warnings
    assert warning.startswith("line 5")
    assert "unanswered call on line 2" in warning
