"""Makes and empties the tables of views.

SQLite drops a table, as only that clears a full-text index of its old terms. PostgreSQL deletes
rows, which needs no DDL rights and leaves a reader with the whole view that it began on.
"""

import re
from collections.abc import Collection

from sqlalchemy import Connection, MetaData, Table, inspect, table
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import DropTable

from turnledger_projections import positions
from turnledger_projections.columns import is_postgres
from turnledger_projections.projection import PREFIX, Projection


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
        positions.wait_for_readers(connection)
    projection.drop(connection)
    projection.create(connection)


def empty(connection: Connection, projection: Projection) -> None:
    if is_postgres(connection) and is_ready(connection, projection):
        _delete_rows(connection, _tables_of(connection, projection))
    else:
        recreate(connection, projection)


def empty_every_view(connection: Connection, spared: Collection[Projection]) -> None:
    """Those of other releases and of projections that this process lacks go too."""
    positions.forget_all(connection, spared)
    kept = positions.TABLES.union(*(_tables_of(connection, projection) for projection in spared))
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
