"""The runner's own tables: how far each view has got, and what it met on the way.

SQLite drops a table, as only that clears a full-text index of its old terms. PostgreSQL deletes
rows, which needs no DDL rights and leaves a reader with the whole view that it began on.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple
from uuid import uuid4

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    LargeBinary,
    MetaData,
    Table,
    inspect,
    select,
    table,
)
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.schema import DropTable

from turnledger_domain.ports import Cursor
from turnledger_projections.columns import AnyText, is_postgres
from turnledger_projections.projection import PREFIX, Projection

_metadata = MetaData()

_positions = Table(
    f"{PREFIX}runner_v1_positions",
    _metadata,
    Column("view", AnyText, primary_key=True),
    Column("log_id", AnyText, nullable=False),
    Column("erasures", BigInteger, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    Column("built", Boolean, nullable=False),
    Column("error", AnyText),
    Column("build", AnyText),
)

_damage = Table(
    f"{PREFIX}runner_v1_damage",
    _metadata,
    Column("view", AnyText, primary_key=True),
    Column("stream", AnyText, primary_key=True),
    Column("version", BigInteger, nullable=False),
)

_notices = Table(f"{PREFIX}runner_v1_notices", _metadata, Column("text", AnyText, primary_key=True))

TABLES = frozenset(_metadata.tables)


class Position(NamedTuple):
    """`built` is false from a reset or an erasure until the view next reaches the end of the log.

    `erasures` is the feed's count at that time. If it has moved, the rows may hold erased text.
    `build` is new each time, so that a batch read before a purge is never applied after it.
    """

    log_id: str
    erasures: int
    cursor: Cursor
    built: bool
    error: str | None
    build: str | None

    def covers(self, log_id: str, erasures: int, position: int) -> bool:
        is_current = (self.log_id, self.erasures) == (log_id, erasures)
        return self.built and is_current and self.cursor.position >= position


def key_of(projection: Projection) -> str:
    return f"{projection.name}/{projection.version}"


def exist(connection: Connection) -> bool:
    found = inspect(connection)
    return TABLES.issubset(found.get_table_names()) and all(
        {column["name"] for column in found.get_columns(name)}.issuperset(table.c.keys())
        for name, table in _metadata.tables.items()
    )


def create(connection: Connection) -> None:
    """If any of the tables is gone, no position can be trusted."""
    if not exist(connection):
        _metadata.drop_all(connection)
        _metadata.create_all(connection)


def read(connection: Connection, projection: Projection) -> Position | None:
    row = connection.execute(select(_positions).filter_by(view=key_of(projection))).first()
    if row is None or not isinstance(row.position, int):
        return None
    cursor = Cursor(row.position, row.hash)
    return Position(row.log_id, row.erasures, cursor, row.built, row.error, row.build)


def forget(connection: Connection, projection: Projection) -> None:
    for kept in (_positions, _damage):
        connection.execute(kept.delete().filter_by(view=key_of(projection)))


def forget_all(connection: Connection, spared: Collection[Projection]) -> None:
    for kept in (_positions, _damage):
        connection.execute(kept.delete().where(kept.c.view.not_in(list(map(key_of, spared)))))


def wait_for_readers(connection: Connection) -> None:
    """On PostgreSQL, where every query of a view begins by reading its position."""
    connection.exec_driver_sql(f"LOCK TABLE {_positions.name}")


def restart(connection: Connection, projection: Projection, log_id: str, erasures: int) -> None:
    forget(connection, projection)
    row = {
        "view": key_of(projection),
        "log_id": log_id,
        "erasures": erasures,
        "position": 0,
        "hash": b"",
        "built": False,
        "build": uuid4().hex,
    }
    connection.execute(_positions.insert(), row)


def save(connection: Connection, projection: Projection, cursor: Cursor, built: bool) -> None:
    values = {"position": cursor.position, "hash": cursor.hash, "built": built, "error": None}
    connection.execute(_positions.update().filter_by(view=key_of(projection)), values)


def save_erasure(connection: Connection, projection: Projection, erasures: int) -> None:
    """The next query reads on to the erasure's own events, which may say whose a session is."""
    values = {"erasures": erasures, "built": False, "build": uuid4().hex}
    connection.execute(_positions.update().filter_by(view=key_of(projection)), values)


def save_error(connection: Connection, projection: Projection, error: str) -> None:
    connection.execute(_positions.update().filter_by(view=key_of(projection)), {"error": error})


def damaged(connection: Connection, projection: Projection) -> dict[str, int]:
    """The first bad version of each stream that the view has stopped following."""
    query = select(_damage.c.stream, _damage.c.version).filter_by(view=key_of(projection))
    return {row.stream: row.version for row in connection.execute(query)}


def save_damage(connection: Connection, projection: Projection, stream: str, version: int) -> None:
    key = {"view": key_of(projection), "stream": stream}
    connection.execute(_damage.delete().filter_by(**key))
    connection.execute(_damage.insert(), {**key, "version": version})


def notices(connection: Connection) -> list[str]:
    return list(connection.scalars(select(_notices.c.text).order_by(_notices.c.text)))


def save_notice(connection: Connection, text: str) -> None:
    # The writers of two views may save the same one at once.
    with suppress(IntegrityError), connection.begin_nested():
        connection.execute(_notices.insert(), {"text": text})


def clear_notices(connection: Connection, texts: Collection[str]) -> None:
    connection.execute(_notices.delete().where(_notices.c.text.in_(texts)))


def is_intact(connection: Connection, projection: Projection) -> bool:
    try:
        with connection.begin_nested():
            projection.probe(connection)
    except DBAPIError:
        return False
    return True


def is_ready(connection: Connection, projection: Projection) -> bool:
    """Whether the view can be built without DDL."""
    return bool(_tables_of(connection, projection)) and is_intact(connection, projection)


def recreate(connection: Connection, projection: Projection) -> None:
    if is_postgres(connection) and _tables_of(connection, projection):
        # An old snapshot would find the new tables empty, and take that for the view.
        wait_for_readers(connection)
    projection.drop(connection)
    projection.create(connection)


def empty(connection: Connection, projection: Projection) -> None:
    if is_postgres(connection) and is_ready(connection, projection):
        _delete_rows(connection, _tables_of(connection, projection))
    else:
        recreate(connection, projection)


def empty_every_view(connection: Connection, spared: Collection[Projection]) -> None:
    """Those of other releases and of projections that this process lacks go too."""
    forget_all(connection, spared)
    kept = TABLES.union(*(_tables_of(connection, projection) for projection in spared))
    names = [name for name in _view_tables(connection) if name not in kept]
    if is_postgres(connection):
        _delete_rows(connection, names)
        return
    # In name order, a full-text table goes before the tables that it keeps for itself.
    for name in names:
        connection.execute(DropTable(Table(name, MetaData()), if_exists=True))


def _view_tables(connection: Connection) -> list[str]:
    return sorted(name for name in inspect(connection).get_table_names() if name.startswith(PREFIX))


def _tables_of(connection: Connection, projection: Projection) -> list[str]:
    """Those that `create` makes by hand count, but not those of a view with a longer name."""
    undeclared = re.compile(re.escape(projection.table_name("")) + r"(?!(.*_)?v\d+_)")
    return [
        name
        for name in _view_tables(connection)
        if name in projection.metadata.tables or undeclared.match(name)
    ]


def _delete_rows(connection: Connection, names: list[str]) -> None:
    # In one statement, foreign keys between the tables are checked only when all are empty.
    if names:
        first, *others = (table(name).delete() for name in names)
        connection.execute(first.add_cte(*(delete.cte() for delete in others)))
