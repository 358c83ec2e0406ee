"""Reads the database of the OpenAI Agents SDK's `SQLiteSession`."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from turnledger_domain.errors import InvalidMessage, InvalidTranscript
from turnledger_domain.messages import Message
from turnledger_domain.values import clean_text
from turnledger_infrastructure.formats.openai_agents import to_message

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


def conversations(path: Path) -> Iterator[tuple[str, list[Message], list[str]]]:
    """Each one's id, messages and warnings."""
    name, found = clean_text(str(path)), False
    try:
        with closing(_read_only(path)) as database:
            for conversation in _conversations(database):
                found = True
                yield conversation
    except sqlite3.Error as error:
        raise InvalidTranscript(f"{name} cannot be read: {error}.") from None
    if not found:
        raise InvalidTranscript(f"{name} is a SQLite database with no items of a SQLiteSession.")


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
