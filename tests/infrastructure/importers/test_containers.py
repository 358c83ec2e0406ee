import json

import pytest

from turnledger_domain.intake import admit

HI = {"role": "user", "content": "hi"}
BYE = {"role": "user", "content": "bye"}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
CHAT = [
    HI,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "ok"},
]
ANTHROPIC = [
    HI,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]},
]


def said(*blocks, role="user"):
    return {"role": role, "content": list(blocks)}


@pytest.mark.parametrize(("format", "messages"), [("openai-chat", CHAT), ("anthropic", ANTHROPIC)])
def test_every_container_gives_the_same_conversation(read, format, messages):
    (bare,) = read(messages)
    assert bare.format == format
    assert [message.role for message in bare.messages] == ["user", "assistant", "tool"]
    assert bare.messages == [admit(message) for message in bare.messages]
    assert read(*messages) == [bare]
    assert read({"model": "m", "messages": messages}) == [bare]
    assert read({"trajectory": [{"action": "ls"}], "history": messages}) == [bare]
    assert read([{"task_id": 1, "reward": 1.0, "traj": messages}]) == [bare]


def test_several_conversations_come_in_file_order(read):
    expected = read([HI]) + read([BYE])
    assert read({"messages": [HI]}, {"messages": [BYE]}) == expected
    assert read([{"traj": [HI]}, {"traj": [BYE]}]) == expected
    assert read([HI], [BYE]) == read([[HI], [BYE]]) == expected


def test_the_format_is_detected_for_each_conversation(read):
    found = read({"messages": CHAT}, {"messages": ANTHROPIC}, {"messages": [HI]})
    assert [each.format for each in found] == ["openai-chat", "anthropic", "openai-chat"]


def test_a_top_level_system_prompt_is_the_first_message(read):
    (found,) = read({"system": "Be brief.", "messages": [HI]})
    assert found.format == "anthropic"
    assert [(m.role, m.text) for m in found.messages] == [("system", "Be brief."), ("user", "hi")]


@pytest.mark.parametrize(
    "message",
    [
        said({"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}),
        said({"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}),
        said({"type": "document", "source": {"type": "file", "file_id": "f"}}),
        said({"type": "thinking", "thinking": "", "signature": "s"}, role="assistant"),
        said({"type": "server_tool_use", "id": "s", "name": "f", "input": {}}, role="assistant"),
        said({"type": "compaction", "content": "so far"}, role="assistant"),
    ],
)
def test_one_anthropic_mark_is_enough(read, message):
    assert read([HI, message])[0].format == "anthropic"


def test_cache_marks_do_not_make_a_chat_conversation_anthropic(read):
    cached = said({"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}})
    assert read([cached, *CHAT])[0].format == "openai-chat"


def test_a_conversation_in_two_formats_is_refused(refusal):
    assert refusal(*CHAT, *ANTHROPIC).startswith("line 5: The conversation mixes")


def test_a_run_with_no_messages_is_skipped_with_a_warning(read):
    (found,) = read({"traj": [HI]}, {"traj": []})
    assert found.warnings == ["line 2: Skipped a conversation with no messages."]


def test_a_message_with_a_history_key_is_still_a_message(read):
    (found,) = read({**HI, "history": [BYE]})
    assert [message.text for message in found.messages] == ["hi"]


def test_two_different_lists_are_not_chosen_between(read, refusal):
    assert '"messages" and "history" differ' in refusal({"messages": [HI], "history": [BYE]})
    assert read({"messages": [HI], "history": [HI]}) == read([HI])


def test_messages_and_conversations_do_not_share_a_file(refusal):
    assert refusal({"messages": [HI]}, HI).startswith("line 2: Expected a conversation")
    assert refusal(HI, {"messages": [HI]}).startswith("line 2: Expected a message")


@pytest.mark.parametrize(
    "bad",
    [
        {"role": "wizard", "content": "hi"},
        {"role": "user", "content": 7},
        {"role": "user", "content": "hi", "score": float("nan")},
        {"content": "hi"},
        "hi",
    ],
)
@pytest.mark.parametrize("messages", [CHAT, ANTHROPIC])
def test_a_bad_message_is_named_by_the_line_on_which_it_starts(refusal, messages, bad):
    runs = [{"traj": messages}, {"info": {"traj": "]}"}, "traj": [*messages, "HERE", HI]}]
    text = json.dumps(runs, indent=2)
    line = text.partition('"HERE"')[0].count("\n") + 1
    assert refusal(text.replace('"HERE"', json.dumps(bad, indent=2))).startswith(f"line {line}: ")


def test_a_bad_system_prompt_is_named_by_its_own_line(refusal):
    assert refusal(f'{{"messages": [{json.dumps(HI)}],\n"system": 7}}').startswith("line 2: ")


def test_a_message_over_the_size_limit_is_named_by_its_line(refusal, monkeypatch):
    monkeypatch.setattr("turnledger_domain.values.MAX_BYTES", 1000)
    error = refusal(*ANTHROPIC, {"role": "user", "content": "x" * 1000}, HI)
    assert error.startswith("line 4: ")
    assert "over the limit" in error


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("Claude Code", {"type": "user", "uuid": "u", "parentUuid": None, "message": HI}),
        ("Claude Code", {"type": "summary", "summary": "A title", "leafUuid": "u"}),
        ("Codex", {"timestamp": "2026-01-01", "type": "session_meta", "payload": {"id": "t"}}),
        ("Codex", {"id": "t", "timestamp": "2025-06-01", "instructions": None}),
    ],
)
def test_a_coding_agents_file_is_recognised_even_when_torn(refusal, name, line):
    assert refusal(json.dumps(line) + '\n{"type": "us').startswith(f"line 1: This is a {name}")


@pytest.mark.parametrize(
    "item",
    [
        said({"type": "input_text", "text": "hi"}),
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
    ],
)
def test_responses_items_are_not_taken_for_chat_messages(refusal, item):
    assert refusal(HI, item).startswith("line 2: This is an OpenAI Responses item")
