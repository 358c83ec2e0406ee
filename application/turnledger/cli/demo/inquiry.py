"""The demo's second agent. It shows the guard, knowledge, work and a handoff."""

import json
import re
import struct
import zlib
from base64 import b64encode
from collections.abc import Callable
from typing import Any, NamedTuple

from turnledger import (
    ContextGuard,
    Ledger,
    Media,
    Message,
    OpenCall,
    SessionHandle,
    Summarizer,
    Text,
    ToolResult,
    estimate_tokens,
)

PROMPT = "You are a shop's quality agent. Check claims against data."
TASKS = {"T1": "Find the cause", "T2": "Draft a letter to owners", "T3": "Send the letter"}
TOOLS = [
    {"name": name, "input_schema": {"type": "object"}}
    for name in ("list_returns", "plot_returns", "read_log", "list_orders", "send_mail")
]
QUESTIONS = [
    "Another tank has cracked. Is this bad luck, or a pattern?",
    "What went wrong with that batch?",
    "How many of those machines are with customers?",
    "Should we recall every batch, to be safe?",
    "Draft a short letter to the owners of batch KX-4471.",
    "The letter is fine. Send it.",
]
SUMMARY = (
    "**Goal:** find out why water tanks crack.\n\n"
    "- Batch KX-4471 has a return rate of 9.2%, against under 1% for the others.\n"
    "- Its mould ran 14 °C too cold on the night shift, which leaves the plastic brittle."
)
# Each reply has its reasoning, its text, and perhaps a tool with its arguments.
_REPLIES: list[tuple[str, str, str, dict[str, Any]]] = [
    ("One case proves little. Compare batches.", "", "list_returns", {"part": "tank"}),
    ("", "One batch stands out. I'll plot it by week.", "plot_returns", {"batch": "KX-4471"}),
    (
        "",
        "It is a pattern, and it is **one batch**.\n\n"
        "| Batch | Sold | Cracked | Rate |\n|---|--:|--:|--:|\n| KX-4470 | 480 | 3 | 0.6% |\n"
        "| **KX-4471** | 454 | 42 | **9.2%** |\n| KX-4472 | 466 | 4 | 0.9% |",
        "",
        {},
    ),
    ("The factory logs each moulding cycle.", "", "read_log", {"path": "mould-3/KX-4471.log"}),
    ("", "`mould-3` ran at **66 °C**, not 80 °C, all night. That leaves plastic brittle.", "", {}),
    ("", "", "list_orders", {"batch": "KX-4471", "returned": False}),
    ("", "**412** are still with customers, and we have an address for each.", "", {}),
    (
        "A wider recall would triple the cost, and the other batches are sound.",
        "No. I recommend recalling only KX-4471:\n\n1. The others fail at the usual rate.\n"
        "2. Their moulds stayed within limits.\n3. New tanks are scarce until March.",
        "",
        {},
    ),
    ("", "> Your machine's water tank may crack. Choose a full refund, or a new tank.", "", {}),
    ("", "Sending it to all 412 owners.", "send_mail", {"batch": "KX-4471", "letter": "recall"}),
]
_RESULTS = {
    "list_returns": [f"return {7000 + n}: tank cracked, batch KX-4471" for n in range(42)],
    "read_log": [f"cycle {n}: mould-3 at {66 + n % 3 / 10} C, target 80 C" for n in range(160)],
    "list_orders": [f"orders {n}-{n + 5}: delivered, address on file" for n in range(1, 412, 6)],
}


class Model:
    """Stands for `client.messages.create`."""

    def __init__(self) -> None:
        self._replies = enumerate(_REPLIES, 1)

    def __call__(self, **request: Any) -> dict[str, Any]:
        number, (thinking, text, tool, arguments) = next(self._replies)
        blocks = [
            (thinking, {"type": "thinking", "thinking": thinking, "signature": "scripted"}),
            (text, {"type": "text", "text": text}),
            (tool, {"type": "tool_use", "id": f"t{number}", "name": tool, "input": arguments}),
        ]
        content = [block for wanted, block in blocks if wanted]
        return {
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": "tool_use" if tool else "end_turn",
            "usage": {"input_tokens": _count(request), "output_tokens": _count(content)},
        }


def result_of(call: OpenCall) -> Message:
    if call.name in _RESULTS:
        return Message.tool_result(call.id, "\n".join(_RESULTS[call.name]))
    plot = Media("image", "image/png", b64encode(_bars([1, 1, 2, 4, 5, 7, 10, 12])).decode())
    return Message("tool", (ToolResult(call.id, (Text("Cracked tanks, by week."), plot)),))


def _count(value: object) -> int:
    """Roughly as a provider would, which does not count an image's base64 as text."""
    text = re.sub(r'"data": "[^"]*"', "", json.dumps(value, ensure_ascii=False))
    return estimate_tokens(text.replace("\\n", "\n")) * 9 // 10


def _bars(values: list[int]) -> bytes:
    """A bar chart, as a PNG with a palette of two colours."""
    height = 8 * max(values) + 12
    rows = (
        b"\0" + b"".join(bytes(6) + bytes([8 * v >= y]) * 28 + bytes(6) for v in values)
        for y in range(height, 0, -1)
    )
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 40 * len(values), height, 8, 3, 0, 0, 0),
        b"PLTE" + bytes.fromhex("ffffff 5b7fe6"),
        b"IDAT" + zlib.compress(b"".join(rows)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


class Agent(NamedTuple):
    """The agent's loop, and what it reaches the outside with."""

    guard: ContextGuard
    send: Callable[..., Any]
    run_tool: Callable[[OpenCall], Message]

    def turn(self, session: SessionHandle, question: Message) -> None:
        session.append(question)
        self.ask(session)
        while session.open_calls:
            for call in session.open_calls:
                session.start_call(call)
                session.append(self.run_tool(call))
            self.ask(session)

    def ask(self, session: SessionHandle) -> None:
        options = {"model": "scripted", "max_tokens": 400, "tools": TOOLS}
        self.guard.call(session, self.send, format="anthropic", **options)


def guard_with(summarizer: Summarizer) -> ContextGuard:
    return ContextGuard(window=4000, keep_turns=1, summarizer=summarizer)


def work_of(run_id: str) -> str:
    return f"{run_id}-recall"


def investigate(
    ledger: Ledger, run_id: str, agent: Agent, prompt: str, questions: list[Message]
) -> SessionHandle:
    work = ledger.work(work_of(run_id), user="demo-staff")
    work.draft("requirements", "Reach every owner of a faulty tank before it leaks.")
    work.plan(
        "Find and replace the faulty water tanks",
        tasks=TASKS,
        dependencies={"T2": ["T1"], "T3": ["T2"]},
        acceptance={"T3": "Every owner has been offered a refund or a new tank"},
        reviewers=["safety"],
    )
    session = ledger.create(
        f"{run_id}-inquiry",
        user="demo-staff",
        title="Why are espresso machine tanks cracking?",
        labels=["demo"],
        work=work.name,
    )
    session.append(Message.system(prompt))
    session.inject(f"Support has refunded order 17 for a cracked tank, in session {run_id}.")
    work.start("T1", agent="quality-agent")
    for question in questions[:2]:
        agent.turn(session, question)
    finding = "Mould 3 ran 14 °C too cold for batch KX-4471, so its tanks are brittle."
    session.remember(finding, area="tanks", cites=session.context()[-1], shared=True)
    work.complete("T1", evidence=finding)

    for question in questions[2:]:
        agent.turn(session, question)
    session.remember(
        "Recall batch KX-4471, and no other.",
        kind="decision",
        area="tanks",
        why="The other batches fail at the usual rate.",
        cites=session.context()[-2:],
    )
    return session


def run(ledger: Ledger, run_id: str) -> tuple[str, str]:
    """Return the ids of the session, and of the one that it hands off to."""
    ledger, questions = ledger.acting_as("quality-agent"), list(map(Message.user, QUESTIONS))
    agent = Agent(guard_with(lambda request: SUMMARY), Model(), result_of)
    session = investigate(ledger, run_id, agent, PROMPT, questions[:4])
    work = ledger.work(work_of(run_id))
    work.start("T2", agent="writer")
    writer = work.delegate("T2", agent="writer")
    agent.turn(writer, questions[4])
    work.complete("T2", evidence="The letter is drafted.")
    session.checkpoint(
        goal="Replace the faulty tanks",
        completed=["Find the cause", "Draft the letter"],
        in_progress=["Send the letter to 412 owners"],
    )

    successor = session.handoff(f"{run_id}-mailing")
    successor.retitle("Send the recall letter")
    work.start("T3", agent="quality-agent")
    successor.append(questions[5])
    agent.ask(successor)
    successor.request_approval(successor.open_calls[0], reason="It writes to 412 customers.")
    return session.id, successor.id
