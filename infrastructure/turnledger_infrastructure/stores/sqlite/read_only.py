"""A log in a folder that this process cannot write, such as a mounted backup.

SQLite reads a WAL database through two side files, which it cannot make there. If they are absent,
nobody has the log open, so it is read as `immutable`: with no lock, and no look for changes. Its
owner may come back at any time, so each statement gets a new connection, and is run again if the
files changed under it.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from operator import methodcaller
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_MOST_TRIES = 100


def is_read_only(path: Path) -> bool:
    is_shut = not any(os.access(each, os.W_OK) for each in (path.parent, f"{path}-wal"))
    return is_shut and os.access(path, os.R_OK)


def read(path: Path, work: Callable[[sqlite3.Connection], T], timeout: float) -> T:
    for _ in range(_MOST_TRIES):
        before = _look_at(path)
        address = f"{path.as_uri()}?mode=ro&immutable={int(before is not None)}"
        try:
            with closing(sqlite3.connect(address, timeout, uri=True)) as connection:
                connection.isolation_level = None
                connection.text_factory = methodcaller("decode", "utf-8", "replace")
                result = work(connection)
        except sqlite3.Error:
            if _look_at(path) == before:
                raise
        else:
            if before is None or _look_at(path) == before:
                return result
    busy = sqlite3.OperationalError("it keeps changing")
    busy.sqlite_errorcode = sqlite3.SQLITE_BUSY
    raise busy


def _look_at(path: Path) -> tuple[int, ...] | None:
    """None if SQLite has a side file to read, or the log is gone."""
    if any(Path(f"{path}-{ending}").exists() for ending in ("wal", "journal")):
        return None
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns
