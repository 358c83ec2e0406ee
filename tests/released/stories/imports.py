"""Imported files. They are written to the current folder."""

import asyncio
import json
from pathlib import Path

from agents import SQLiteSession

from support.agent_files import ClaudeCode, Codex, said


def every_format(ledger):
    for path in sources():
        ledger.import_file(path, user="carol")


def sources():
    return [_claude_code().write(), _codex().write(), _messages(), _event_lines(), _database()]


def _claude_code():
    file = ClaudeCode("claude-code")
    file.user("Rename the flamingo module")
    file.call("toolu_1")
    file.result("toolu_1")
    file.assistant("Renamed.")
    file.compact("The module has a new name.")
    file.turn("1")
    file.user("Find its callers", None, isSidechain=True, agentId="a1")
    file.add({"type": "a-type-from-the-future"})
    return file


def _codex():
    file = Codex("codex", base_instructions={"text": "You write code."})
    file.user("Fix the pelican test")
    file.reasoning()
    file.call("call_1")
    file.result("call_1")
    file.assistant("Fixed.")
    file.compact(said("user", "Fix the pelican test"), said("user", "The test is fixed."))
    file.turn("1")
    file.roll_back(1)
    return file


def _messages():
    path = Path("messages.json")
    path.write_text(json.dumps({"system": "Be kind.", "messages": [_HELLO]}))
    return path


def _event_lines():
    path, lines = Path("events.jsonl"), [{"type": "user", "content": "Hi", "ts": 1767225600}]
    lines += [{"type": "tool_use", "name": "wave"}, {"type": "tool_result", "content": "Waved"}]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def _database():
    theirs = SQLiteSession("from-sqlite-session", path := Path("conversations.db"))
    asyncio.run(theirs.add_items([_HELLO]))
    theirs.close()
    return path


_HELLO = {"role": "user", "content": "Hello there"}
