"""The keyring: where keys are kept, how it is made, and how its master key is changed."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from turnledger_domain.errors import InvalidArgument, KeyringError, NewerFormat
from turnledger_infrastructure.encryption.ciphers import KEY_BYTES, require_extra
from turnledger_infrastructure.encryption.database import VERSION, Execute, KeyDatabase, SqliteKeys
from turnledger_infrastructure.encryption.masters import Master, MasterKey, Masters, Wrapped
from turnledger_infrastructure.stores.urls import POSTGRES, absolute_url, path_in

_BATCH = 500

_STATE = "SELECT wrapped, proof, next_wrapped, next_proof FROM {}.turnledger_keyring"
_NOT_REWRAPPED = f"""
    SELECT log, stream, wrapped, proof FROM {{}}.turnledger_keyring_keys
    WHERE (log, stream) > (?, ?) AND next_wrapped IS NULL ORDER BY log, stream LIMIT {_BATCH}
"""
# An update cannot bring back a key that has been destroyed since it was read.
_REWRAP = """
    UPDATE {}.turnledger_keyring_keys SET next_wrapped = ?
    WHERE log = ? AND stream = ? AND wrapped = ?
"""


class Keyring:
    """The keys of encrypted stores, in a SQLite file or a PostgreSQL schema of their own.

    `master` wraps them. It is 32 bytes or a `KeyService`. Around a rotation, give a list of the new
    one and the old. A keyring holds no connection, so ledgers and threads can share it.
    """

    def __init__(self, url: str, *, master: Master | Sequence[Master]) -> None:
        require_extra()
        given = master if isinstance(master, list | tuple) and master else [master]
        self._masters = Masters([MasterKey(each) for each in given])
        if not isinstance(url, str) or not url.startswith(("sqlite://", *POSTGRES)):
            raise InvalidArgument("A keyring is a sqlite:///file or a postgresql://host/database.")
        self._url = absolute_url(url)
        with closing(self._database()) as database:
            self._place = str(database)

    def __repr__(self) -> str:
        return f"<Keyring at {self._place}>"

    def create(self) -> bool:
        """Make it, as a ledger does for a new store. Return False if it was there already."""
        with closing(self._database()) as database:
            if not database.has("turnledger_keyring"):
                require_own_database(database)
            return self._create(database)

    def rotate(self, master: Master) -> int:
        """Wrap every key in this new master key, and return how many there are.

        It changes no event. The old master is in force until the last commit, and the new one from
        then on. If it is killed, run it again with both.
        """
        new = MasterKey(master)
        self._masters.all.append(new)
        with closing(self._database()) as database:
            self._require(database)
            _Rotation(database, self._masters, new).run()
            database.scrub()
            return int(database.fetch("SELECT count(*) FROM {}.turnledger_keyring_keys")[0][0])

    def _database(self) -> KeyDatabase:
        if self._url.startswith("sqlite://"):
            return SqliteKeys(path_in(self._url))
        # psycopg is an extra, and slow to import.
        from turnledger_infrastructure.encryption.postgres import PostgresKeys

        return PostgresKeys(self._url)

    def _create(self, database: KeyDatabase) -> bool:
        if database.has("turnledger_keyring"):
            return False
        if database.has("turnledger_log") or database.has("turnledger_view_runner_v1_positions"):
            raise InvalidArgument(
                f"{database} holds a log or its views. Give the keyring its own file or schema."
            )
        sample = _sample(self._masters.all[0])
        start = "INSERT INTO {}.turnledger_keyring (version, wrapped, proof) VALUES (?, ?, ?)"
        return database.create(lambda execute: execute(start, VERSION, *sample))

    def _require(self, database: KeyDatabase) -> None:
        found = database.has("turnledger_keyring")
        if not (rows := found and database.fetch("SELECT version FROM {}.turnledger_keyring")):
            raise KeyringError(
                f"There is no keyring at {database}. Check its URL, or restore it from a backup."
            )
        if rows[0][0] != VERSION:
            raise NewerFormat(
                f"The keyring at {database} is a later release's. Upgrade Turnledger."
            )


def _sample(master: MasterKey) -> Wrapped:
    """It is unwrapped once, so that no key is ever entrusted to a master that cannot."""
    sample = master.wrap(os.urandom(KEY_BYTES), "", "")
    if master.unwrap(sample, "", "") is None:
        raise KeyringError("The key service's unwrap() does not undo its wrap(). Correct it.")
    return sample


def require_own_database(database: KeyDatabase) -> None:
    if database.is_dumped_with_a_log():
        raise InvalidArgument(
            f"The keyring at {database} would share a database with a log. A dump of that holds "
            "the keys too, and restoring it undoes erasures. Give the keyring its own database. "
            "If your backups leave its schema out, name that in its URL, as in ?schema=keys."
        )


def damaged_key(database: KeyDatabase, stream: str) -> KeyringError:
    return KeyringError(
        f"The key of {stream} is damaged in the keyring at {database}. Restore that row from a "
        "backup of the keyring."
    )


class _Rotation:
    """Keys are rewrapped beside the old ones, in batches, while sessions are made and erased."""

    def __init__(self, database: KeyDatabase, masters: Masters, new: MasterKey) -> None:
        self._database, self._new = database, new
        [row] = database.fetch(_STATE)
        self._current, begun = Wrapped(*row[:2]), row[2] and Wrapped(*row[2:])
        self._old = masters.of(self._current, database)
        self._next = begun if begun and self._is_new(begun) else _sample(new)

    def _is_new(self, sample: Wrapped) -> bool:
        try:
            return self._new.unwrap(sample, "", "") is not None
        except KeyringError:
            return False

    def run(self) -> None:
        if self._is_new(self._current):
            return
        self._database.transact(self._begin, alone=True)
        after = "", ""
        while rows := self._database.fetch(_NOT_REWRAPPED, *after):
            rewrapped, after = self._rewrapped(rows), rows[-1][:2]
            self._database.transact(lambda execute, rows=rewrapped: self._save(execute, rows))  # type: ignore[misc]
        self._database.transact(self._switch, alone=True)

    def _begin(self, execute: Execute) -> None:
        [row] = execute(_STATE)
        if row[:2] != self._current:
            raise self._overtaken()
        if row[2:] != self._next:  # What a rotation to another key has left is of no use.
            execute(
                "UPDATE {}.turnledger_keyring_keys SET next_wrapped = NULL"
                " WHERE next_wrapped IS NOT NULL"
            )
            execute(
                "UPDATE {}.turnledger_keyring SET next_wrapped = ?, next_proof = ?", *self._next
            )

    def _rewrapped(self, rows: Sequence[Any]) -> list[tuple[object, ...]]:
        found: list[tuple[object, ...]] = []
        for log, stream, wrapped, proof in rows:
            if (secret := self._old.unwrap(Wrapped(wrapped, proof), log, stream)) is None:
                is_ours = self._database.fetch(_STATE)[0][:2] == self._current
                raise damaged_key(self._database, stream) if is_ours else self._overtaken()
            found.append((self._new.wrap(secret, log, stream).key, log, stream, wrapped))
        return found

    def _save(self, execute: Execute, rewrapped: Sequence[tuple[object, ...]]) -> None:
        if execute(_STATE) != [(*self._current, *self._next)]:
            raise self._overtaken()
        for values in rewrapped:
            execute(_REWRAP, *values)

    def _switch(self, execute: Execute) -> None:
        if execute(_STATE) == [(*self._next, None, None)]:  # Its commit's answer was lost.
            return
        self._save(execute, ())
        while made_meanwhile := execute(_NOT_REWRAPPED, "", ""):
            self._save(execute, self._rewrapped(made_meanwhile))
        execute("UPDATE {}.turnledger_keyring_keys SET wrapped = next_wrapped, next_wrapped = NULL")
        execute(
            "UPDATE {}.turnledger_keyring SET wrapped = next_wrapped, proof = next_proof,"
            " next_wrapped = NULL, next_proof = NULL"
        )

    def _overtaken(self) -> KeyringError:
        return KeyringError(
            f"Another rotation of the keyring at {self._database} has taken over. Let it finish."
        )
