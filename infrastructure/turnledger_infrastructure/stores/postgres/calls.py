"""Calls the server's functions that write, with arguments that are already in its binary form.

A cursor would add a third to the cost of an append, in working out how to send them.
"""

from collections.abc import Sequence
from struct import Struct

import psycopg
from psycopg import generators
from psycopg.errors import error_from_result

from turnledger_infrastructure.stores.postgres import functions
from turnledger_infrastructure.stores.postgres.database import Database, Driver, execute
from turnledger_infrastructure.stores.postgres.transactions import milliseconds

TEXT, BIGINT, BYTEA = (psycopg.postgres.types[name].oid for name in ("text", "int8", "bytea"))

bigint = Struct("!q").pack
_length = Struct("!i").pack
_NULL = _length(-1)
_array_start = Struct("!iiIii").pack  # Dimensions, any nulls, type, length and first index.
_BINARY = psycopg.pq.Format.BINARY


def array(oid: int, items: Sequence[bytes | None]) -> bytes:
    parts = [_array_start(1, None in items, oid, len(items), 1)]
    for item in items:
        parts += (_NULL,) if item is None else (_length(len(item)), item)
    return b"".join(parts)


class Function:
    """It takes `count` arguments after the four that they all start with."""

    def __init__(self, database: Database, log_id: str, name: str, count: int = 0) -> None:
        timeouts = (database.settings.lock_timeout, database.settings.idle_timeout)
        self._context = (database.quoted_schema, log_id, *map(milliseconds, timeouts))
        numbers = range(1, len(self._context) + count + 1)
        places = ", ".join(f"${number}" for number in numbers)
        self._statement = f"SELECT {database.quoted_schema}.{name}({places})"
        self._formats = [_BINARY] * len(numbers)
        self._must_set_isolation = False

    def __call__(self, driver: Driver, *values: bytes | None) -> int | None:
        if not self._must_set_isolation:
            try:
                return self._send(driver, values)
            except psycopg.Error as error:
                if error.sqlstate != functions.WRONG_ISOLATION:
                    raise
            self._must_set_isolation = True
        execute(driver, "BEGIN ISOLATION LEVEL READ COMMITTED")
        try:
            result = self._send(driver, values)
        except psycopg.Error:
            if not driver.closed:
                execute(driver, "ROLLBACK")
            raise
        execute(driver, "COMMIT")
        return result

    def _send(self, driver: Driver, values: Sequence[bytes | None]) -> int | None:
        encoding = driver.info.encoding
        given = [*[text.encode(encoding) for text in self._context], *values]
        statement = self._statement.encode(encoding)
        driver.pgconn.send_query_params(statement, given, None, self._formats, _BINARY)
        results = driver.wait(generators.execute(driver.pgconn))
        for result in results:  # A commit can still fail after its row has been sent.
            if result.status != psycopg.pq.ExecStatus.TUPLES_OK:
                raise error_from_result(result, encoding=encoding)
        value = results[0].get_value(0, 0)
        return int.from_bytes(value, signed=True) if value else None
