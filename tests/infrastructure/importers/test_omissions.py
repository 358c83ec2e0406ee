"""A file gives its whole conversation, or is refused."""

import json

import pytest

ASKED = {"role": "user", "content": "Which fern?"}
USER = {"type": "user", "content": "Which fern?"}
TEXT = {"type": "text", "text": "Maidenhair."}


def reply(*blocks):
    return {"role": "assistant", "content": list(blocks)}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Gemini CLI", {"sessionId": "s", "projectHash": "p", "messages": [USER]}),
        ("Gemini CLI", [USER, {"type": "gemini", "content": "Maidenhair."}]),
        ("Gemini API", [{"role": "user", "parts": [{"text": "Which fern?"}]}]),
        ("Gemini API", {"contents": [{"role": "user", "parts": [{"text": "Which fern?"}]}]}),
        ("OpenCode", {"id": "m", "sessionID": "s", "role": "assistant"}),
        (
            "OpenCode",
            {"info": {"id": "s"}, "messages": [{"info": {"sessionID": "s"}, "parts": [TEXT]}]},
        ),
        ("ChatGPT", [{"title": "Ferns", "mapping": {}, "current_node": "n"}]),
        ("Claude.ai", [{"uuid": "u", "chat_messages": []}]),
        ("ShareGPT", {"conversations": [{"from": "human", "value": "Which fern?"}]}),
        ("LangChain", [{"type": "human", "data": {"content": "Which fern?"}}]),
        ("Pydantic AI", [{"kind": "request", "parts": [{"part_kind": "user-prompt"}]}]),
        ("Vercel", [ASKED, {"role": "assistant", "parts": [TEXT]}]),
        ("Vercel", [ASKED, reply({"type": "tool-call", "toolCallId": "c", "toolName": "t"})]),
        ("Bedrock", [ASKED, reply({"toolUse": {"name": "t"}})]),
        ("Copilot CLI", {"type": "session.start", "data": {}}),
        ("Cursor", {"role": "user", "message": {"content": [TEXT]}}),
        ("Turnledger export", [{"turnledger_export": 1}, {"stream": "s"}]),
    ],
)
def test_a_well_known_format_is_named(refusal, name, value):
    assert name in refusal(value)


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        (USER, {"type": "bot", "content": "Maidenhair."}, "content"),
        (USER, {"type": "agent_turn", "data": {"text": "Maidenhair."}}, "data"),
        (USER, {"type": "tool_call", "name": "find", "arguments": {"shade": True}}, "arguments"),
        (USER, {"type": "message", "role": "assistant", "content": "Maidenhair."}, "content"),
        (USER, {"type": "assistant", "content": "", "toolCalls": [{"name": "find"}]}, "toolCalls"),
        (USER, {"type": "tool_result", "reply": "ok"}, "reply"),
        (USER, {"type": "tool_use", "name": "find", "params": {"shade": True}}, "params"),
        (USER, {"type": "bot", "says": "Maidenhair."}, "says"),
        (USER, {"type": "oracle", "says": ["Try a maidenhair fern there"]}, "says"),
        (ASKED, {"role": "assistant", "text": "Maidenhair."}, "text"),
        (
            ASKED,
            {"role": "assistant", "content": "On it.", "toolCalls": [{"id": "c"}]},
            "toolCalls",
        ),
        (ASKED, reply({"type": "markdown", "text": "Maidenhair."}), "markdown"),
        (ASKED, reply({"type": "txet", "text": "Maidenhair."}), "txet"),
        (ASKED, reply({"type": "tool_us", "id": "c", "name": "find"}), "tool_use"),
    ],
)
def test_words_or_calls_that_would_be_lost_refuse_the_file(refusal, first, second, key):
    said = refusal(first, second)
    assert said.startswith("line 2: ") and repr(key) in said


def test_messages_that_say_nothing_are_no_conversation(refusal):
    assert "nothing to import" in refusal({"role": "assistant", "ref": "elsewhere"})


def test_a_reply_beside_the_request_is_not_dropped(refusal):
    assert '"choices" would be lost' in refusal({"messages": [ASKED], "choices": [reply(TEXT)]})


def test_a_readable_list_beside_a_foreign_one_is_read(read):
    (found,) = read({"messages": [ASKED], "conversations": [{"from": "human", "value": "?"}]})
    assert found.messages[0].text == "Which fern?"


def test_bookkeeping_is_still_skipped(read):
    (found,) = read({"type": "log", "message": "Started"}, USER, {"type": "tick", "n": 1})
    assert [message.text for message in found.messages] == ["Which fern?"]


def test_the_case_of_a_block_type_means_nothing(read):
    def conversation(text, use, result):
        answer = {"type": result, "tool_use_id": "c", "content": [{**TEXT, "type": text}]}
        call = {"type": use, "id": "c", "name": "find", "input": {}}
        messages = [
            ASKED,
            reply({**TEXT, "type": text}, call),
            {"role": "user", "content": [answer]},
        ]
        return read({"system": [{**TEXT, "type": text}], "messages": messages})

    assert conversation("Text", "toolUse", "TOOL_RESULT") == conversation(
        "text", "tool_use", "tool_result"
    )


def test_an_unknown_block_with_no_words_is_kept_and_pointed_out(read):
    (found,) = read(ASKED, reply(TEXT, {"type": "hologram", "ref": 7}))
    assert found.warnings == ["line 2: Kept blocks of unknown type 'hologram' as data only."]


def test_an_export_with_its_keys_sorted_is_named(ledger, refusal):
    ledger.create("s")
    lines = [json.dumps(json.loads(line), sort_keys=True) for line in ledger.export(session_id="s")]
    assert "Turnledger export that has been reformatted" in refusal("\n".join(lines))
