"""Where things are in a store's folder, and how one is started."""

import errno
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import msgspec

from turnledger_domain.errors import NewerFormat, StoreError, StoreNotFound, Unsupported
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.stores.jsonl import checked, files
from turnledger_infrastructure.stores.jsonl.files import opened

if sys.platform != "win32":
    import fcntl

BUSY_SECONDS = 30.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.005

SCHEMA_VERSION = 1
_ENCRYPTED_SCHEMA = 101  # The same files, under a number that the first release refuses.
_READABLE_PART = 64
_CHUNK = 1 << 20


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


class _Identity(msgspec.Struct):
    schema_version: int
    log_id: str = ""


@lru_cache(maxsize=4096)
def file_name(stream: str) -> str:
    """Words for people, then a hash that tells streams apart on any file system."""
    return f"{words_of(stream) or 'stream'}-{sha256(stream.encode()).hexdigest()[:32]}.jsonl"


def words_of(name: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", name.lower()))[:_READABLE_PART]


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = FolderLock(path)
        self.order = path / "order.jsonl"
        self.tip = path / "tip.json"
        self.streams = path / "streams"
        self.heads = path / "heads"
        self.aside = path / "set-aside"
        self.identity = path / "log.json"

    def events_of(self, stream: str) -> Path:
        return self.streams / file_name(stream)

    def head_of(self, stream: str) -> Path:
        return self.heads / file_name(stream)

    def open(self, *, create: bool) -> str:
        """Return the log's id."""
        if create and not self.identity.exists():
            files.make_folder(self.path)
            with self.lock.held():
                if not self.identity.exists() and not self._has_events():
                    files.overwrite(self.order, b"", like=self.identity)
                    identity = _Identity(SCHEMA_VERSION, uuid4().hex)
                    files.replace(self.identity, [checked.encode(identity)], like=self.identity)
        stored = files.bytes_of(self.identity)
        if stored is None and not self._has_events():
            raise StoreNotFound(
                f"There is no store at {self.path}. Check the URL, or start one with "
                "`turnledger new`, `turnledger import` or `turnledger demo`."
            )
        self._refuse_newer(stored or b"")
        if found := checked.decode(stored, _Identity):
            return found.log_id
        raise StoreError(
            f"The store at {self.path} has lost its log id: {self.identity.name} is missing or "
            "damaged. Restore that file from a backup."
        )

    def mark_as_encrypted(self, log_id: str) -> None:
        with self.lock.held():
            identity = _Identity(_ENCRYPTED_SCHEMA, log_id)
            files.replace(self.identity, [checked.encode(identity)], like=self.identity)

    def _has_events(self) -> bool:
        return bool(files.size_of(self.order) or files.listing(self.streams, ".jsonl"))

    def _refuse_newer(self, identity: bytes) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            schema = msgspec.json.decode(identity, type=_Identity).schema_version
            if SCHEMA_VERSION < schema != _ENCRYPTED_SCHEMA:
                raise NewerFormat(
                    f"The store at {self.path} has schema {schema}, and this release reads "
                    f"schema {SCHEMA_VERSION}. Upgrade Turnledger."
                )

    def set_aside(self, path: Path, offset: int) -> None:
        """Move the end of a file, which no commit vouches for, out of the log."""
        size = files.size_of(path) - offset
        if size <= 0:
            return
        kept = self.keep_copy(path, offset)
        files.cut(path, offset)
        log.warning(
            "torn_write_set_aside",
            detail=f"{path.name} ended in {size} bytes of a write that was never acknowledged. "
            f"They were moved to {kept}.",
        )

    def keep_copy(self, path: Path, offset: int) -> Path:
        files.make_folder(self.aside, like=self.identity)
        kept = self.aside / f"{path.name}.{uuid4().hex[:12]}"
        with path.open("rb") as file:
            file.seek(offset)
            files.replace(kept, iter(partial(file.read, _CHUNK), b""), like=self.identity)
        return kept

    def remove_copies(self, names: set[str]) -> None:
        """Remove whatever was set aside from these files, or left by a rewrite of them.

        The torn first commit of a stream that never began goes too, as no erasure could name it.
        """
        for name in names:
            files.remove(files.draft_of(self.streams / name))
        for kept in files.listing(self.aside):
            stem, is_ours, _ = kept.name.partition(".jsonl.")
            name = f"{stem}.jsonl"
            is_orphan = name != self.order.name and not (self.streams / name).exists()
            if is_ours and (name in names or is_orphan):
                files.remove(kept)

    def broken_order(self, fault: str) -> StoreError:
        url = shlex.quote(f"jsonl:///{quote(str(self.path))}")
        return StoreError(
            f"The order file of the store at {self.path} {fault}. The sessions' own files are "
            "untouched. Rebuild it from them:\n"
            f"  turnledger --store {url} rebuild --order"
        )

    @contextmanager
    def failing_as(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            way_out = "Check the path, its permissions and the disk, or restore a backup."
            raise StoreError(
                f"The store at {self.path} could not be {doing}: {error.strerror}. "
                + ("The disk is full. Free some space and try again." if full else way_out),
                retryable=full,
            ) from None
