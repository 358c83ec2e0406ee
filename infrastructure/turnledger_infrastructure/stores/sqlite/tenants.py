"""Which positions are whose tenant's, in a table that triggers keep.

An ordinary index would cost every commit another page, and would forget a row that someone deletes.
This one is filled a stretch at a time, and readers scan the few events past its reach. Since the
triggers are in the file, it stays right under a release that knows nothing of it.

It notes which events can name a user, and never the user: SQLite leaves stale copies of keys in a
page that it has rearranged, even with `secure_delete`.
"""

import sqlite3
from collections.abc import Sequence

from turnledger_infrastructure.stores.base import OWNER_TOPICS

STRETCH = 64
_STEP = 20_000

# A gap that was there before its stretch was indexed could have been any tenant's.
_AFTER_A_GAP = "'?'"
_REACH = "(SELECT ifnull(min(CAST(position AS INTEGER)), 0) FROM turnledger_indexed)"
_END = "(SELECT ifnull(max(position), 0) FROM turnledger_events)"
_PREFIX = "substr(CAST(e.stream AS TEXT), 1, instr(CAST(e.stream AS TEXT), '/'))"
_FOLLOWS_A_GAP = (
    "{0}.position > 1"
    " AND NOT EXISTS (SELECT 1 FROM turnledger_events WHERE position = {0}.position - 1)"
)


def _entering(where: str) -> list[str]:
    into = "INSERT OR REPLACE INTO turnledger_tenant_events SELECT"
    return [
        f"{into} {_PREFIX}, position, topic IN {OWNER_TOPICS}"
        f" FROM turnledger_events e WHERE {where}",
        f"{into} {_AFTER_A_GAP}, position, 0"
        f" FROM turnledger_events e WHERE {where} AND {_FOLLOWS_A_GAP.format('e')}",
    ]


_TABLES = {
    "turnledger_tenant_events": (
        "TABLE {} (tenant TEXT NOT NULL, position INTEGER NOT NULL, names_owner INTEGER NOT NULL,"
        " PRIMARY KEY (tenant, position)) WITHOUT ROWID"
    ),
    "turnledger_owner_events": (
        "INDEX {} ON turnledger_tenant_events (tenant, position) WHERE names_owner"
    ),
    "turnledger_indexed": "TABLE {} (position INTEGER NOT NULL)",
}
# A row at or below the reach was put back or edited by hand, or follows a log that was cut short.
_TRIGGERS = {
    "turnledger_index_stretch": (
        "TRIGGER {} AFTER INSERT ON turnledger_events"
        f" WHEN new.position - {_REACH} NOT BETWEEN 1 AND {STRETCH - 1}"
        f" BEGIN {'; '.join(_entering(f'position > {_REACH}'))};"
        f" {_entering('position = new.position')[0]};"
        f" DELETE FROM turnledger_indexed; INSERT INTO turnledger_indexed VALUES ({_END}); END"
    ),
    "turnledger_index_edit": (
        "TRIGGER {} AFTER UPDATE OF position, stream, topic ON turnledger_events"
        f" BEGIN {_entering('position = new.position')[0]}; END"
    ),
}
_PARTS = (*_TABLES, *_TRIGGERS)

IS_BUILT = f"SELECT count(*) = {len(_PARTS)} FROM sqlite_master WHERE name IN {_PARTS}"

_INDEXED = (
    "FROM turnledger_tenant_events i {index} CROSS JOIN turnledger_events e USING (position)"
    f" WHERE i.tenant = ?1 AND {_PREFIX} = ?1"
)
LAST_POSITION = (
    f"SELECT coalesce((SELECT position FROM turnledger_events e WHERE position > {_REACH}"
    f" AND {_PREFIX} = ?1 ORDER BY position DESC LIMIT 1),"
    f" (SELECT i.position {_INDEXED.format(index='')} ORDER BY i.position DESC LIMIT 1), 0)"
)
LOST = (
    "SELECT EXISTS (SELECT 1 FROM turnledger_tenant_events i"
    " WHERE tenant = ?1 AND position > ?2 AND position <= ?3 AND NOT EXISTS"
    f" (SELECT 1 FROM turnledger_events e WHERE e.position = i.position AND {_PREFIX} = ?1))"
    f" OR EXISTS (SELECT 1 FROM turnledger_tenant_events i WHERE tenant = {_AFTER_A_GAP}"
    f" AND position > ?2 AND position <= ?3 AND {_FOLLOWS_A_GAP.format('i')})"
    f" OR EXISTS (SELECT 1 FROM turnledger_events e WHERE position > max(?2, {_REACH})"
    f" AND position <= ?3 AND {_FOLLOWS_A_GAP.format('e')})"
)
# It leaps from each tenant's first stream past all its others. No UTF-8 has the byte 0xFF.
FIRST_STREAMS = (
    "WITH RECURSIVE firsts (name) AS (SELECT min(stream) FROM turnledger_heads UNION ALL"
    " SELECT (SELECT min(stream) FROM turnledger_heads WHERE stream > CASE instr(name, '/')"
    " WHEN 0 THEN name ELSE max(name, substr(name, 1, instr(name, '/')) || x'ff') END)"
    " FROM firsts WHERE name IS NOT NULL)"
    " SELECT CAST(name AS TEXT) FROM firsts WHERE name IS NOT NULL"
)


def select(columns: str, topics: Sequence[str]) -> str:
    """It takes a prefix, a position to start after, a limit, and then the topics."""
    places = ", ".join(f"?{number}" for number, _ in enumerate(topics, 4))
    wanted = f"AND topic IN ({places})" if topics else ""
    indexed = _INDEXED.format(index="")
    if topics and set(topics) <= set(OWNER_TOPICS):
        indexed = _INDEXED.format(index="INDEXED BY turnledger_owner_events") + " AND names_owner"
    return (
        f"SELECT i.position, {columns} {indexed} {wanted}"
        f" AND i.position > ?2 AND i.position <= {_REACH}"
        f" UNION ALL SELECT position, {columns} FROM turnledger_events e"
        f" WHERE position > max(?2, {_REACH}) AND {_PREFIX} = ?1 {wanted} ORDER BY 1 LIMIT ?3"
    )


def build_some(cursor: sqlite3.Cursor) -> bool:
    """Take one short step, and return whether the index is whole. Any process can take the next."""
    listed = cursor.execute(f"SELECT name FROM sqlite_master WHERE name IN {_PARTS}").fetchall()
    present = {name for (name,) in listed}
    if present == set(_PARTS):
        return True
    if present != set(_TABLES):
        start_over(cursor)
    [(reach, last)] = cursor.execute(
        f"SELECT {_REACH}, (SELECT position FROM turnledger_events WHERE position > {_REACH}"
        " ORDER BY position LIMIT 1 OFFSET ?)",
        [_STEP],
    ).fetchall()
    [(end,)] = [(last,)] if last else cursor.execute(f"SELECT {_END}").fetchall()
    for statement in _entering("position > ? AND position <= ?"):
        cursor.execute(statement, (reach, end))
    cursor.execute("UPDATE turnledger_indexed SET position = ?", [end])
    if not last:
        for name, definition in _TRIGGERS.items():
            cursor.execute(f"CREATE {definition.format(name)}")
    return not last


def start_over(cursor: sqlite3.Cursor) -> None:
    """The tables are never absent, so a process that is reading meanwhile is only slower."""
    for name, definition in reversed((_TABLES | _TRIGGERS).items()):
        cursor.execute(f"DROP {definition.split()[0]} IF EXISTS {name}")
    for name, definition in _TABLES.items():
        cursor.execute(f"CREATE {definition.format(name)}")
    cursor.execute("INSERT INTO turnledger_indexed VALUES (0)")
