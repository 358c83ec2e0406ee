"""The bare drivers, inserting and reading the messages' text. Nothing is encoded or checked."""

import sqlite3
from collections.abc import AsyncIterator, Sequence, Sized
from contextlib import asynccontextmanager, closing
from itertools import count

import psycopg

from benchmarks.peers.conversation import Conversation, Place
from benchmarks.peers.workload import Said

TABLE = """CREATE TABLE IF NOT EXISTS floor
    (name TEXT, number INTEGER, data {}, PRIMARY KEY (name, number))"""


@asynccontextmanager
async def sqlite(place: Place, name: str) -> AsyncIterator[Conversation]:
    with closing(sqlite3.connect(place)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute(TABLE.format("BLOB"))
        numbers = count()

        async def append(batch: Sequence[Said]) -> None:
            rows = [(name, next(numbers), said.text.encode()) for said in batch]
            with connection:
                connection.executemany("INSERT INTO floor VALUES (?, ?, ?)", rows)

        async def read() -> Sized:
            query = "SELECT data FROM floor WHERE name = ? ORDER BY number"
            return connection.execute(query, [name]).fetchall()

        yield Conversation(append, read)


@asynccontextmanager
async def postgres(place: Place, name: str) -> AsyncIterator[Conversation]:
    """Each message is its own commit, in one round trip, so this is no floor for a batch."""
    with psycopg.connect(str(place), autocommit=True) as connection:
        connection.execute(TABLE.format("BYTEA"))
        numbers = count()

        async def append(batch: Sequence[Said]) -> None:
            for said in batch:
                row = (name, next(numbers), said.text.encode())
                connection.execute("INSERT INTO floor VALUES (%s, %s, %s)", row)

        async def read() -> Sized:
            query = "SELECT data FROM floor WHERE name = %s ORDER BY number"
            return connection.execute(query, [name]).fetchall()

        yield Conversation(append, read)
