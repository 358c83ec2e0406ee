"""The inverted index on SQLite. It is given stems, and keeps no copy of them."""

from collections.abc import Mapping, Sequence
from math import log

from sqlalchemy import BigInteger, Connection, Double, TextualSelect, text

from turnledger_projections.search.bm25 import Sought, Totals


class FullText:
    def __init__(self, name: str) -> None:
        self._name = name

    def create(self, connection: Connection) -> None:
        connection.exec_driver_sql(
            f"CREATE VIRTUAL TABLE {self._name} USING fts5(stems, content = '', tokenize = ascii)"
        )
        # Merging eight parts at a time, in place of four, rewrites each stem fewer times.
        name = self._name
        connection.exec_driver_sql(f"INSERT INTO {name} ({name}, rank) VALUES ('automerge', 8)")

    def drop(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"DROP TABLE IF EXISTS {self._name}")

    def probe(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"SELECT stems FROM {self._name} LIMIT 0")

    def add(self, connection: Connection, texts: Mapping[int, str]) -> None:
        statement = f"INSERT INTO {self._name} (rowid, stems) VALUES (?, ?)"
        connection.exec_driver_sql(statement, list(texts.items()))

    def remove(self, connection: Connection, texts: Mapping[int, str]) -> None:
        name = self._name
        statement = f"INSERT INTO {name} ({name}, rowid, stems) VALUES ('delete', ?, ?)"
        connection.exec_driver_sql(statement, list(texts.items()))

    def purge(self, connection: Connection) -> None:
        """FTS5 only marks stems as deleted, until it merges the parts of its index."""
        connection.exec_driver_sql(f"INSERT INTO {self._name} ({self._name}) VALUES ('optimize')")

    def holders(self, connection: Connection, phrases: Sequence[str]) -> list[int]:
        count = f"SELECT count(*) FROM {self._name} WHERE {self._name} MATCH ?"
        return [connection.exec_driver_sql(count, (f'"{p}"',)).scalar_one() for p in phrases]

    def scores(self, sought: Sequence[Sought], store: Totals) -> TextualSelect:
        """The `position` and `score` of each candidate."""
        name, shares, given = self._name, [], dict[str, object]()
        for n, each in enumerate(sought):
            # With the plus, FTS5 is not asked for each row by id, and so counts holders only once.
            led = "" if each.leads else "AND +rowid IN led"
            shares.append(
                f"SELECT rowid AS position, -bm25({name}) * :weight{n} AS share FROM {name} "
                f"WHERE {name} MATCH :phrase{n} {led}"
            )
            given[f"phrase{n}"] = f'"{each.phrase}"'
            given[f"weight{n}"] = each.weight / _own_weight(each.holders, store)
        given["leading"] = " OR ".join(f'"{each.phrase}"' for each in sought if each.leads)
        # The limit stops SQLite from moving bm25() inside sum(), where it cannot be called.
        statement = f"""
            WITH led AS (SELECT rowid FROM {name} WHERE {name} MATCH :leading)
            SELECT position, sum(share) AS score FROM ({" UNION ALL ".join(shares)} LIMIT -1)
            GROUP BY position
        """
        return text(statement).bindparams(**given).columns(position=BigInteger, score=Double)


def _own_weight(holders: int, store: Totals) -> float:
    """What `bm25()` multiplies by. It counts the passages of every tenant, so it is divided out."""
    rarity = (store.passages - holders + 0.5) / (holders + 0.5)
    return log(rarity) if rarity > 1 else 1e-6
