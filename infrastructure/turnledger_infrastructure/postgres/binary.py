"""A statement whose parameters are already in the server's binary form.

A cursor takes longer to work out how to send an append's arguments than the server takes to run it.
"""

from collections.abc import Sequence
from struct import Struct

import psycopg
from psycopg import generators
from psycopg.errors import error_from_result

from turnledger_infrastructure.postgres.database import Driver

TEXT, BIGINT, BYTEA = (psycopg.postgres.types[name] for name in ("text", "int8", "bytea"))

bigint = Struct("!q").pack
_length = Struct("!i").pack
_NULL = _length(-1)
_array_start = Struct("!iiIii").pack  # Dimensions, any nulls, type, length and first index.


def array(oid: int, items: Sequence[bytes | None]) -> bytes:
    parts = [_array_start(1, None in items, oid, len(items), 1)]
    for item in items:
        parts += (_NULL,) if item is None else (_length(len(item)), item)
    return b"".join(parts)


def select_bigint(
    driver: Driver, statement: bytes, types: Sequence[int], values: Sequence[bytes | None]
) -> int | None:
    binary = psycopg.pq.Format.BINARY
    driver.pgconn.send_query_params(statement, values, types, [binary] * len(values), binary)
    results = driver.wait(generators.execute(driver.pgconn))
    for result in results:  # A commit can still fail after its row has been sent.
        if result.status != psycopg.pq.ExecStatus.TUPLES_OK:
            raise error_from_result(result, encoding=driver.info.encoding)
    value = results[0].get_value(0, 0)
    return None if value is None else int.from_bytes(value, signed=True)
