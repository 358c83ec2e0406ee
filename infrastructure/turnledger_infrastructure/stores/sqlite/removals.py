"""Notes where a stream ended when someone deletes one of its events, which a ledger never does.

A stream that is deleted from the end of the log leaves no gap, and later commits take its
positions. Only a deletion runs the trigger, so a commit pays nothing.
"""

import sqlite3

_TABLE = """
    CREATE TABLE IF NOT EXISTS turnledger_removed_heads (
        stream TEXT NOT NULL, version INTEGER NOT NULL, hash BLOB, header BLOB,
        PRIMARY KEY (stream, version)
    )
"""
# The head is preferred, because a damaged row may be deleted so that a backup's can replace it.
_TRIGGER = """
    CREATE TRIGGER IF NOT EXISTS turnledger_removal AFTER DELETE ON turnledger_events BEGIN
        INSERT OR IGNORE INTO turnledger_removed_heads
        SELECT old.stream, ifnull(version, old.version), hash,
               CASE WHEN hash IS NULL THEN old.header END
        FROM (SELECT 1)
        LEFT JOIN turnledger_heads ON stream = old.stream AND version >= old.version;
    END
"""

ARE_NOTED = (
    "SELECT count(*) = 2 FROM sqlite_master"
    " WHERE name IN ('turnledger_removed_heads', 'turnledger_removal')"
)
BETWEEN = (
    "SELECT CAST(stream AS TEXT), CAST(version AS INTEGER), CAST(hash AS BLOB),"
    " CAST(header AS BLOB) FROM turnledger_removed_heads"
    " WHERE stream >= ? AND stream < ? ORDER BY stream, version"
)


def start_noting(cursor: sqlite3.Cursor) -> None:
    cursor.execute(_TABLE)
    cursor.execute(_TRIGGER)
