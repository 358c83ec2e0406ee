"""Runs every scenario on every store, and prints what each did as a Markdown table."""

import os
import platform
import sqlite3
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from .scenarios import SCENARIOS
from .store import Fault, Store
from .stores.aggregate import EventsourcingStore
from .stores.graph import LedgerSaverStore, SqliteSaverStore
from .stores.ledger import LedgerStore
from .stores.openai_agents import LedgerSessionStore, SQLAlchemySessionStore, SQLiteSessionStore

STORES: tuple[type[Store], ...] = (
    LedgerStore,
    LedgerSessionStore,
    LedgerSaverStore,
    SQLiteSessionStore,
    SQLAlchemySessionStore,
    SqliteSaverStore,
    EventsourcingStore,
)
PACKAGES = ("openai-agents", "langgraph", "langgraph-checkpoint-sqlite", "eventsourcing")


def cell(kind: type[Store], fault: Fault) -> str:
    print(f"{kind.title}: {fault}", file=sys.stderr)
    with TemporaryDirectory() as folder:
        outcome = SCENARIOS[fault](kind, Path(folder))
    if outcome.is_safe:
        return outcome.text
    return f"**fails:** {outcome.text}" if fault in kind.promises else f"{outcome.text} †"


def versions() -> str:
    # This default is chosen when SQLite is built, and decides what a deletion leaves behind.
    with closing(sqlite3.connect(":memory:")) as connection:
        [secure_delete] = connection.execute("PRAGMA secure_delete").fetchone()
    return ", ".join(
        [
            f"Python {platform.python_version()}",
            f"SQLite {sqlite3.sqlite_version} (secure_delete={secure_delete})",
            *(f"{package} {version(package)}" for package in PACKAGES),
        ]
    )


def main() -> None:
    os.environ["LANGSMITH_TRACING_V2"] = "false"
    rows = [[kind.title, *(cell(kind, fault) for fault in Fault)] for kind in STORES]
    print(f"\n| Store | {' | '.join(Fault)} |")
    print("|---" * (len(Fault) + 1) + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print("\n† Not offered: the store does not claim to prevent this.")
    print(f"\n{versions()}")


if __name__ == "__main__":
    main()
