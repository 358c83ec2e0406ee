"""The runner's own tables: how far each view has got, and what it met on the way.

SQLite drops a table, as only that clears a full-text index of its old terms. PostgreSQL deletes
rows, which needs no DDL rights and leaves a reader with the whole view that it began on.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from uuid import uuid4

from sqlalchemy import (
    BigInteger,
    BindParameter,
    Boolean,
    Column,
    Connection,
    Index,
    LargeBinary,
    MetaData,
    Row,
    Select,
    Table,
    bindparam,
    case,
    func,
    inspect,
    select,
    table,
    text,
)
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.schema import DropTable

from turnledger_domain.ports import Cursor
from turnledger_projections.columns import AnyText, insert, is_postgres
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

# A view that is kept per tenant has read each one up to its row here, which may be past the view's
# own position. `events` counts what was read, and under the empty name what was missing.
_tenants = Table(
    f"{PREFIX}runner_v1_tenants",
    _metadata,
    Column("view", AnyText, primary_key=True),
    Column("tenant", AnyText, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    Column("events", BigInteger, nullable=False),
    Column("built", Boolean, nullable=False),
    Column("error", AnyText),
    Index(f"{PREFIX}runner_v1_tenants_by_position", "view", "position"),
)

_damage = Table(
    f"{PREFIX}runner_v1_damage",
    _metadata,
    Column("view", AnyText, primary_key=True),
    Column("stream", AnyText, primary_key=True),
    Column("version", BigInteger, nullable=False),
)

_notices = Table(f"{PREFIX}runner_v1_notices", _metadata, Column("text", AnyText, primary_key=True))

# No view derives this, so a rebuild leaves it.
_verifications = Table(
    f"{PREFIX}runner_v1_verifications",
    _metadata,
    Column("tenant", AnyText, primary_key=True),
    Column("log_id", AnyText, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    Column("time", AnyText, nullable=False),
    Column("problems", BigInteger, nullable=False),
)

# Nor this: the heads that an anchor had and the log did not, which no reading of the log can find.
_breaches = Table(
    f"{PREFIX}runner_v1_breaches",
    _metadata,
    Column("stream", AnyText, primary_key=True),
    Column("log_id", AnyText, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    Column("damaged_at", BigInteger, nullable=False),
)

TABLES = frozenset(_metadata.tables)

_WITHOUT_IDENTITY = text("""
    SELECT relname FROM pg_class
    WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
      AND relname = ANY(:names) AND relkind = 'r' AND relreplident = 'd'
      AND pg_has_role(relowner, 'USAGE')
      AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)
""")

# Giving a column the type that it has drops its samples, and rewrites nothing. The columns that are
# left out hold only what headers do, and plans for a large tenant depend on them.
_UNSAMPLE = text("""
    SELECT format('ALTER TABLE %I ALTER %I SET STATISTICS 0', relname, attname) || CASE
        WHEN EXISTS (
            SELECT FROM pg_stats AS s
            WHERE (s.schemaname, s.tablename, s.attname) = (current_schema(), relname, a.attname)
        )
        THEN format(', ALTER %I TYPE %s', attname, format_type(atttypid, atttypmod))
            || coalesce(' COLLATE ' || nullif(attcollation, 0)::regcollation, '')
        ELSE '' END
    FROM pg_class JOIN pg_attribute AS a ON attrelid = pg_class.oid
    WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
      AND relname = ANY(:names) AND relkind = 'r' AND pg_has_role(relowner, 'USAGE')
      AND attnum > 0 AND NOT attisdropped AND attstattarget IS DISTINCT FROM 0
      AND atttypid::regtype::text NOT IN ('bigint', 'integer', 'smallint', 'boolean')
      AND attname NOT IN ('tenant', 'shared_in', 'stream', 'role', 'status')
""")


class Position(NamedTuple):
    """How far a view has read the whole log, or one tenant's part of it.

    `built` is false from a reset or an erasure until the view next reaches the end of that.
    `erasures` is the feed's count at that time. If it has moved, the rows may hold erased text.
    `build` is new each time, so that a batch read before a purge is never applied after it.
    """

    log_id: str
    erasures: int
    cursor: Cursor
    built: bool
    error: str | None
    build: str | None


class Progress(NamedTuple):
    """How far a view has read one tenant, and how many events that took."""

    cursor: Cursor = Cursor()
    events: int = 0
    built: bool = False
    error: str | None = None


class Verified(NamedTuple):
    """A tenant's last verification, and where the log ended when it began."""

    log_id: str
    end: Cursor
    time: datetime
    problems: int


class Breach(NamedTuple):
    """A stream's head in an anchor, and the first version at which the log falls short of it."""

    version: int
    hash: bytes
    damaged_at: int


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
        for name in TABLES.intersection(inspect(connection).get_table_names()):
            _metadata.tables[name].drop(connection)
        _metadata.create_all(connection, checkfirst=False)


def _asking(of_tenant: bool) -> Select[*tuple[Any, ...]]:
    p, t = _positions.c, _tenants.c
    asked = select(p.log_id, p.erasures, p.build).where(p.view == bindparam("view_key"))
    if not of_tenant:
        return asked.add_columns(p.position, p.hash, p.built, p.error)
    its_own = (t.view == p.view) & (t.tenant == bindparam("view_tenant"))
    built = (p.built | func.coalesce(t.built, False)).label("built")
    return asked.add_columns(t.position, t.hash, built, t.error).outerjoin(_tenants, its_own)


OF_LOG, OF_TENANT = _asking(False), _asking(True)

# Every batch runs these, and building a statement costs more than running it on SQLite.
_VIEW: BindParameter[str] = bindparam("view_key")
_t = _tenants.c
_THOSE = _t.view == _VIEW, _t.tenant.in_(bindparam("names", expanding=True))
_FURTHEST = (
    select(_t.position, _t.hash)
    .where(_t.view == _VIEW, _t.position > bindparam("after"))
    .order_by(_t.position.desc())
    .limit(1)
)
_PROGRESS = select(_t.tenant, _t.position, _t.hash, _t.events, _t.built, _t.error).where(*_THOSE)
_CLEAR_PROGRESS = _tenants.delete().where(*_THOSE)
_FORGET = [kept.delete().filter_by(view=_VIEW) for kept in (_positions, _tenants, _damage)]
_SAVE = _positions.update().filter_by(view=_VIEW)
_DAMAGED = select(_damage.c.stream, _damage.c.version).filter_by(view=_VIEW)


def naming(projection: Projection, tenant: str | None) -> dict[str, str | None]:
    """The parameters of `OF_LOG` and `OF_TENANT`."""
    return {"view_key": key_of(projection), "view_tenant": tenant}


def position_in(row: Row[*tuple[Any, ...]] | None) -> Position | None:
    if row is None or not isinstance(row[3], int | None):
        return None
    log_id, erasures, build, position, hash, built, error = row[:7]
    cursor = Cursor(position, hash) if position else Cursor()
    return Position(log_id, erasures, cursor, bool(built), error, build)


def read(
    connection: Connection, projection: Projection, tenant: str | None = None
) -> Position | None:
    asked = OF_LOG if tenant is None else OF_TENANT
    return position_in(connection.execute(asked, naming(projection, tenant)).first())


def furthest(connection: Connection, projection: Projection) -> Position | None:
    """With the cursor of the latest event that the view has read, for any tenant."""
    if (at := read(connection, projection)) and projection.per_tenant:
        ahead = {"view_key": key_of(projection), "after": at.cursor.position}
        if row := connection.execute(_FURTHEST, ahead).first():
            return at._replace(cursor=Cursor(*row))
    return at


def progress(
    connection: Connection, projection: Projection, tenants: Collection[str]
) -> dict[str, Progress]:
    found = dict.fromkeys(tenants, Progress())
    those = {"view_key": key_of(projection), "names": list(tenants)}
    for tenant, position, hash, *rest in connection.execute(_PROGRESS, those) if tenants else ():
        found[tenant] = Progress(Cursor(position, hash), *rest)
    return found


def save_progress(
    connection: Connection, projection: Projection, tenants: Mapping[str, Progress]
) -> None:
    view = key_of(projection)
    connection.execute(_CLEAR_PROGRESS, {"view_key": view, "names": list(tenants)})
    rows = [
        {"view": view, "tenant": tenant, "position": cursor.position, "hash": cursor.hash}
        | {"events": events, "built": built, "error": error}
        for tenant, (cursor, events, built, error) in tenants.items()
    ]
    insert(connection, _tenants, rows)


def of_all_tenants(connection: Connection, projection: Projection) -> tuple[int, str | None]:
    """How many events have been read, and the error of a tenant that has one."""
    t = _tenants.c
    summed = select(func.sum(t.events), func.min(t.error)).filter_by(view=key_of(projection))
    events, error = connection.execute(summed).one()
    return int(events or 0), error


def keys(connection: Connection) -> list[str]:
    return list(connection.scalars(select(_positions.c.view)))


def log_ids(connection: Connection) -> set[str]:
    return set(connection.scalars(select(_positions.c.log_id)))


def forget(connection: Connection, projection: Projection) -> None:
    for statement in _FORGET:
        connection.execute(statement, {"view_key": key_of(projection)})


def forget_all(connection: Connection, spared: Collection[Projection]) -> None:
    for kept in (_positions, _tenants, _damage):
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
    connection.execute(_SAVE, {"view_key": key_of(projection), **values})


def owe_erasure(connection: Connection, erasures: int) -> None:
    """Have every view act on the journal's last event again, and drop what is being prepared.

    One that did so before the bodies were blanked may have read them since.
    """
    seen = _positions.c.erasures
    owing = case((seen == erasures, erasures - 1), else_=seen)
    connection.execute(_positions.update().values(erasures=owing, build=uuid4().hex))


def save_erasure(
    connection: Connection, projection: Projection, at: Position, tenants: Collection[str]
) -> None:
    """Their next queries read on to the erasure's own events, which may say whose a session is."""
    view, t = key_of(projection), _tenants.c
    if at.built:
        connection.execute(_tenants.update().filter_by(view=view, built=False), {"built": True})
    reached = _tenants.update().where(t.view == view, t.tenant.in_(tenants))
    connection.execute(reached, {"built": False})
    values = {"erasures": at.erasures, "built": False, "build": uuid4().hex}
    connection.execute(_positions.update().filter_by(view=view), values)


def save_error(
    connection: Connection, projection: Projection, tenant: str | None, error: str
) -> None:
    if tenant is None:
        failed = _positions.update().filter_by(view=key_of(projection))
        connection.execute(failed, {"error": error})
    else:
        before = progress(connection, projection, [tenant])[tenant]
        save_progress(connection, projection, {tenant: before._replace(error=error)})


def damaged(connection: Connection, projection: Projection) -> dict[str, int]:
    """The first bad version of each stream that the view has stopped following."""
    rows = connection.execute(_DAMAGED, {"view_key": key_of(projection)})
    return {row.stream: row.version for row in rows}


def save_damage(connection: Connection, projection: Projection, stream: str, version: int) -> None:
    key = {"view": key_of(projection), "stream": stream}
    connection.execute(_damage.delete().filter_by(**key))
    connection.execute(_damage.insert(), {**key, "version": version})


def verification(connection: Connection, tenant: str) -> Verified | None:
    if row := connection.execute(_verifications.select().filter_by(tenant=tenant)).first():
        end = Cursor(row.position, row.hash)
        return Verified(row.log_id, end, datetime.fromisoformat(row.time), row.problems)
    return None


def save_verifications(connection: Connection, notes: Mapping[str, Verified]) -> None:
    rows = [
        {"tenant": tenant, "log_id": log_id, "position": end.position, "hash": end.hash}
        | {"time": time.isoformat(), "problems": problems}
        for tenant, (log_id, end, time, problems) in notes.items()
    ]
    earlier = _verifications.delete().where(_verifications.c.tenant == bindparam("name"))
    connection.execute(earlier, [{"name": tenant} for tenant in notes])
    insert(connection, _verifications, rows)


def breaches(connection: Connection, log_id: str) -> dict[str, Breach]:
    rows = connection.execute(_breaches.select().filter_by(log_id=log_id))
    return {row.stream: Breach(row.version, row.hash, row.damaged_at) for row in rows}


def save_breaches(connection: Connection, log_id: str, found: Mapping[str, Breach | None]) -> None:
    """None is for a stream that no longer has one."""
    earlier = _breaches.delete().where(_breaches.c.stream == bindparam("name"))
    connection.execute(earlier, [{"name": name} for name in found])
    rows = [{"stream": n, "log_id": log_id} | each._asdict() for n, each in found.items() if each]
    insert(connection, _breaches, rows)


def notices(connection: Connection) -> list[str]:
    return list(connection.scalars(select(_notices.c.text).order_by(_notices.c.text)))


def save_notice(connection: Connection, notice: str) -> None:
    # The writers of two views may save the same one at once.
    with suppress(IntegrityError), connection.begin_nested():
        connection.execute(_notices.insert(), {"text": notice})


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
    if is_postgres(connection):
        _identify_rows(connection, _tables_of(connection, projection))
        _stop_sampling(connection, _tables_of(connection, projection))


def stop_every_sampling(connection: Connection) -> None:
    if is_postgres(connection):
        _stop_sampling(connection, [n for n in _view_tables(connection) if n not in TABLES])


def _stop_sampling(connection: Connection, names: Sequence[str]) -> None:
    """The planner's samples would outlive an erasure, and only a table's owner can renew them."""
    for statement in connection.scalars(_UNSAMPLE, {"names": names}).all():
        connection.exec_driver_sql(statement.replace("%", "%%"))


def identify_every_row(connection: Connection) -> None:
    if is_postgres(connection):
        _identify_rows(connection, _view_tables(connection))


def _identify_rows(connection: Connection, names: Sequence[str]) -> None:
    """A publication refuses to delete from a table with no primary key, until this is done."""
    for name in connection.scalars(_WITHOUT_IDENTITY, {"names": names}).all():
        quoted = connection.dialect.identifier_preparer.quote(name)
        connection.exec_driver_sql(f"ALTER TABLE {quoted} REPLICA IDENTITY FULL")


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
        _identify_rows(connection, names)
        first, *others = (table(name).delete() for name in names)
        connection.execute(first.add_cte(*(delete.cte() for delete in others)))
