"""An append is one statement that commits by itself, so no client ever holds a lock.

Writers take turns from choosing their positions to committing. Positions therefore become visible
in order and without gaps, which a sequence would not ensure.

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
from turnledger_infrastructure.stores.postgres import failures
from turnledger_infrastructure.stores.postgres.database import Database, Driver, execute
from turnledger_infrastructure.stores.postgres.transactions import milliseconds

HEAR = "set_config('client_min_messages', 'warning', true)"

# A row lock is written to the WAL, so the statement's commit waits for all that came before it.
# This one holds up no append. It is taken in the statement that reads, as a failover may follow.
WAIT = f"""
    SELECT {HEAR} || CASE WHEN current_setting('synchronous_commit') = 'off'
                          THEN set_config('synchronous_commit', 'on', true) ELSE '' END
    FROM {{}}.turnledger_heads WHERE current_setting('synchronous_standby_names') <> ''
    LIMIT 1 FOR KEY SHARE
"""
_CONFIRM = f"""
    SELECT ({WAIT}),
           (SELECT sha256(header) FROM {{}}.turnledger_events WHERE stream = %s AND version = %s)
"""


def confirm(database: Database, seen: tuple[str, Head] | None) -> None:
    stream, (version, hash) = seen or (None, (None, None))

    def ask(driver: Driver) -> bytes | None:
        with heeding_cancellation(driver):
            stored: bytes | None = execute(driver, database.sql(_CONFIRM), (stream, version))[0][1]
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
            "The wait for the synchronous standby was cancelled, so the commit is on the primary "
            "but may not survive a failover. Repeat it with the same key once the standby is back."
        )


_Row = tuple[str, int, str, bytes, bytes | None]

# A function, because the server keeps its plans, and prepared statements fail behind PgBouncer.
# Give a changed one a new name, so that two releases can run side by side.
FUNCTION = "turnledger_append_v1"

_WRONG_ISOLATION = "TL001"
_TAKEN = "23505"

# The last position is read from the index: a counter row would gather dead versions, and slow
# every append, for as long as any snapshot was open, such as that of a backup.
DEFINITION = f"""
CREATE OR REPLACE FUNCTION {FUNCTION}(
    _search_path text, _log_id text, _lock_timeout text, _idle_timeout text,
    _stream text, _old_version bigint, _old_hash bytea, _version bigint, _hash bytea,
    _streams text[], _versions bigint[], _topics text[], _headers bytea[], _bodies bytea[]
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _last bigint;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'an append must see the commits that it waited for'
            USING ERRCODE = '{_WRONG_ISOLATION}';
    END IF;
    PERFORM set_config('search_path', _search_path, true),
            set_config('lock_timeout', _lock_timeout, true),
            set_config('idle_in_transaction_session_timeout', _idle_timeout, true);
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    IF NOT EXISTS (SELECT FROM turnledger_log WHERE log_id = _log_id) THEN
        RAISE 'another log has taken the place of the one that this ledger opened';
    END IF;

    IF _old_version IS NOT NULL THEN
        UPDATE turnledger_heads SET version = _version, hash = _hash
        WHERE stream = _stream AND version = _old_version AND hash = _old_hash;
    ELSIF _stream IS NOT NULL THEN
        INSERT INTO turnledger_heads (stream, version, hash) VALUES (_stream, _version, _hash)
        ON CONFLICT DO NOTHING;
    END IF;
    IF _stream IS NOT NULL AND NOT FOUND THEN
        RETURN NULL;
    END IF;

    PERFORM pg_advisory_xact_lock(hashtextextended(_log_id, 0));
    SELECT coalesce(max(position), 0) INTO _last FROM turnledger_events;
    INSERT INTO turnledger_events (position, stream, version, topic, header, body)
    SELECT _last + number, stream, version, topic, header, body
    FROM unnest(_streams, _versions, _topics, _headers, _bodies)
        WITH ORDINALITY AS given (stream, version, topic, header, body, number);
    RETURN _last;
END
$$"""

_COLUMNS = "%b::text[], %b::bigint[], %b::text[], %b::bytea[], %b::bytea[]"
_APPEND = f"""
    SELECT {{}}.{FUNCTION}(
        %b, %b, %b, %b, %b::text, %b::bigint, %b::bytea, %b::bigint, %b::bytea, {_COLUMNS}
    ), {HEAR}
"""
# A body may have been erased since.
_FIND = f"""
    SELECT stored.position, ({WAIT})
    FROM unnest({_COLUMNS}) AS given (stream, version, topic, header, body)
    JOIN {{}}.turnledger_events AS stored USING (stream, version, topic, header)
    WHERE stored.body IS NULL OR stored.body = given.body
    ORDER BY stored.position
"""


class Appender:
    def __init__(self, database: Database, log_id: str) -> None:
        self._database = database
        self._append, self._find = database.sql(_APPEND), database.sql(_FIND)
        timeouts = (database.settings.lock_timeout, database.settings.idle_timeout)
        self._context = (database.quoted_schema, log_id, *map(milliseconds, timeouts))
        self._must_set_isolation = False

    def append(self, events: Sequence[StoredEvent], advance: Advance | None) -> Sequence[int]:
        """If the reply is lost, send the commit again.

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
            if last is not None:
                return list(range(last + 1, last + 1 + len(rows)))
            if not in_doubt:
                return None
            found = [position for position, _ in execute(driver, self._find, _columns(rows))]
            return found if len(found) == len(rows) else None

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
        """The position before the commit's first, or None if it conflicts."""
        try:
            if not self._must_set_isolation:
                return self._call(driver, rows, advance)
            execute(driver, "BEGIN ISOLATION LEVEL READ COMMITTED")
            try:
                last = self._call(driver, rows, advance)
            except psycopg.Error:
                if not driver.closed:
                    execute(driver, "ROLLBACK")
                raise
            execute(driver, "COMMIT")
            return last
        except psycopg.Error as error:
            if error.sqlstate == _TAKEN:
                return None
            if error.sqlstate != _WRONG_ISOLATION:
                raise
            self._must_set_isolation = True
            return self._send(driver, rows, advance)

    def _call(self, driver: Driver, rows: Sequence[_Row], advance: Advance | None) -> int | None:
        stream, old, new = (
            (advance.stream, advance.expected, advance.head) if advance else (None, None, None)
        )
        heads = (*(old or (None, None)), *(new or (None, None)))
        values = (*self._context, stream, *heads, *_columns(rows))
        last: int | None = execute(driver, self._append, values)[0][0]
        return last


def _columns(rows: Sequence[_Row]) -> list[list[object]]:
    return [[row[index] for row in rows] for index in range(5)]
