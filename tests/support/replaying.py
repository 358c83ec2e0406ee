"""An agent such as a host writes, to record with a scripted provider and then to replay."""

import json
from dataclasses import dataclass, field

from support.guarding import OUTPUT
from support.provider_replies import Call, Said, as_said, reply_body, reply_events
from turnledger import ContextGuard, Ledger, Message
from turnledger_infrastructure.llm.tools import write_function

TRACK = {"name": "track", "description": "Find an order.", "parameters": {"type": "object"}}
PROMPTS = [Message.user("Where are orders 17 and 18?"), Message.user("Refund the late one")]
REPLIES = [
    Said(
        "Looking.", [Call("c1", "track", {"order": 17}), Call("c2", "track", {"order": 18})], "Hm."
    ),
    Said("17 is late.", id="r2"),
    Said(calls=[Call("c3", "refund", {"order": 17})], id="r3"),
    Said("Refunded.", id="r4"),
]


def run_tool(call):
    return f"{call.name} of order {json.loads(call.arguments)['order']} is done"


def scripted(format, *answers):
    """A `send` that gives or raises each answer in turn. A list is the events of a stream."""
    left = iter(answers)

    def send(**request):
        if isinstance(answer := next(left), BaseException):
            raise answer
        if isinstance(answer, list | dict):
            return answer
        return (reply_events if request.get("stream") else reply_body)(format, as_said(answer))

    return send


@dataclass
class Agent:
    format: str = "anthropic"
    guard: ContextGuard = field(default_factory=lambda: ContextGuard(100_000))
    params: dict = field(default_factory=dict)
    streams: bool = False
    order: object = list

    def __post_init__(self):
        usual = {"format": self.format, "model": "m", OUTPUT[self.format]: 200}
        usual |= {"system": "Be kind.", "tools": [write_function(self.format, TRACK)]}
        self.params, self.replies = usual | self.params, []

    def __call__(self, session, message, *, send, run_tool):
        with session.turn(message):
            while True:
                self.replies.append(self.ask(session, send))
                if not session.open_calls:
                    return
                for call in self.order(session.open_calls):
                    self.answer(session, call, run_tool)

    def ask(self, session, send):
        if self.streams:
            return list(self.guard.stream(session, send, **self.params))
        return self.guard.call(session, send, **self.params)

    def answer(self, session, call, run_tool):
        session.start_call(call)
        session.resolve(call, result=run_tool(call))

    def record(self, ledger, *answers, prompts=PROMPTS, send=None, run_tool=run_tool, id="s"):
        session = ledger.session(id, create=True)
        send = send or scripted(self.format, *answers or REPLIES)
        for message in prompts:
            self(session, message, send=send, run_tool=run_tool)
        return session

    def replay(self, recording, *, send=None, run_tool=None):
        """In a session with an id of its own, as a test would make."""
        session = Ledger("memory://").create(history=recording.history)
        send, run_tool = send or recording.send, run_tool or recording.tool
        for message in recording.prompts:
            self(session, message, send=send, run_tool=run_tool)
        recording.check()
        return session


def said(session):
    """Its history, without what differs from one session to another."""
    return [(m.role, m.content, m.usage) for m in session.history()]


def exported(ledger, id, folder):
    (path := folder / "export.jsonl").write_bytes(b"".join(ledger.export(session_id=id)))
    return path
