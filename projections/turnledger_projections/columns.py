"""Columns and conditions that more than one built-in view uses."""

from base64 import b64decode, b64encode
from binascii import a2b_base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any

import msgspec
from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Dialect,
    Integer,
    LargeBinary,
    Table,
    Text,
    TypeDecorator,
    bindparam,
    cast,
    exists,
    func,
    literal,
    or_,
    select,
    true,
    tuple_,
)

from turnledger_domain.events import Recorded
from turnledger_domain.session.events import Created, Forked, Labelled
from turnledger_domain.streams import SESSION
from turnledger_projections.cipher import cipher_of
from turnledger_projections.projection import BadRows, Projection

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SHORT_LINEAGE = 16


class _Escaped(TypeDecorator[str]):
    """PostgreSQL refuses NUL, so there it and U+0001 become two characters each, in order."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        if value is None or dialect.name != "postgresql":
            return value
        return value.replace("\1", "\1\2").replace("\0", "\1\1")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        if value is None or dialect.name != "postgresql":
            return value
        return value.replace("\1\1", "\0").replace("\1\2", "\1")


class AnyText(_Escaped):
    """Text that may hold NUL, and that sorts by code point whatever the database's collation."""

    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> Text:
        return Text(collation="C") if dialect.name == "postgresql" else Text()

    def coerce_compared_value(self, op: object, value: object) -> _Escaped:
        # SQLAlchemy would repeat COLLATE on each parameter, where BETWEEN does not allow it.
        return _Escaped()


class _SecretValue(_Escaped):
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        if not value or (cipher := cipher_of(dialect)) is None:
            return super().process_bind_param(value, dialect)
        return b64encode(cipher.encrypt_alike(value.encode())).decode()

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any] | None:
        as_stored = dialect.name != "postgresql" and cipher_of(dialect) is None
        return None if as_stored else super().result_processor(dialect, coltype)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        if not value:
            return value
        if (cipher := cipher_of(dialect)) is None:
            return super().process_result_value(value, dialect)
        try:
            return _sound(cipher.decrypt_alike(b64decode(value))).decode()
        except (ValueError, TypeError):
            raise _unreadable() from None


class SecretText(_SecretValue, AnyText):
    """Text that SQL may compare for equality, join on and group by, but not sort or look inside.

    An encrypted store's views encrypt it, and show only its length and which rows share it.
    """

    cache_ok = True

    def coerce_compared_value(self, op: object, value: object) -> _Escaped:
        return _SecretValue()


class SecretBytes(TypeDecorator[bytes]):
    """Bytes that SQL only stores and gives back, unless they are `comparable` for equality."""

    impl = LargeBinary
    cache_ok = True

    def __init__(self, comparable: bool = False) -> None:
        super().__init__()
        self.comparable = comparable

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        if value is None or (cipher := cipher_of(dialect)) is None:
            return value
        return cipher.encrypt_alike(value) if self.comparable else cipher.encrypt(value)

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any] | None:
        """A search by meaning reads every vector of a tenant, so each call here counts."""
        if (cipher := cipher_of(dialect)) is None:
            return None
        decrypt = cipher.decrypt_alike if self.comparable else cipher.decrypt

        def opened(value: Any) -> bytes | None:
            if value is None:
                return None
            if type(value) is not bytes or (plain := decrypt(value)) is None:
                raise _unreadable()
            return plain

        return opened


class SecretDocument(TypeDecorator[str]):
    """Text with no NUL that SQL only stores and gives back. A search reads thousands of them."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> Any:
        if value is None or (cipher := cipher_of(dialect)) is None:
            return value
        stored = cipher.encrypt(value.encode())
        # SQLite lets a column of text hold bytes.
        return stored if dialect.name == "sqlite" else b64encode(stored).decode()

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any] | None:
        if (cipher := cipher_of(dialect)) is None:
            return None
        decrypt = cipher.decrypt

        def opened(value: Any) -> str:
            try:
                plain: Any = decrypt(value if type(value) is bytes else a2b_base64(value))
                return plain.decode()  # type: ignore[no-any-return]
            except (AttributeError, ValueError, TypeError):
                raise _unreadable() from None

        return opened


def _sound(plain: bytes | None) -> bytes:
    if plain is None:
        raise _unreadable()
    return plain


def _unreadable() -> BadRows:
    return BadRows("A view holds a value that does not decrypt. Rebuild it.")


def is_postgres(connection: Connection) -> bool:
    return connection.dialect.name == "postgresql"


def keep_to_indexes(connection: Connection) -> None:
    """Views have no planner statistics, so PostgreSQL may sort or scan all of a tenant's rows."""
    if is_postgres(connection):
        settings = ("enable_seqscan", "enable_sort", "jit")
        connection.execute(select(*(func.set_config(name, "off", True) for name in settings)))


def row_limit(count: int | None) -> ColumnElement[int] | None:
    """A plain number would go to PostgreSQL as a 32-bit integer."""
    return None if count is None else literal(count, BigInteger)


def position_key() -> Column[int]:
    """An event's position as the primary key. On SQLite it is the row's own id."""
    kind = BigInteger().with_variant(Integer, "sqlite")
    return Column("position", kind, primary_key=True, autoincrement=False)


def microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def digest(tenant: str, value: object) -> bytes:
    """Stands for a value of any length in an index."""
    return sha256(msgspec.json.encode([tenant, value])).digest()[:16]


def of_sessions(events: Sequence[Recorded]) -> list[Recorded]:
    return [event for event in events if event.stream.kind == SESSION]


def in_history(
    table: Table, version: str, lineage: Sequence[tuple[str, int]]
) -> ColumnElement[bool]:
    """Whether a row's `stream` is in the lineage, and its version no later than the last there."""
    c = table.c
    if len(lineage) <= _SHORT_LINEAGE:
        return or_(*((c.stream == name) & (c[version] <= last) for name, last in lineage))
    # A statement can have only so many conditions and parameters.
    given = func.json_each(literal(dict(lineage), JSON)).table_valued("key", "value")
    own, last = table.alias(), cast(cast(given.c.value, Text), BigInteger)
    rows = select(own.c.stream, own.c[version]).select_from(given)
    rows = rows.join(own, (own.c.stream == given.c.key) & (own.c[version] <= last))
    return tuple_(c.stream, c[version]).in_(rows.correlate(None))


def insert(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        connection.execute(table.insert(), rows)


def label_changes(event: Recorded) -> dict[str, str | None]:
    """The new value of each label that the event sets, and None for each that it removes."""
    if not isinstance(data := event.data, Created | Forked | Labelled):
        return {}
    return {**data.labels, **dict.fromkeys(data.removed if isinstance(data, Labelled) else ())}


class LabelTable:
    """Each session's current labels. A view that filters by label keeps its own."""

    def __init__(self, projection: Projection) -> None:
        self._table = projection.table(
            "labels",
            Column("stream", AnyText, primary_key=True),
            # The longest stream and name together would not fit in a PostgreSQL index entry.
            Column("name", SecretBytes(comparable=True), primary_key=True),
            Column("value", SecretText, nullable=False),
            sqlite_with_rowid=False,
        )

    def apply(self, connection: Connection, events: Sequence[Recorded]) -> None:
        self.change(connection, ((event.stream.name, label_changes(event)) for event in events))

    def clear(self, connection: Connection, stream: str) -> None:
        connection.execute(self._table.delete().filter_by(stream=stream))

    def change(
        self, connection: Connection, steps: Iterable[tuple[str, Mapping[str, str | None]]]
    ) -> None:
        changes = {
            (stream, digest("", name)): value
            for stream, step in steps
            for name, value in step.items()
        }
        if changes:
            clear = self._table.delete().filter_by(stream=bindparam("s"), name=bindparam("n"))
            connection.execute(clear, [{"s": stream, "n": name} for stream, name in changes])
        rows = [
            {"stream": s, "name": n, "value": v} for (s, n), v in changes.items() if v is not None
        ]
        insert(connection, self._table, rows)

    def match(
        self, stream: ColumnElement[str], labels: Mapping[str, str]
    ) -> list[ColumnElement[bool]]:
        """A name that is asked for with no value matches whatever value it has."""
        c = self._table.c
        return few_joins(
            exists().where(
                c.stream == stream,
                c.name == digest("", name),
                *([c.value == value] if value else []),
            )
            for name, value in labels.items()
        )


def few_joins(conditions: Iterable[ColumnElement[bool]]) -> list[ColumnElement[bool]]:
    """PostgreSQL makes a join of each bare EXISTS, and takes minutes to plan a few hundred."""
    return [each if number < 4 else each.is_(true()) for number, each in enumerate(conditions)]
