"""Writes files as Claude Code and Codex do, and says briefly what a session made of them."""

import json
from pathlib import Path

from support.validators import problems
from turnledger_domain.blocks import Text, ToolCall, ToolResult

FORMATS = ("anthropic", "openai-chat", "openai-responses")


class AgentFile:
    def __init__(self, name):
        self.path, self.lines = Path(name), []

    def add(self, line):
        self.lines.append(line)
        return line

    def write(self, upto=None):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        texts = (each if isinstance(each, str) else json.dumps(each) for each in self.lines[:upto])
        self.path.write_text("".join(f"{text}\n" for text in texts))
        return self.path

    def imported(self, ledger, upto=None):
        """The main session, after an import."""
        self.report = ledger.import_file(self.write(upto))[0]
        return ledger.session(self.report.id)

    def turn(self, name):
        self.user(f"q{name}")
        return self.assistant(f"a{name}")

    @property
    def time(self):
        return f"2026-03-01T14:{len(self.lines) // 60 % 60:02}:{len(self.lines) % 60:02}Z"


class ClaudeCode(AgentFile):
    """Each line is the child of the one before, unless it names a line to come `after`."""

    def __init__(self, id="s1", name=None, **common):
        super().__init__(name or f"{id}.jsonl")
        self.common = {"sessionId": id, "cwd": "/app", "gitBranch": "main", **common}
        self.tip = None

    def line(self, type, after=..., **fields):
        parent = self.tip if after is ... else after
        links = {"uuid": f"u{len(self.lines) + 1}", "parentUuid": parent and parent["uuid"]}
        self.tip = {"type": type, **links, "timestamp": self.time, **self.common, **fields}
        return self.add(self.tip)

    def user(self, content, after=..., **fields):
        return self.line("user", after, message={"role": "user", "content": content}, **fields)

    def assistant(self, block, id=None, after=..., model="claude", output=5, **fields):
        message = {
            "id": id or f"msg_{len(self.lines)}",
            "model": model,
            "content": [{"type": "text", "text": block} if isinstance(block, str) else block],
            "usage": {"input_tokens": 3, "cache_read_input_tokens": 90, "output_tokens": output},
        }
        return self.line("assistant", after, message=message, **fields)

    def call(self, call, id=None, **options):
        use = {"type": "tool_use", "id": call, "name": "Read", "input": {}}
        return self.assistant(use, id, **options)

    def result(self, call, after=...):
        return self.user([{"type": "tool_result", "tool_use_id": call, "content": "ok"}], after)

    def queued(self, prompt, after=..., mode="prompt"):
        attachment = {"type": "queued_command", "commandMode": mode, "prompt": prompt}
        return self.line("attachment", after, attachment=attachment)

    def boundary(self, **details):
        marks = {"logicalParentUuid": self.tip["uuid"], "compactMetadata": details}
        return self.line("system", None, subtype="compact_boundary", **marks)

    def compact(self, summary, **details):
        self.boundary(**details)
        return self.user(summary, isCompactSummary=True)


def said(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": t} for t in texts]}


class Codex(AgentFile):
    def __init__(self, id="t1", name=None, **header):
        super().__init__(name or f"rollout-{id}.jsonl")
        self.line("session_meta", {"id": id, "cwd": "/app", **header})
        self.line("turn_context", {"model": "gpt"})

    def line(self, type, payload):
        return self.add({"timestamp": self.time, "type": type, "payload": payload})

    def item(self, type, **fields):
        return self.line("response_item", {"type": type, **fields})

    def event(self, type, **fields):
        return self.line("event_msg", {"type": type, **fields})

    def user(self, text):
        self.item(**said("user", text))
        self.event("user_message", message=text)

    def assistant(self, text):
        self.event("agent_message", message=text)
        self.item(**said("assistant", text))

    def reasoning(self):
        self.item("reasoning", summary=[], content=None, encrypted_content="sealed")

    def call(self, call):
        self.item("function_call", call_id=call, name="shell", arguments="{}")

    def result(self, call):
        self.item("function_call_output", call_id=call, output="ok")

    def compact(self, *history, message=""):
        self.line("compacted", {"message": message, "replacement_history": list(history)})

    def roll_back(self, turns):
        self.event("thread_rolled_back", num_turns=turns)


def brief(messages):
    """A word for each block. Only a context's and a summary's role is spelled out."""
    words = []
    for message in messages:
        mark = f"{message.role}:" if message.role in ("context", "summary") else ""
        for block in message.content:
            if isinstance(block, Text):
                words.append(mark + block.text)
            elif isinstance(block, ToolCall):
                words.append(f"call:{block.id}")
            elif isinstance(block, ToolResult):
                words.append(f"result:{block.call_id}")
            else:
                words.append(mark + type(block).__name__.lower())
    return words


def assert_resumable(ledger, id):
    session = ledger.resume(id, unanswered="unknown")
    for format in FORMATS:
        found = problems(format, session.render(format))
        assert not found, (format, found)
