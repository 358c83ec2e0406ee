"""An import opens no call that must not run, and says what it left out."""

import json

from turnledger_infrastructure.importers.reader import read_conversations


def test_a_call_that_was_cut_off_is_left_out_with_a_warning(tmp_path):
    calls = [{"type": "tool_use", "id": id, "name": "pay", "input": {}} for id in "ab"]
    reply = {"role": "assistant", "content": calls, "stop_reason": "max_tokens"}
    path = tmp_path / "chat.json"
    path.write_text(json.dumps([{"role": "user", "content": "Pay"}, reply]))
    [conversation] = read_conversations(path)
    assert [call.id for call in conversation.messages[-1].tool_calls] == ["a"]
    assert "cut off, refused or declined: 1." in conversation.warnings[0]
