"""Imports the database of a `SQLiteSession`. Each conversation keeps its id."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from turnledger import (
    Imported,
    InvalidArgument,
    InvalidMessage,
    InvalidTranscript,
    Ledger,
    Message,
    SessionErased,
    SessionExists,
    SessionNotFound,
)
from turnledger.extend import checked_text, original_of
from turnledger.integrations.openai_agents.items import FORMAT, to_message

_COLUMNS = {"id", "session_id", "message_data", "created_at"}
_BRANCHES = "The database has branches. Their items were imported together, in the order stored."


def is_database(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file():  # Looking at the start of a pipe would use it up.
            with path.open("rb") as file:
                return file.read(16) == b"SQLite format 3\0"
    return False


def holds_sessions(path: Path) -> bool:
    """Whether this is a `SQLiteSession`'s database with items in it, and not some other one."""
    with suppress(sqlite3.Error):
        if is_database(path):
            with closing(_read_only(path)) as database:
                firsts = (f"SELECT 1 FROM {table} LIMIT 1" for table in _item_tables(database))
                return any(database.execute(first).fetchone() for first in firsts)
    return False


def import_database(ledger: Ledger, path: Path, user: str | None) -> list[Imported]:
    name = checked_text(str(path), "path")
    try:
        with closing(_read_only(path)) as database:
            imported = [
                _store(ledger, id, messages, warnings, user, checked_text(path.name, "path"))
                for id, messages, warnings in _conversations(database)
            ]
    except sqlite3.Error as error:
        raise InvalidTranscript(f"{name} cannot be read: {error}.") from None
    if not imported:
        raise InvalidTranscript(f"{name} is a SQLite database with no items of a SQLiteSession.")
    return imported


def _read_only(path: Path) -> sqlite3.Connection:
    # Even a reader leaves files beside a WAL database, unless told that nobody else has it open.
    path = path.resolve()
    in_use = any(Path(f"{path}-{ending}").exists() for ending in ("wal", "journal"))
    database = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable={int(not in_use)}", uri=True)
    database.text_factory = lambda stored: stored.decode(errors="replace")
    return database


def _tables(database: sqlite3.Connection) -> list[str]:
    return [name for (name,) in database.execute("SELECT name FROM sqlite_master")]


def _item_tables(database: sqlite3.Connection) -> Iterator[str]:
    """Quoted names. A table is known by its columns, as its name is one of the SDK's options."""
    for table in _tables(database):
        columns = database.execute("SELECT name FROM pragma_table_info(?)", [table])
        if {name for (name,) in columns} >= _COLUMNS:
            yield '"' + table.replace('"', '""') + '"'


def _conversations(database: sqlite3.Connection) -> Iterator[tuple[str, list[Message], list[str]]]:
    branched = (
        "message_structure" in _tables(database)
        and database.execute("SELECT 1 FROM message_structure WHERE branch_id != 'main'").fetchone()
    )
    for table in _item_tables(database):
        rows = database.execute(
            f"SELECT session_id, id, message_data, created_at FROM {table} ORDER BY 1, 2"
        )
        for id, its_rows in groupby(rows, key=lambda row: str(row[0])):
            messages, warnings = [], [_BRANCHES] if branched else []
            for _, number, data, created_at in its_rows:
                if message := _message(data, created_at):
                    messages.append(message)
                else:
                    warnings.append(f"Row {number} holds no item that can be read, so was skipped.")
            yield id, messages, warnings


def _message(data: Any, created_at: Any) -> Message | None:
    try:
        if (item := json.loads(data)) is None:
            return None
        message = to_message(item)
    except (TypeError, ValueError, RecursionError, InvalidMessage):
        return None
    with suppress(TypeError, ValueError):
        return replace(message, sent_at=datetime.fromisoformat(created_at))
    return message


def _store(
    ledger: Ledger,
    id: str,
    messages: list[Message],
    warnings: list[str],
    user: str | None,
    source: str,
) -> Imported:
    def outcome(*more: str, new: bool = False) -> Imported:
        return Imported(id, FORMAT, len(messages), [*warnings, *more], new)

    try:
        with suppress(SessionExists):
            if not _exists(ledger, id):
                session = ledger.create(id, user=user, labels={"source": source}, history=messages)
                held = (f"{c.name} ({c.id}) has no result." for c in session.open_calls)
                return outcome(*held, new=True)
        session = ledger.session(id)
        stored = session.history()
        if all(map(_same, stored, messages)):
            if user is not None:  # Only now, so that it never claims some other conversation.
                session = ledger.session(id, user=user)
                stored = session.history()
            if rest := messages[len(stored) :]:
                session.adopt(rest)
            return outcome(new=bool(rest))
    except SessionErased:
        return outcome("This conversation was erased, so it was not imported again.")
    except SessionNotFound:
        pass
    except (InvalidArgument, InvalidMessage) as error:
        return outcome(f"It was not imported. {error}")
    return outcome("Another conversation already has this id, so this one was not imported.")


def _exists(ledger: Ledger, id: str) -> bool:
    """Raises `SessionErased` if it once did."""
    try:
        ledger.session(id)
    except SessionErased:
        raise
    except SessionNotFound:
        return False
    return True


def _same(stored: Message, read: Message) -> bool:
    return stored.erased or bool(original_of(stored) == original_of(read))
