"""Places for the contenders to write, each checked to sync every commit."""

import os
import secrets
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
from sqlalchemy import make_url

POSTGRES_VARIABLE = "TURNLEDGER_BENCH_POSTGRES"
FULL = 2


class Skipped(Exception):
    """Why a row cannot be measured here."""


def sqlite_file(folder: Path, name: str) -> Path:
    """Every peer turns WAL on and leaves `synchronous` alone, so SQLite's default must be FULL."""
    if sys.platform == "darwin":
        raise Skipped("on macOS Turnledger sets fullfsync and its peers do not, so they sync less")
    with closing(sqlite3.connect(folder / "probe.db")) as probe:
        probe.execute("PRAGMA journal_mode = WAL")
        probe.execute("CREATE TABLE IF NOT EXISTS probe (x)")
        if probe.execute("PRAGMA synchronous").fetchone() != (FULL,):
            raise Skipped("this build of SQLite would not sync each of the peers' commits")
    return folder / f"{name}.db"


@contextmanager
def postgres_database() -> Iterator[str]:
    """The URL of a new database, which is dropped afterwards."""
    if not (url := os.environ.get(POSTGRES_VARIABLE)):
        raise Skipped(f"set {POSTGRES_VARIABLE} to the URL of a role that may create databases")
    name = f"bench_{secrets.token_hex(8)}"
    with psycopg.connect(url, autocommit=True) as server:
        for setting in ("fsync", "synchronous_commit"):
            if server.execute(f"SHOW {setting}").fetchone() == ("off",):
                raise Skipped(f"the server has {setting} off, so its commits are not durable")
        server.execute(f"CREATE DATABASE {name}")
        try:
            yield make_url(url).set(database=name).render_as_string(hide_password=False)
        finally:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")
