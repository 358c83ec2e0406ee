"""One writer at a time, among threads and processes."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnledger_domain.errors import StoreError, Unsupported
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.stores.jsonl.files import opened

if sys.platform != "win32":
    import fcntl

BUSY_SECONDS = 30.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.005


class FolderLock:
    """Locks the folder itself: unlike a lock file, it cannot be tidied away while it is held.

    The kernel releases it when its holder dies.
    """

    def __init__(self, path: Path) -> None:
        if sys.platform == "win32":
            raise Unsupported("The JSONL store needs POSIX locks. On Windows, use sqlite:///file.")
        self._path = path
        self._threads = ForkSafeLock()

    @contextmanager
    def held(self) -> Iterator[None]:
        deadline = time.monotonic() + BUSY_SECONDS
        if not self._threads.acquire(timeout=BUSY_SECONDS):
            raise self._busy()
        try:
            with opened(self._path, os.O_RDONLY) as descriptor:
                self._take(descriptor, deadline)
                try:
                    yield
                finally:
                    # Closing is not enough if a child was forked meanwhile, and shares the lock.
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            self._threads.release()

    def _take(self, descriptor: int, deadline: float) -> None:
        # A blocking flock cannot time out.
        pause = _SHORTEST_PAUSE
        while True:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise self._busy() from None
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _busy(self) -> StoreError:
        return StoreError(
            f"The store at {self._path} is locked by another writer. Try again.", retryable=True
        )
