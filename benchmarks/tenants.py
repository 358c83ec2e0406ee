"""What one small tenant's operations read from the log, as other tenants grow tenfold.

It counts and does not time, so it can run beside other work. It starts its own PostgreSQL:

    PYTHONPATH=tests python -m benchmarks.tenants
"""

import secrets
import sqlite3
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psycopg

from support.postgres import NotInstalled, PostgresServer, with_options
from turnledger import Ledger, Message
from turnledger.queries import following
from turnledger_infrastructure.stores.jsonl import checked, lines
from turnledger_infrastructure.stores.jsonl.tenants import STRETCH

TARGET = 1.2

Counts = Counter[str]

_VISITED = """
    SELECT CASE relname WHEN 'turnledger_events' THEN 'rows' ELSE 'heads' END, seq_tup_read + (
        SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes WHERE relid = tables.relid
    ) FROM pg_stat_user_tables AS tables
    WHERE schemaname = %s AND relname IN ('turnledger_events', 'turnledger_stream_heads')
"""
_ANALYZE = "VACUUM ANALYZE {}.turnledger_events, {}.turnledger_stream_heads"

OPERATIONS: dict[str, Callable[[Ledger], object]] = {
    "events": lambda small: small.events(limit=50),
    "follow": lambda small: list(small.follow(timeout=0)),
    "export(user=)": lambda small: list(small.export(user="u0")),
    "works": lambda small: small.works(),
    "verify": lambda small: small.verify(),
    "tenants": lambda small: small.tenants(),
    "erase(versions=)": lambda small: small.erase(session_id="s0", versions=[2]),
    "erase(session_id=)": lambda small: small.erase(session_id="s1"),
    "erase(user=)": lambda small: small.erase(user="u2"),
    "erase(work=)": lambda small: small.erase(work="w"),
    "preserve, release": lambda small: small.release(
        small.preserve(user="u2", reason="case").id, reason="closed"
    ),
    "erase(idle_for=)": lambda small: small.erase(idle_for=1e-6, dry_run=True),
    "erase(before=)": lambda small: small.erase(before="2100-01-01"),
}


@contextmanager
def counting() -> Iterator[Counts]:
    """`rows` are those that SQLite returns, or lines that are decoded from a JSONL folder.

    `steps` are SQLite's own, which also show the rows that a query reads and passes over.
    """
    counts, connect = Counts(), sqlite3.connect

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            counts["rows"] += 1
            return function(*arguments)

        return call

    def step() -> None:
        counts["steps"] += 1

    def watched(path: str, **options: Any) -> sqlite3.Connection:
        connection: sqlite3.Connection = connect(path, **options)
        if Path(path).name == "ledger.db":
            connection.row_factory = counted(lambda _, row: row)
            connection.set_progress_handler(step, 1)
        return connection

    with (
        patch("sqlite3.connect", watched),
        patch.object(checked, "decode", counted(checked.decode)),
        patch.object(lines, "decode", counted(lines.decode)),
    ):
        yield counts


def seed(ledger: Ledger, sessions: int, length: int) -> None:
    """The small tenant comes first, so that everything else lies between it and the log's end."""
    small = ledger.for_tenant("small")
    for number in range(6):
        session = small.create(f"s{number}", user=f"u{number}")
        session.append(Message.user("Refund order 17"), Message.assistant("Done"))
        session.remember(f"Fact {number}")
    small.work("w").plan("Refund everyone", tasks={"T1": "Find the orders"})
    for number in range(sessions):
        other = ledger.for_tenant(f"t{number % 4}")
        other.create(f"s{number}", user=f"u{number}", history=[Message.user("Hello")] * length)
        if number % 4 == 0:
            other.erase(session_id=f"s{number}", versions=[2])
    # A read also scans the events that the index has yet to take, so both logs end with none.
    padding = ledger.for_tenant("t0").create("padding")
    if room := -ledger.health().head % STRETCH:
        padding.append(*[Message.user("Hello")] * room)


def measure(url: str, sessions: int, length: int) -> dict[str, Counts]:
    with Ledger(url) as ledger:
        seed(ledger, sessions, length)
    found = {}
    with counting() as counts:
        for name, operation in OPERATIONS.items():
            with Ledger(url, tenant="small") as small:  # A new one has nothing remembered.
                counts.clear()
                operation(small)
                found[name] = counts.copy()
    return found


def measure_on_postgres(server: str, sessions: int, length: int) -> dict[str, Counts]:
    """`rows` and `heads` are those that the server visits, whether or not it gives them."""
    schema, found = f"bench_{secrets.token_hex(8)}", {}
    url = with_options(server, schema=schema, pool_size=1, max_overflow=0)

    def visited(driver: psycopg.Connection[Any]) -> Counts:
        driver.execute("SELECT pg_stat_force_next_flush()")
        return Counts(dict(driver.execute(_VISITED, [schema]).fetchall()))

    with Ledger(url) as ledger:
        seed(ledger, sessions, length)
        database = ledger._scope.log.store._headers()._database  # type: ignore[attr-defined]
        database.run(lambda driver: driver.execute(database.sql(_ANALYZE)), "read")
        database.run(visited, "read")
    for name, operation in OPERATIONS.items():
        with Ledger(url, tenant="small") as small:
            database = small._scope.log.store._headers()._database  # type: ignore[attr-defined]
            before = database.run(visited, "read")
            operation(small)
            found[name] = database.run(visited, "read") - before
    return found


def compare(kind: str, place: str, sessions: int, length: int) -> dict[str, tuple[Counts, Counts]]:
    """For each operation, its counts beside `sessions` of other tenants, and beside ten times.

    `place` is a folder, or the URL of a server.
    """
    name = "ledger.db" if kind == "sqlite" else "log"
    # A follower looks at the erasure journal again as time passes, which is no matter of size.
    with patch.object(following, "NOTICE_SECONDS", float("inf")):
        few, many = (
            measure_on_postgres(place, count, length)
            if kind == "postgres"
            else measure(f"{kind}:///{place}/{count}/{name}", count, length)
            for count in (sessions, sessions * 10)
        )
    return {name: (few[name], many[name]) for name in OPERATIONS}


def worst_ratio(few: Counts, many: Counts) -> float:
    return max(many[unit] / max(few[unit], 1) for unit in few | many)


def main() -> int:
    worst = 0.0
    print(f"| Store | Operation | Rows | With ten times the others | Ratio (target {TARGET}) |")
    print("|---|---|---|---|---|")
    with ExitStack() as stack:
        folders = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        places = dict(zip(("sqlite", "jsonl"), folders, strict=True))
        try:
            places["postgres"] = stack.enter_context(PostgresServer(autovacuum="off")).url
        except NotInstalled as reason:
            print(f"Skipped PostgreSQL: {reason}.", file=sys.stderr)
        for kind, place in places.items():
            for name, (few, many) in compare(kind, place, 40, 39).items():
                ratio = worst_ratio(few, many)
                worst = max(worst, ratio)
                print(f"| {kind} | `{name}` | {few['rows']} | {many['rows']} | {ratio:.2f} |")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
