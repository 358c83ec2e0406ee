"""Reads that need positions. They number the queue first, so nothing above the store sees it."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg

from turnledger_domain.errors import StoreError
from turnledger_infrastructure.stores.base import LAST, Row
from turnledger_infrastructure.stores.postgres import failures, functions
from turnledger_infrastructure.stores.postgres.calls import Function
from turnledger_infrastructure.stores.postgres.commits import WAIT, heeding_cancellation
from turnledger_infrastructure.stores.postgres.database import Database, Driver, execute

_LINGER_SECONDS, _POLL_SECONDS, _CLOSING_SECONDS = 0.2, 0.02, 2

_NOWHERE = -1  # Readers report a negative position as damage.

_QUEUED = "SELECT max(ticket) FROM {}.turnledger_queue"
_OF_TENANT = "WHERE %s IN (SELECT split_part(unnest(streams), '/', 1))"
_FIRST_QUEUED = "SELECT min(ticket) FROM {}.turnledger_queue"
_POSITIONS = """
    SELECT version, position FROM {}.turnledger_events
    WHERE stream = %s AND version BETWEEN %s AND %s AND position IS NOT NULL
"""


class Order:
    """`_durable` is a position up to which no crash or failover can take anything away."""

    def __init__(self, database: Database, log_id: str) -> None:
        self._database = database
        self._number_queue = Function(database, log_id, functions.CATCH_UP)
        self._durable = 0
        self._has_queued = False
        self._sweeper: tuple[threading.Thread, threading.Event] | None = None

    def read(
        self, query: str, *values: object, enough: int = LAST, tenant: str | None = None
    ) -> list[Any]:
        """The rows of a query whose first column is `position`, in that order, and all durable.

        Unless there are `enough`, they take in every commit, or every one of the `tenant`'s.
        """
        queued, named = (_QUEUED, ()) if tenant is None else (f"{_QUEUED} {_OF_TENANT}", (tenant,))
        statement = self._database.sql(f"""
            SELECT ticket, CASE WHEN position > %s THEN ({WAIT}) END, found.*
            FROM ({queued}) AS queue (ticket) LEFT JOIN ({query}) AS found ON true ORDER BY position
        """)

        def ask(driver: Driver) -> tuple[bool, list[Any]]:
            given = (self._durable, self._database.quoted_schema, *named, *values)
            with heeding_cancellation(driver):
                found = execute(driver, statement, given)
            return found[0][0] is not None, [row[2:] for row in found if row[2] is not None]

        has_queue, rows = self._database.run(ask, "read")
        if has_queue and len(rows) < enough:
            self._catch_up()
            _, rows = self._database.run(ask, "read")
        if rows:
            self._durable = max(self._durable, rows[-1][0])
        return rows

    def numbered(self, stream: str, rows: list[Any]) -> Sequence[Row]:
        """The same rows of a stream, with their positions."""
        lacking = [row[1] for row in rows if row[0] is None]
        if not lacking:
            return rows
        self._catch_up()
        positions = dict(self._execute(_POSITIONS, stream, min(lacking), max(lacking)))
        return [(row[0] or positions.get(row[1], _NOWHERE), *row[1:]) for row in rows]

    def note_commit(self, positions: Sequence[int]) -> None:
        """The last commits of a burst have no later writer to number them, so a thread does.

        Only those who cannot write depend on it, such as readers of a replica.
        """
        if positions:
            self._durable = max(self._durable, positions[-1])
            return
        self._has_queued = True
        if not (self._sweeper and self._sweeper[0].is_alive()):
            closing = threading.Event()
            thread = threading.Thread(
                target=self._sweep, args=[closing], name="turnledger-numbering", daemon=True
            )
            with suppress(RuntimeError):  # The commit stands, even if no thread can be had.
                thread.start()
                self._sweeper = thread, closing

    def close(self) -> None:
        if self._sweeper and self._sweeper[0].is_alive():
            self._sweeper[1].set()
            self._sweeper[0].join(_CLOSING_SECONDS)

    def _sweep(self, closing: threading.Event) -> None:
        """A commit that is queued just as this ends starts no other thread, so it looks again."""
        with suppress(StoreError):
            while self._has_queued:
                closing.wait(_LINGER_SECONDS)
                self._has_queued = False
                self._database.run(self._number, "written")
            self._sweeper = None
            if self._has_queued:
                self._database.run(self._number, "written")

    def _catch_up(self) -> None:
        """Afterwards, every commit that was visible before has its positions."""
        if self._database.run(self._number, "read"):
            return
        deadline = time.monotonic() + self._database.settings.lock_timeout
        last = self._execute(_QUEUED)[0][0] or 0
        while (self._execute(_FIRST_QUEUED)[0][0] or LAST) <= last:
            if time.monotonic() >= deadline:
                raise StoreError(
                    f"The store at {self._database} has commits with no position yet, and this "
                    "connection may not give them one. Run `turnledger health` on the primary, "
                    "as a role that may append, or check this role's grants.",
                    retryable=True,
                )
            time.sleep(_POLL_SECONDS)

    def _number(self, driver: Driver) -> bool:
        """False if this connection may only read."""
        try:
            with heeding_cancellation(driver):
                self._number_queue(driver)
        except psycopg.Error as error:
            if error.sqlstate not in (failures.READ_ONLY, failures.NO_PRIVILEGE):
                raise
            return False
        return True

    def _execute(self, template: str, *values: object) -> list[Any]:
        statement = self._database.sql(template)
        return self._database.run(lambda driver: execute(driver, statement, values), "read")
