"""The inverted index on PostgreSQL, whose own `ts_rank` takes no account of how rare a term is."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import msgspec
from sqlalchemy import (
    ARRAY,
    BigInteger,
    Column,
    Connection,
    Double,
    Integer,
    MetaData,
    Table,
    Text,
    TextClause,
    TextualSelect,
    text,
)

from turnledger_projections.search.bm25 import B_TO_PICK, K1, Sought, Totals

_ROWS_AT_ONCE = 20_000

_GIVEN = """
    json_to_recordset(CAST(:rows AS json))
        AS given (stem text, position bigint, length integer, places integer[])
"""
_ADD = f"INSERT INTO {{postings}} (stem, position, length, places) SELECT * FROM {_GIVEN}"
_REMOVE = f"""
    DELETE FROM {{postings}} AS held USING {_GIVEN}
    WHERE held.stem = given.stem COLLATE "C" AND held.position = given.position
"""

# A phrase occurs wherever each of its stems stands at its own step from one starting place.
_COUNTED = """
    WITH found AS (
        SELECT phrase, step, size, position, length, places
        FROM unnest(CAST(:stems AS text[]), CAST(:phrases AS integer[]),
                    CAST(:steps AS integer[]), CAST(:sizes AS integer[]))
            AS wanted (stem, phrase, step, size)
        JOIN {postings} USING (stem)
        WHERE {postings}.stem = ANY(CAST(:stems AS text[]))
    ), counted AS (
        SELECT phrase, position, length, cardinality(places) AS times FROM found WHERE size = 1
        UNION ALL
        SELECT phrase, position, length, count(*) FROM (
            SELECT phrase, position, length FROM found, unnest(places) AS place WHERE size > 1
            GROUP BY phrase, position, length, size, place - step HAVING count(*) = size
        ) AS occurrences GROUP BY phrase, position, length
    )
"""
_HOLDERS = f"{_COUNTED} SELECT phrase, count(*) FROM counted GROUP BY phrase"
_SCORES = f"""{_COUNTED}
    SELECT position, sum(
        (CAST(:weights AS float8[]))[phrase + 1] * times
        / (times + {K1} * (1 - {B_TO_PICK} + {B_TO_PICK} * length / CAST(:average AS float8)))
        ORDER BY phrase
    ) AS score
    FROM counted GROUP BY position HAVING bool_or((CAST(:leads AS boolean[]))[phrase + 1])
"""


class Postings:
    def __init__(self, name: str) -> None:
        self._postings = Table(
            name,
            MetaData(),
            Column("stem", Text(collation="C"), primary_key=True),
            Column("position", BigInteger, primary_key=True),
            Column("length", Integer, nullable=False),
            Column("places", ARRAY(Integer), nullable=False),
        )

    def create(self, connection: Connection) -> None:
        self._postings.create(connection, checkfirst=True)

    def drop(self, connection: Connection) -> None:
        self._postings.drop(connection, checkfirst=True)

    def probe(self, connection: Connection) -> None:
        connection.execute(self._postings.select().limit(0))

    def add(self, connection: Connection, texts: Mapping[int, str]) -> None:
        self._write(connection, _ADD, texts)

    def remove(self, connection: Connection, texts: Mapping[int, str]) -> None:
        self._write(connection, _REMOVE, texts)

    def purge(self, connection: Connection) -> None:
        """Deleted rows are left to the server's vacuum."""

    def holders(self, connection: Connection, phrases: Sequence[str]) -> list[int]:
        counts = dict[int, int](connection.execute(self._asking(_HOLDERS, phrases)).all())
        return [counts.get(number, 0) for number in range(len(phrases))]

    def scores(self, sought: Sequence[Sought], store: Totals) -> TextualSelect:
        """The `position` and `score` of each candidate, in the order that SQLite gives them."""
        statement = self._asking(_SCORES, [each.phrase for each in sought]).bindparams(
            weights=[each.weight for each in sought],
            leads=[each.leads for each in sought],
            average=store.average,
        )
        return statement.columns(position=BigInteger, score=Double)

    def _write(self, connection: Connection, sql: str, texts: Mapping[int, str]) -> None:
        statement, rows = text(sql.format(postings=self._postings.name)), _rows(texts)
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            connection.execute(statement, {"rows": msgspec.json.encode(some).decode()})

    def _asking(self, sql: str, phrases: Sequence[str]) -> TextClause:
        wanted = [
            (stem, number, step, len(stems))
            for number, stems in enumerate(map(str.split, phrases))
            for step, stem in enumerate(stems)
        ]
        columns = map(list, zip(*wanted, strict=True))
        given = dict(zip(("stems", "phrases", "steps", "sizes"), columns, strict=True))
        return text(sql.format(postings=self._postings.name)).bindparams(**given)


def _rows(texts: Mapping[int, str]) -> Iterator[dict[str, object]]:
    for position, stemmed in texts.items():
        stems, found = stemmed.split(), defaultdict[str, list[int]](list)
        for place, stem in enumerate(stems):
            found[stem].append(place)
        for stem, places in found.items():
            yield {"stem": stem, "position": position, "length": len(stems), "places": places}
