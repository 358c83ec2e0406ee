"""The eventsourcing library as its tutorial uses it: an aggregate, with an event to a message."""

from collections.abc import AsyncIterator, Sequence, Sized
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from uuid import NAMESPACE_URL, UUID, uuid5

from eventsourcing.application import AggregateNotFoundError, Application
from eventsourcing.domain import Aggregate, event
from sqlalchemy import make_url

from benchmarks.peers.conversation import Conversation, Place
from benchmarks.peers.workload import Said


class Chat(Aggregate):
    def __init__(self, name: str) -> None:
        self.name = name
        self.messages: list[tuple[str, str, str]] = []

    @staticmethod
    def create_id(name: str) -> UUID:
        return uuid5(NAMESPACE_URL, name)

    @event("Added")
    def add(self, kind: str, text: str, call_id: str) -> None:
        self.messages.append((kind, text, call_id))


def _settings(place: Place, functions: bool) -> dict[str, str]:
    if isinstance(place, Path):
        return {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(place)}
    url = make_url(place)
    return {
        "PERSISTENCE_MODULE": "eventsourcing.postgres",
        "POSTGRES_DBNAME": url.database or "",
        "POSTGRES_HOST": url.host or "",
        "POSTGRES_PORT": str(url.port or 5432),
        "POSTGRES_USER": url.username or "",
        "POSTGRES_PASSWORD": url.password or "",
        "POSTGRES_ENABLE_DB_FUNCTIONS": "yes" if functions else "no",
    }


@asynccontextmanager
async def stock(place: Place, name: str, functions: bool = False) -> AsyncIterator[Conversation]:
    with closing(Application[UUID](_settings(place, functions))) as application:
        try:
            chat: Chat = application.repository.get(Chat.create_id(name))
        except AggregateNotFoundError:
            application.save(chat := Chat(name))

        async def append(batch: Sequence[Said]) -> None:
            for said in batch:
                chat.add(said.kind, said.text, said.call_id)
            application.save(chat)

        async def read() -> Sized:
            return chat.messages

        yield Conversation(append, read)


with_functions = partial(stock, functions=True)
"""Its option to insert through a function in PostgreSQL, which saves round trips."""
