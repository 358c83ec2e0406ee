"""The terms of the memory index, and their ranking, on SQLite."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Select, Text, column, func, literal_column, select, table

from turnledger_projections.stemming import TOKENIZER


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

    def scores(self, phrases: Sequence[str]) -> Select[Any, Any]:
        """The `position` and `score` of every message that holds any of the phrases."""
        index = literal_column(self._table.name, Text)
        matches = index.match(" OR ".join(f'"{phrase}"' for phrase in phrases))
        position, score = self._table.c.rowid.label("position"), (-func.bm25(index)).label("score")
        return select(position, score).where(matches)
