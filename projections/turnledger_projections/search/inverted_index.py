"""Which passages of a tenant hold a phrase. No tenant's stems are another's."""

from collections.abc import Mapping, Sequence

from sqlalchemy import BigInteger, Column, Connection, TextualSelect, func, select

from turnledger_projections.columns import AnyText, is_postgres
from turnledger_projections.projection import BadRows, Projection
from turnledger_projections.search.bm25 import Sought, Totals
from turnledger_projections.search.full_text import FullText
from turnledger_projections.search.postings import Postings

# A query's rarest phrases bring the first candidates, until they have this many holders.
ENOUGH_HOLDERS = 5_000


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
        row = connection.execute(select(self._tenants).filter_by(tenant=tenant)).first()
        if row is None:
            raise BadRows("The memory index has lost a tenant. Rebuild it.")
        totals = Totals(row.passages, row.stems)
        marked = [_marked(phrase, row.number) for phrase in phrases]
        counts = self.stored(connection).holders(connection, marked)
        return totals, [
            Sought(phrase, count, totals.weight(count), _leads(count, counts))
            for phrase, count in zip(marked, counts, strict=True)
        ]

    def scores(self, connection: Connection, sought: Sequence[Sought]) -> TextualSelect:
        c = self._tenants.c
        sums = connection.execute(select(func.sum(c.passages), func.sum(c.stems))).one()
        return self.stored(connection).scores(sought, Totals(*map(int, sums)))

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
                number = connection.scalar(select(func.count()).select_from(self._tenants))
                connection.execute(self._tenants.insert().values((tenant, number, 0, 0)))
            connection.execute(counted)
            marked |= {position: _marked(text, number) for position, text in texts.items()}
        # FTS5 starts a new part of its index whenever it is given a lower position.
        return dict(sorted(marked.items()))


def length(stems: str) -> int:
    return stems.count(" ") + bool(stems)


def _marked(stems: str, tenant: int) -> str:
    return stems and f"{tenant}x" + stems.replace(" ", f" {tenant}x")


def _leads(count: int, counts: Sequence[int]) -> bool:
    return sum(rarer for rarer in counts if rarer < count) < ENOUGH_HOLDERS
