"""Sessions of the OpenAI Agents SDK: its own two, and Turnledger's adapter."""

from collections.abc import AsyncIterator, Sequence, Sized
from contextlib import asynccontextmanager, closing
from pathlib import Path

from agents import Session, SQLiteSession, TResponseInputItem
from agents.extensions.memory.sqlalchemy_session import SQLAlchemySession
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.peers.contenders.ledger import open_ledger
from benchmarks.peers.conversation import Conversation, Place
from benchmarks.peers.workload import Said
from turnledger.integrations.openai_agents import LedgerSession


def item(said: Said) -> TResponseInputItem:
    match said.kind:
        case "question":
            return {"role": "user", "content": said.text}
        case "call":
            return {
                "type": "function_call",
                "call_id": said.call_id,
                "name": "search",
                "arguments": said.arguments,
            }
        case "result":
            return {"type": "function_call_output", "call_id": said.call_id, "output": said.text}
        case "answer":
            return {
                "type": "message",
                "id": f"msg_{said.call_id}",
                "role": "assistant",
                "status": "completed",
                "content": [{"type": "output_text", "text": said.text, "annotations": []}],
            }


def _through(session: Session) -> Conversation:
    async def append(batch: Sequence[Said]) -> None:
        await session.add_items([item(said) for said in batch])

    return Conversation(append, session.get_items)


@asynccontextmanager
async def sqlite_session(place: Place, name: str) -> AsyncIterator[Conversation]:
    with closing(SQLiteSession(name, place)) as session:
        yield _through(session)


@asynccontextmanager
async def sqlite_session_per_turn(place: Place, name: str) -> AsyncIterator[Conversation]:
    current = SQLiteSession(name, place)

    async def append(batch: Sequence[Said]) -> None:
        await _through(current).append(batch)

    async def read() -> Sized:
        nonlocal current
        current.close()
        current = SQLiteSession(name, place)
        return await current.get_items()

    try:
        yield Conversation(append, read)
    finally:
        current.close()


@asynccontextmanager
async def sqlalchemy_session(place: Place, name: str) -> AsyncIterator[Conversation]:
    engine = create_async_engine(
        f"sqlite+aiosqlite:///{place}"
        if isinstance(place, Path)
        else make_url(place).set(drivername="postgresql+asyncpg")
    )
    try:
        yield _through(SQLAlchemySession(name, engine=engine, create_tables=True))
    finally:
        await engine.dispose()


@asynccontextmanager
async def ledger_session(place: Place, name: str) -> AsyncIterator[Conversation]:
    with open_ledger(place) as ledger:
        yield _through(LedgerSession(name, ledger))


@asynccontextmanager
async def ledger_session_per_turn(place: Place, name: str) -> AsyncIterator[Conversation]:
    """As in a web server that keeps its ledger, but no session between requests."""
    with open_ledger(place) as ledger:
        current = _through(LedgerSession(name, ledger))

        async def append(batch: Sequence[Said]) -> None:
            await current.append(batch)

        async def read() -> Sized:
            nonlocal current
            current = _through(LedgerSession(name, ledger))
            return await current.read()

        yield Conversation(append, read)
