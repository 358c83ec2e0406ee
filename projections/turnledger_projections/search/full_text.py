"""The terms of the memory index, and their ranking, on SQLite."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, Select, Text, column, func, literal_column, select, table

from turnledger_projections.search.stemming import TOKENIZER


class FullText:
    def __init__(self, name: str) -> None:
        self._table = table(name, column("rowid"), column("terms"))

    def create(self, connection: Connection) -> None:
        connection.exec_driver_sql(
            f"CREATE VIRTUAL TABLE {self._table.name} USING fts5(terms, tokenize = '{TOKENIZER}')"
        )

    def drop(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"DROP TABLE IF EXISTS {self._table.name}")

    def probe(self, connection: Connection) -> None:
        connection.execute(self._table.select().limit(0))

    def add(self, connection: Connection, texts: Mapping[int, str]) -> None:
        rows = [{"rowid": position, "terms": terms} for position, terms in texts.items()]
        connection.execute(self._table.insert(), rows)

    def remove(self, connection: Connection, positions: Sequence[int]) -> None:
        name = self._table.name
        connection.exec_driver_sql(
            f"DELETE FROM {name} WHERE rowid = ?", [(at,) for at in positions]
        )
        # FTS5 only marks terms as deleted, until it merges the parts of its index.
        connection.exec_driver_sql(f"INSERT INTO {name} ({name}) VALUES ('optimize')")

    def scores(self, phrases: Sequence[str]) -> Select[Any, Any]:
        """The `position` and `score` of every message that holds any of the phrases."""
        index = literal_column(self._table.name, Text)
        matches = index.match(" OR ".join(f'"{phrase}"' for phrase in phrases))
        # Looked up by rowid, FTS5 would count each phrase's holders again for every row.
        position = (self._table.c.rowid + 0).label("position")
        return select(position, (-func.bm25(index)).label("score")).where(matches)

    def shares(
        self, connection: Connection, phrases: Sequence[str], positions: Sequence[int]
    ) -> Sequence[Row[int, int, float]]:
        """The position, the number of a phrase, and that phrase's part of the score."""
        name = self._table.name
        each = (
            f"SELECT rowid, {number}, -bm25({name}) FROM {name} "
            f"WHERE {name} MATCH ? AND +rowid IN wanted"
            for number in range(len(phrases))
        )
        statement = f"WITH wanted AS (SELECT value FROM json_each(?)) {' UNION ALL '.join(each)}"
        given = (str(list(positions)), *(f'"{phrase}"' for phrase in phrases))
        return connection.exec_driver_sql(statement, given).all()
