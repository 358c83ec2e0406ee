"""The terms of the memory index, and their ranking, on PostgreSQL.

Its own `ts_rank` takes no account of how rare a term is. This is BM25, as SQLite computes it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
from sqlalchemy import (
    ARRAY,
    BigInteger,
    Column,
    Connection,
    Double,
    Integer,
    MetaData,
    Row,
    Table,
    Text,
    TextClause,
    TextualSelect,
    text,
)

from turnledger_projections.search.stemming import stems

_ROWS_AT_ONCE = 20_000
_K1, _B, _LEAST_WEIGHT = 1.2, 0.75, 1e-6

_ADD = """
    INSERT INTO {postings} (term, position, length, places)
    SELECT * FROM json_to_recordset(CAST(:rows AS json))
        AS given (term text, position bigint, length integer, places integer[])
"""

_REMOVE = """
    WITH removed AS (
        DELETE FROM {postings} WHERE position IN (SELECT unnest(CAST(:positions AS bigint[])))
        RETURNING places
    )
    SELECT coalesce(sum(cardinality(places)), 0) FROM removed
"""

# A phrase occurs wherever each of its terms stands at its own step from one starting place.
_SHARES = """
    WITH found AS (
        SELECT phrase, step, size, position, length, places
        FROM unnest(CAST(:terms AS text[]), CAST(:phrases AS integer[]),
                    CAST(:steps AS integer[]), CAST(:sizes AS integer[]))
            AS wanted (term, phrase, step, size)
        JOIN {postings} USING (term)
        WHERE {postings}.term = ANY(CAST(:terms AS text[]))
    ), counted AS (
        SELECT phrase, position, length, cardinality(places) AS times FROM found WHERE size = 1
        UNION ALL
        SELECT phrase, position, length, count(*) FROM (
            SELECT phrase, position, length FROM found, unnest(places) AS place WHERE size > 1
            GROUP BY phrase, position, length, size, place - step HAVING count(*) = size
        ) AS occurrences GROUP BY phrase, position, length
    ), weighed AS (
        SELECT *, CAST(count(*) OVER (PARTITION BY phrase) AS float8) AS holders FROM counted
    )
    SELECT position, phrase,
        greatest(ln((messages - holders + 0.5) / (holders + 0.5)), {least})
        * times * ({k1} + 1) / (times + {k1} * (1 - {b} + {b} * (length / average))) AS score
    FROM weighed, (
        SELECT max(messages) AS messages,
            CAST(max(terms) AS float8) / nullif(max(messages), 0) AS average
        FROM {totals}
    ) AS totals
"""
_SCORES = f"""
    SELECT position, sum(score ORDER BY phrase) AS score FROM ({_SHARES}) AS shares
    GROUP BY position
"""
_SOME_SHARES = f"{_SHARES} WHERE position = ANY(CAST(:positions AS bigint[]))"


class Postings:
    def __init__(self, name: str) -> None:
        self._metadata = MetaData()
        self._postings = Table(
            name,
            self._metadata,
            Column("term", Text(collation="C"), primary_key=True),
            Column("position", BigInteger, primary_key=True),
            Column("length", Integer, nullable=False),
            Column("places", ARRAY(Integer), nullable=False),
        )
        self._totals = Table(
            f"{name}_totals",
            self._metadata,
            Column("id", Integer, primary_key=True, autoincrement=False),
            Column("messages", BigInteger, nullable=False),
            Column("terms", BigInteger, nullable=False),
        )

    def create(self, connection: Connection) -> None:
        self._metadata.create_all(connection)

    def drop(self, connection: Connection) -> None:
        self._metadata.drop_all(connection)

    def probe(self, connection: Connection) -> None:
        for table in self._metadata.tables.values():
            connection.execute(table.select().limit(0))

    def add(self, connection: Connection, texts: Mapping[int, str]) -> None:
        found, lengths = list(stems(texts)), Counter[int]()
        for _, position, places in found:
            lengths[position] += len(places)
        statement = text(_ADD.format(postings=self._postings.name))
        for start in range(0, len(found), _ROWS_AT_ONCE):
            rows = [
                {"term": term, "position": position, "length": lengths[position], "places": places}
                for term, position, places in found[start : start + _ROWS_AT_ONCE]
            ]
            connection.execute(statement, {"rows": msgspec.json.encode(rows).decode()})
        self._count(connection, messages=len(texts), terms=lengths.total())

    def remove(self, connection: Connection, positions: Sequence[int]) -> None:
        statement = text(_REMOVE.format(postings=self._postings.name))
        terms = connection.scalar(statement, {"positions": list(positions)})
        self._count(connection, messages=-len(positions), terms=-terms)

    def _count(self, connection: Connection, **added: int) -> None:
        raised = {name: self._totals.c[name] + count for name, count in added.items()}
        if not connection.execute(self._totals.update().values(raised)).rowcount:
            connection.execute(self._totals.insert(), {"id": 1, **added})

    def scores(self, phrases: Sequence[str]) -> TextualSelect:
        """The `position` and `score` of every message that holds any of the phrases."""
        return self._asking(_SCORES, phrases).columns(position=BigInteger, score=Double)

    def shares(
        self, connection: Connection, phrases: Sequence[str], positions: Sequence[int]
    ) -> Sequence[Row[int, int, float]]:
        """The position, the number of a phrase, and that phrase's part of the score."""
        statement = self._asking(_SOME_SHARES, phrases)
        return connection.execute(statement, {"positions": list(positions)}).all()

    def _asking(self, sql: str, phrases: Sequence[str]) -> TextClause:
        wanted = [
            (term, phrase, step)
            for term, phrase, steps in stems(dict(enumerate(phrases)))
            for step in steps
        ]
        sizes = Counter(phrase for _, phrase, _ in wanted)
        names = {"postings": self._postings.name, "totals": self._totals.name}
        return text(sql.format(**names, k1=_K1, b=_B, least=_LEAST_WEIGHT)).bindparams(
            terms=[term for term, _, _ in wanted],
            phrases=[phrase for _, phrase, _ in wanted],
            steps=[step for _, _, step in wanted],
            sizes=[sizes[phrase] for _, phrase, _ in wanted],
        )
