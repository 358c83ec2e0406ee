"""Which passages of a tenant hold a phrase. No tenant's stems are another's."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from math import inf, log
from typing import Any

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
    func,
    select,
    text,
)

from turnledger_projections.cipher import cipher_of
from turnledger_projections.columns import AnyText, is_postgres
from turnledger_projections.projection import BadRows, Projection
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

_TIMES = f"""{_COUNTED}
    SELECT phrase, position, times FROM counted WHERE position = ANY(CAST(:among AS bigint[]))
"""
# From each place of the rarest stem, the others are looked up by key, however common they are.
_HOLDING = """
    SELECT position FROM {postings} AS rarest WHERE stem = :rarest AND EXISTS (
        SELECT FROM unnest(rarest.places) AS place WHERE NOT EXISTS (
            SELECT FROM unnest(CAST(:stems AS text[])) WITH ORDINALITY AS wanted (stem, step)
            WHERE NOT coalesce((
                SELECT place - :step + wanted.step - 1 = ANY(other.places) FROM {postings} AS other
                WHERE other.stem = wanted.stem COLLATE "C" AND other.position = rarest.position
            ), false)
        )
    )
"""

# A query's rarest phrases bring the first candidates, until they have this many holders.
ENOUGH_HOLDERS = 5_000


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

    def holding(self, stems: Sequence[str], rarest: int) -> TextualSelect:
        """The `position` of each passage that has these stems in a row."""
        statement = text(_HOLDING.format(postings=self._postings.name))
        statement = statement.bindparams(stems=stems, rarest=stems[rarest], step=rarest)
        return statement.columns(position=BigInteger)

    def times(
        self,
        connection: Connection,
        sought: Sequence[Sought],
        lengths: Mapping[int, int],
        store: Totals,
    ) -> list[dict[int, int]]:
        statement = self._asking(_TIMES, [each.phrase for each in sought])
        found: list[dict[int, int]] = [{} for _ in sought]
        for number, position, times in connection.execute(statement, {"among": list(lengths)}):
            found[number][position] = times
        return found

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


class FullText:
    def __init__(self, name: str) -> None:
        self._name = name

    def create(self, connection: Connection) -> None:
        options = """content = '', tokenize = "ascii tokenchars '#+'" """
        connection.exec_driver_sql(
            f"CREATE VIRTUAL TABLE {self._name} USING fts5(stems, {options})"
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

    def holding(self, stems: Sequence[str], rarest: int) -> TextualSelect:
        """The `position` of each passage that has these stems in a row."""
        statement = text(f"SELECT rowid AS position FROM {self._name}(:quote)")
        return statement.bindparams(quote=f'"{" ".join(stems)}"').columns(position=BigInteger)

    def times(
        self,
        connection: Connection,
        sought: Sequence[Sought],
        lengths: Mapping[int, int],
        store: Totals,
    ) -> list[dict[int, int]]:
        """FTS5 does not say how often a row has a phrase, so that is worked back from its score."""
        name, among = self._name, msgspec.json.encode(list(lengths)).decode()
        scores = f"""
            SELECT rowid, -bm25({name}) FROM {name}(?)
            WHERE +rowid IN (SELECT value FROM json_each(?))
        """
        found: list[dict[int, int]] = [{} for _ in sought]
        for each, times in zip(sought, found, strict=True):
            most = (K1 + 1) * _own_weight(each.holders, store)
            asked = f'"{each.phrase}"', among
            for at, score in (
                connection.exec_driver_sql(scores, asked).all() if each.holders else ()
            ):
                half = K1 * (1 - B_TO_PICK + B_TO_PICK * lengths[at] / store.average)
                times[at] = round(half * score / (most - score))
        return found


def _own_weight(holders: int, store: Totals) -> float:
    """What `bm25()` multiplies by. It counts the passages of every tenant, so it is divided out."""
    rarity = (store.passages - holders + 0.5) / (holders + 0.5)
    return log(rarity) if rarity > 1 else 1e-6


class InvertedIndex:
    def __init__(self, projection: Projection) -> None:
        self._full_text = FullText(projection.table_name("terms"))
        self._postings = Postings(projection.table_name("terms"))
        self._tenants = projection.table(
            "tenants",
            Column("tenant", AnyText, primary_key=True),
            Column("number", BigInteger, nullable=False),
            Column("passages", BigInteger, nullable=False),
            Column("stems", BigInteger, nullable=False),
        )

    def stored(self, connection: Connection) -> FullText | Postings:
        return self._postings if is_postgres(connection) else self._full_text

    def add(self, connection: Connection, tenants: Mapping[str, Mapping[int, str]]) -> None:
        """`tenants` has the stems of each one's passages, by position."""
        self.stored(connection).add(connection, self._count(connection, tenants, 1))

    def remove(self, connection: Connection, tenants: Mapping[str, Mapping[int, str]]) -> None:
        self.stored(connection).remove(connection, self._count(connection, tenants, -1))

    def look_up(
        self, connection: Connection, tenant: str, phrases: Sequence[str]
    ) -> tuple[Totals, list[Sought]]:
        row = self._row(connection, tenant)
        totals = Totals(row.passages, row.stems)
        marked = list(map(_marking(connection, row.number), phrases))
        counts = self.stored(connection).holders(connection, marked)
        return totals, [
            Sought(phrase, count, totals.weight(count), _leads(count, counts))
            for phrase, count in zip(marked, counts, strict=True)
        ]

    def scores(self, connection: Connection, sought: Sequence[Sought]) -> TextualSelect:
        return self.stored(connection).scores(sought, self._store(connection))

    def holding(
        self, connection: Connection, tenant: str, phrase: str, sought: Sequence[Sought]
    ) -> TextualSelect:
        """Who has a phrase, which may have common words. `sought` has its telling ones."""
        stems = _marking(connection, self._row(connection, tenant).number)(phrase).split()
        holders = {each.phrase: each.holders for each in sought}
        rarest = min(range(len(stems)), key=lambda step: holders.get(stems[step], inf))
        return self.stored(connection).holding(stems, rarest)

    def times(
        self, connection: Connection, sought: Sequence[Sought], lengths: Mapping[int, int]
    ) -> list[dict[int, int]]:
        """For each phrase, how often it is in each passage whose length is given, by position."""
        return self.stored(connection).times(connection, sought, lengths, self._store(connection))

    def _row(self, connection: Connection, tenant: str) -> Row[*tuple[Any, ...]]:
        row = connection.execute(select(self._tenants).filter_by(tenant=tenant)).first()
        if row is None:
            raise BadRows("The memory index has lost a tenant. Rebuild it.")
        return row

    def _store(self, connection: Connection) -> Totals:
        c = self._tenants.c
        sums = connection.execute(select(func.sum(c.passages), func.sum(c.stems))).one()
        return Totals(*map(int, sums))

    def _count(
        self, connection: Connection, tenants: Mapping[str, Mapping[int, str]], sign: int
    ) -> dict[int, str]:
        """Change the tenants' totals, and return the texts as the index has them."""
        c, marked = self._tenants.c, dict[int, str]()
        for tenant, texts in tenants.items():
            passages, stems = sign * len(texts), sign * sum(map(length, texts.values()))
            counted = self._tenants.update().filter_by(tenant=tenant)
            counted = counted.values(passages=c.passages + passages, stems=c.stems + stems)
            number = connection.scalar(select(c.number).filter_by(tenant=tenant))
            if number is None:
                number = min(texts)  # No other tenant has that position, even one added at once.
                connection.execute(self._tenants.insert().values((tenant, number, 0, 0)))
            connection.execute(counted)
            mark = _marking(connection, number)
            marked |= {position: mark(text) for position, text in texts.items()}
        # FTS5 starts a new part of its index whenever it is given a lower position.
        return dict(sorted(marked.items()))


def length(stems: str) -> int:
    return _in_a_row(stems).count(" ") + bool(stems.strip())


def _marking(connection: Connection, tenant: int) -> Callable[[str], str]:
    """What gives a tenant's stems as the index has them. An encrypted store's are keyed digests."""
    if (cipher := cipher_of(connection.dialect)) is None:
        return partial(_marked, tenant=tenant)

    @cache
    def hidden(stem: str) -> str:
        return f"{tenant}x{cipher.digest(f'{tenant}x{stem}'.encode())[:8].hex()}"

    return lambda stems: " ".join(map(hidden, stems.split()))


def _marked(stems: str, tenant: int) -> str:
    stems = _in_a_row(stems)
    return stems and f"{tenant}x" + stems.replace(" ", f" {tenant}x")


def _in_a_row(stems: str) -> str:
    return " ".join(filter(None, stems.split("\n")))


def _leads(count: int, counts: Sequence[int]) -> bool:
    return sum(rarer for rarer in counts if rarer < count) < ENOUGH_HOLDERS
