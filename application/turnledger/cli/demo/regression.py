"""The demo's second agent, run again against the export of its session."""

from pathlib import Path

from turnledger import Diverged, Ledger, Message, OpenCall
from turnledger.cli.demo import inquiry
from turnledger.testing import Recording
from turnledger.text.escape import counted


def verdict(export: Path, run_id: str, prompt: str) -> str:
    recording = Recording.load(export)

    def run_tool(call: OpenCall) -> Message:
        return Message.tool_result(call.id, recording.tool(call))

    agent = inquiry.Agent(inquiry.guard_with(recording.summarizer), recording.send, run_tool)
    with Ledger("memory://") as ledger:
        try:
            session = inquiry.investigate(ledger, run_id, agent, prompt, recording.prompts)
            recording.check()
        except Diverged as divergence:
            return str(divergence)
        calls = counted(len(ledger.calls(session.id)), "model call")
    return f"Today's code made the same {calls}, and nothing diverged."
