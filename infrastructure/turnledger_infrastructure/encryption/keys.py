"""One log's part of a keyring: a key for each stream, and what has been erased.

A key is either there, or destroyed in the transaction that records its stream's erasure. So a key
that is absent with no such record has been lost, and nothing is taken for erased on that account.
"""

import os
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import msgspec

from turnledger_domain.errors import KeyringError
from turnledger_domain.streams import ERASURES
from turnledger_infrastructure.encryption.ciphers import KEY_BYTES, Key
from turnledger_infrastructure.encryption.database import Execute, KeyDatabase
from turnledger_infrastructure.encryption.keyring import damaged_key
from turnledger_infrastructure.encryption.masters import Masters, Wrapped
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.record.layout import UNREADABLE, hash_of
from turnledger_infrastructure.stores.base import Head

_MOST_CACHED = 10_000
_AT_ONCE = 256

NO_ERASURES, NO_LOG = Head(0, b""), Head(-1, b"")

# One statement, so that a rotation cannot come between a key and the sign of its master.
_KEYS = """
    SELECT keyring.wrapped, keyring.proof, kept.stream, kept.wrapped, kept.proof
    FROM {}.turnledger_keyring AS keyring
    LEFT JOIN {}.turnledger_keyring_keys AS kept ON kept.log = ? AND kept.stream IN (…)
"""
_ADD_KEY = """
    INSERT INTO {}.turnledger_keyring_keys (log, stream, wrapped, proof)
    SELECT log, ?, ?, ? FROM {}.turnledger_keyring_logs, {}.turnledger_keyring AS keyring
    WHERE log = ? AND keyring.wrapped = ? ON CONFLICT DO NOTHING RETURNING stream
"""
_STREAMS = "SELECT stream FROM {}.turnledger_keyring_keys WHERE log = ?"
_ADD_LOG = "INSERT INTO {}.turnledger_keyring_logs VALUES (?, 0, ?, ?) ON CONFLICT DO NOTHING"
_STANDING = """
    SELECT revision, journal_version, journal_hash FROM {}.turnledger_keyring_logs WHERE log = ?
"""
_ADVANCE = """
    UPDATE {}.turnledger_keyring_logs
    SET revision = revision + 1, journal_version = ?, journal_hash = ?
    WHERE log = ? AND revision = ? RETURNING revision
"""
_ERASURES = "SELECT erased FROM {}.turnledger_keyring_erasures WHERE log = ?"
_ADD_ERASURE = """
    INSERT INTO {}.turnledger_keyring_erasures VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING
"""
_ERASED_SINCE = "SELECT stream FROM {}.turnledger_keyring_erasures WHERE log = ? AND revision > ?"
_DESTROY = "DELETE FROM {}.turnledger_keyring_keys WHERE log = ? AND stream = ?"


class Erased(msgspec.Struct, frozen=True, omit_defaults=True):
    """`events` has the start of each erased event's hash, or of a `whole` stream's first few.

    A restored log may have given the same name and versions to other events, which are left alone.
    `keys` and `retired` are those of the stream's end, which cannot be worked out without its key.
    """

    stream: str
    events: dict[int, bytes]
    whole: bool = False
    quiet: bool = False
    keys: tuple[str, ...] = ()
    retired: tuple[str, ...] = ()


class Standing(NamedTuple):
    """A log whose journal has the event `mark` has made, or will finish, every recorded erasure."""

    revision: int
    mark: Head


class Keys:
    def __init__(self, database: KeyDatabase, masters: Masters, log: str) -> None:
        self.database, self._masters, self._log = database, masters, log
        self.cached: dict[str, Key] = {}
        self._lock, self._revision, self._drops = ForkSafeLock(), 0, 0

    def enrol(self) -> None:
        self.database.transact(lambda execute: execute(_ADD_LOG, self._log, *NO_ERASURES))

    def secrets(self, streams: Sequence[str]) -> tuple[Wrapped, dict[str, bytes]]:
        """The sample of the master that is in force, and those of these keys that there are."""
        statement = _KEYS.replace("…", ", ".join("?" * len(streams)))
        rows = self.database.fetch(statement, self._log, *streams)
        if not rows:
            raise not_its_keyring(self.database)
        sample, found = Wrapped(*rows[0][:2]), {}
        master = self._masters.of(sample, self.database)
        for _, _, stream, wrapped, proof in rows:
            if stream is not None:
                if (secret := master.unwrap(Wrapped(wrapped, proof), self._log, stream)) is None:
                    raise damaged_key(self.database, stream)
                found[stream] = secret
        return sample, found

    def load(self, streams: Collection[str]) -> dict[str, Key]:
        """From the keyring, whatever is cached."""
        names, drops, found = list(streams), self._drops, dict[str, Key]()
        for at in range(0, len(names), _AT_ONCE):
            secrets = self.secrets(names[at : at + _AT_ONCE])[1]
            found |= {stream: Key(secret) for stream, secret in secrets.items()}
        self._keep(names, found, drops)
        return found

    def streams(self) -> set[str]:
        """Those that have a key."""
        return {row[0] for row in self.database.fetch(_STREAMS, self._log)}

    def make(self, stream: str, require_new: Callable[[], None]) -> bytes:
        """The stream's key, durable. Of processes that make one at once, all get the first."""
        while True:
            sample, found = self.secrets([stream])
            if stream in found:
                return found[stream]
            require_new()
            secret = os.urandom(KEY_BYTES)
            wrapped = self._masters.of(sample, self.database).wrap(secret, self._log, stream)
            values = stream, *wrapped, self._log, sample.key
            if self.database.transact(lambda execute, row=values: execute(_ADD_KEY, *row)):  # type: ignore[misc]
                return secret
            self.standing()  # It raises if that was for want of this log's row.

    def for_new(self, stream: str, require_new: Callable[[], None]) -> Key:
        drops = self._drops
        key = Key(self.make(stream, require_new))
        self._keep([stream], {stream: key}, drops)
        return key

    def _keep(self, asked: Sequence[str], found: dict[str, Key], drops: int) -> None:
        with self._lock:
            for stream in asked:
                self.cached.pop(stream, None)
            if drops == self._drops:  # Or one of them may have been destroyed since it was read.
                self.cached.update(found)
            while len(self.cached) > _MOST_CACHED:
                del self.cached[next(iter(self.cached))]

    def drop_destroyed(self) -> None:
        """If the keyring cannot say which those are, every key goes."""
        with self._lock:
            self._drops += 1
        if not self.cached:
            return
        try:
            revision = self.standing().revision
            rows = self.database.fetch(_ERASED_SINCE, self._log, self._revision)
            gone = [row[0] for row in rows] if revision >= self._revision else None
        except KeyringError:
            revision, gone = self._revision, None
        with self._lock:
            for stream in list(self.cached) if gone is None else gone:
                self.cached.pop(stream, None)
            self._revision, self._drops = revision, self._drops + 1

    def start(self) -> None:
        """Before any key is cached, so that earlier erasures need never be read."""
        self._revision = self.standing().revision

    def standing(self) -> Standing:
        if not (rows := self.database.fetch(_STANDING, self._log)):
            raise not_its_keyring(self.database)
        return Standing(rows[0][0], Head(*rows[0][1:]))

    def probe(self) -> None:
        """Raise unless this process could fetch a key now."""
        if not self.secrets([ERASURES.name])[1]:
            raise not_its_keyring(self.database)

    def record(
        self, seen: Standing, mark: Head, erased: Sequence[Erased], destroyed: Collection[str]
    ) -> bool:
        """False, with nothing done, if the keyring has recorded something since `seen`."""

        def record(execute: Execute) -> bool:
            if not execute(_ADVANCE, *mark, self._log, seen.revision):
                return False
            for each in erased:
                line = msgspec.json.encode(each)
                digest = hash_of(line)[:16]
                execute(_ADD_ERASURE, self._log, each.stream, digest, seen.revision + 1, line)
            for stream in destroyed:
                execute(_DESTROY, self._log, stream)
            return True

        return self.database.transact(record)

    def erasures(self, stream: str | None = None) -> list[Erased]:
        if stream is None:
            rows = self.database.fetch(f"{_ERASURES} ORDER BY revision", self._log)
        else:
            rows = self.database.fetch(f"{_ERASURES} AND stream = ?", self._log, stream)
        try:
            return [msgspec.json.decode(row[0], type=Erased) for row in rows]
        except (*UNREADABLE, TypeError):
            raise KeyringError(
                f"The keyring at {self.database} has a damaged record of an erasure. Restore it "
                "from a backup."
            ) from None

    def close(self) -> None:
        self.cached.clear()
        self.database.close()


def not_its_keyring(database: KeyDatabase) -> KeyringError:
    return KeyringError(
        f"The keyring at {database} is not the one that this store was encrypted with. Check "
        "both URLs."
    )
