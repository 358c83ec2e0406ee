"""Only what the server's durability setting has confirmed is acknowledged.

A commit waits for its synchronous standby after it is already on the primary's disk. If that wait
is cut short, by a restart or a cancellation, everyone can read a commit that a failover would lose.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from psycopg.errors import Diagnostic

from turnledger_domain.errors import StoreError
from turnledger_infrastructure.postgres.database import Database, Driver, execute
from turnledger_infrastructure.stores.base import Head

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
