"""An append is one statement that commits by itself, so no client ever holds a lock.

A commit waits for its synchronous standby after it is already on the primary's disk. If that wait
is cut short, by a restart or a cancellation, everyone can read a commit that a failover would lose.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psycopg
from eventsourcing.persistence import IntegrityError, StoredEvent
from psycopg.errors import Diagnostic

from turnledger_domain.errors import StoreError
from turnledger_infrastructure.record.layout import split
from turnledger_infrastructure.stores.base import Advance, Head
from turnledger_infrastructure.stores.postgres import failures, functions
from turnledger_infrastructure.stores.postgres.calls import (
    BIGINT,
    BYTEA,
    TEXT,
    Function,
    array,
    bigint,
)
from turnledger_infrastructure.stores.postgres.database import Database, Driver, execute

_Row = tuple[str, int, str, bytes, bytes | None]

_TAKEN = "23505"

# It belongs in the statement that reads, as a failover may come between two.
WAIT = f"SELECT {{}}.{functions.AWAIT}(%s)"
_CONFIRM = f"""
    {WAIT}, (SELECT sha256(header) FROM {{}}.turnledger_events WHERE stream = %s AND version = %s)
"""
# A body may have been erased since.
_FIND = f"""
    SELECT stored.position, ({WAIT})
    FROM unnest(%b::text[], %b::bigint[], %b::text[], %b::bytea[], %b::bytea[])
        AS given (stream, version, topic, header, body)
    JOIN {{}}.turnledger_events AS stored USING (stream, version, topic, header)
    WHERE stored.body IS NULL OR stored.body = given.body
    ORDER BY stored.position
"""


def confirm(database: Database, seen: tuple[str, Head] | None) -> None:
    stream, (version, hash) = seen or (None, (None, None))
    values = (database.quoted_schema, stream, version)

    def ask(driver: Driver) -> bytes | None:
        with heeding_cancellation(driver):
            stored: bytes | None = execute(driver, database.sql(_CONFIRM), values)[0][1]
        return stored

    if database.run(ask, "asked to confirm a commit") != hash:
        raise StoreError(
            f"The store at {database} no longer has the event that was read at version {version} "
            f"of {stream}, as after a failover. Open the session again, and repeat the command."
        )


@contextmanager
def heeding_cancellation(driver: Driver) -> Iterator[None]:
    """The server reports a commit whose wait was cancelled as a success, with a warning."""
    origins = []

    def hear(notice: Diagnostic) -> None:
        origins.append(notice.source_function)  # Unlike the text, it is never translated.

    driver.add_notice_handler(hear)
    try:
        yield
    finally:
        driver.remove_notice_handler(hear)
    if "SyncRepWaitForLSN" in origins:
        raise StoreError(
            "The wait for the synchronous standby was cancelled, so a commit is on the primary but "
            "may not survive a failover. Repeat this, with the same key, once the standby is back."
        )


class Appender:
    def __init__(self, database: Database, log_id: str) -> None:
        self._database = database
        self._append = Function(database, log_id, functions.APPEND, 10)

    def append(self, events: Sequence[StoredEvent], advance: Advance | None) -> Sequence[int]:
        """Return the positions, or none if they come later. If the reply is lost, send it again.

        The first try may have committed, may be running or may not have arrived. Both want the
        same versions, so the second waits for the first and only one can have them. A refusal is
        thus final, and the stored bytes tell whether it was our own commit that got there first.
        """
        rows = [
            (str(e.originator_id), e.originator_version, e.topic, *split(e.state)) for e in events
        ]
        in_doubt = False

        def attempt(driver: Driver) -> Sequence[int] | None:
            with heeding_cancellation(driver):
                return send_or_find(driver)

        def send_or_find(driver: Driver) -> Sequence[int] | None:
            nonlocal in_doubt
            try:
                last = self._send(driver, rows, advance)
            except psycopg.Error as error:
                in_doubt |= driver.closed or failures.is_disconnection(error)
                raise
            if last is None:
                return self._find(driver, rows) if in_doubt else None
            return [] if last == functions.QUEUED else list(range(last + 1, last + 1 + len(rows)))

        try:
            positions = self._database.run(attempt, "written")
        except StoreError as error:
            if not in_doubt:
                raise
            raise StoreError(
                "The connection was lost during a commit, which may or may not have been stored. "
                f"Read the session before you repeat it, or repeat it with the same key. {error}"
            ) from None
        if positions is None:
            raise IntegrityError("The version is taken, or the head has moved.")
        return positions

    def _send(self, driver: Driver, rows: Sequence[_Row], advance: Advance | None) -> int | None:
        encoding = driver.info.encoding
        try:
            return self._append(
                driver,
                advance and advance.stream.encode(encoding),
                *_head(advance and advance.expected),
                *_head(advance and advance.head),
                array(TEXT, [row[0].encode(encoding) for row in rows]),
                array(BIGINT, [bigint(row[1]) for row in rows]),
                array(TEXT, [row[2].encode(encoding) for row in rows]),
                array(BYTEA, [row[3] for row in rows]),
                array(BYTEA, [row[4] for row in rows]),
            )
        except psycopg.Error as error:
            if error.sqlstate != _TAKEN:
                raise
            return None

    def _find(self, driver: Driver, rows: Sequence[_Row]) -> Sequence[int] | None:
        columns = ([row[index] for row in rows] for index in range(5))
        values = (self._database.quoted_schema, *columns)
        found = [position for position, _ in execute(driver, self._database.sql(_FIND), values)]
        if len(found) < len(rows):
            return None
        return [] if None in found else found


def _head(head: Head | None) -> tuple[bytes | None, bytes | None]:
    return (bigint(head.version), head.hash) if head else (None, None)
