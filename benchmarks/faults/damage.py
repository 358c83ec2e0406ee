"""Damages a closed SQLite file, knowing nothing of any store's schema."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    table: str
    rowid: int


class Value(NamedTuple):
    row: Row
    column: str
    content: bytes
    is_text: bool


def rows(path: Path) -> set[Row]:
    with _editing(path) as connection:
        tables = connection.execute(
            "SELECT name FROM pragma_table_list"
            " WHERE type = 'table' AND NOT wr AND name NOT LIKE 'sqlite_%'"
        ).fetchall()
        return {
            Row(table, rowid)
            for (table,) in tables
            for (rowid,) in connection.execute(f"SELECT rowid FROM {table}")
        }


def delete(path: Path, targets: Iterable[Row]) -> None:
    with _editing(path) as connection:
        for row in targets:
            connection.execute(f"DELETE FROM {row.table} WHERE rowid = ?", (row.rowid,))


def change_byte(path: Path, targets: Iterable[Row], text: str) -> None:
    """Flips a bit in each copy of `text`, or in the middle of each row's ciphertext."""
    plain = text.encode()
    with _editing(path) as connection:
        values = [_values(connection, row) for row in targets]
        copies = [value for row in values for value in row if plain in value.content]
        for value in copies:
            _flip(connection, value, value.content.index(plain))
        if not copies:
            for row in values:
                longest = max(row, key=lambda value: len(value.content))
                _flip(connection, longest, len(longest.content) // 2)


def _values(connection: sqlite3.Connection, row: Row) -> list[Value]:
    cursor = connection.execute(f"SELECT * FROM {row.table} WHERE rowid = ?", (row.rowid,))
    return [
        Value(row, column, held.encode() if isinstance(held, str) else held, isinstance(held, str))
        for (column, *_), held in zip(cursor.description, cursor.fetchone(), strict=True)
        if isinstance(held, str | bytes)
    ]


def _flip(connection: sqlite3.Connection, value: Value, offset: int) -> None:
    content = bytearray(value.content)
    content[offset] ^= 1
    connection.execute(
        f"UPDATE {value.row.table} SET {value.column} = ? WHERE rowid = ?",
        (content.decode() if value.is_text else bytes(content), value.row.rowid),
    )


@contextmanager
def _editing(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path)) as connection, connection:
        yield connection
