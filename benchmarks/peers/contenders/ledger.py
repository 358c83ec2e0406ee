"""Turnledger's own API."""

from collections.abc import AsyncIterator, Sequence, Sized
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.peers.conversation import Conversation, Place
from benchmarks.peers.workload import Said
from turnledger import Ledger, Message, SessionNotFound, ToolCall


def open_ledger(place: Place) -> Ledger:
    return Ledger(f"sqlite:///{place}" if isinstance(place, Path) else place)


def message(said: Said) -> Message:
    match said.kind:
        case "question":
            return Message.user(said.text)
        case "call":
            return Message.assistant(tool_calls=[ToolCall(said.call_id, "search", said.arguments)])
        case "result":
            return Message.tool_result(said.call_id, said.text)
        case "answer":
            return Message.assistant(said.text)


@asynccontextmanager
async def handle(place: Place, name: str) -> AsyncIterator[Conversation]:
    with open_ledger(place) as ledger:
        try:
            session = ledger.resume(name)
        except SessionNotFound:
            session = ledger.create(name)

        async def append(batch: Sequence[Said]) -> None:
            session.append(*map(message, batch))

        async def read() -> Sized:
            return session.context()

        yield Conversation(append, read)
