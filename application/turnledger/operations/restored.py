"""Makes a restored backup of an encrypted log catch up with the erasures in its keyring.

Without their keys, sessions that were erased whole are unreadable from the start. This ends them,
and removes what other keys still open: single messages, and what other sessions quoted.
A keyring that was restored catches up with the log in turn.
"""

import threading
import time
from collections import defaultdict
from contextvars import ContextVar

from turnledger.core import eraser
from turnledger.core.eraser import Targets
from turnledger.core.scope import Scope
from turnledger_domain.erasure import ErasureBegun
from turnledger_domain.errors import InvalidArgument, KeyringError, LedgerError, StoreError
from turnledger_domain.runs import to_runs
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.encryption.store import EncryptedStore
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.logs import log
from turnledger_infrastructure.record.erasures import has_ended

REPLICA_SECONDS, WAITING_SECONDS = 2.0, 5.0

_REASON = "It was erased after this backup was made."

_is_catching_up = ContextVar("is_catching_up", default=False)


def on_open(scope: Scope) -> None:
    if not isinstance(store := scope.log.store, EncryptedStore):
        return
    _catch_up(scope, store)
    try:
        store.remind_keyring()
    except StoreError as error:  # A reader that may not write must still be able to open it.
        detail = f"The keyring may hold keys of sessions that have been erased. {error}"
        log.warning("erasure_unfinished", detail=detail)
    store.when_set_back = _WhileOpen(scope, store)
    store.head(ERASURES.name)  # From here on, it notices if the journal is set back.


class _WhileOpen:
    """For a failover, or a restore in place, that a process lives through.

    Whoever notices may hold a view's lock, which erasing needs. So another thread erases, and the
    wait for it has an end.
    """

    def __init__(self, scope: Scope, store: EncryptedStore) -> None:
        self._scope, self._store, self._lock = scope, store, ForkSafeLock()
        self._thread: threading.Thread | None = None

    def __call__(self) -> bool:
        if _is_catching_up.get():
            return False
        with self._lock:
            if self._has_caught_up():
                return True
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._run, name="turnledger-restored", daemon=True
                )
                self._thread.start()
            thread = self._thread
        thread.join(WAITING_SECONDS)
        if self._has_caught_up():
            return True
        raise StoreError(
            "This store has been set back to before erasures that its keyring has recorded, and "
            "has not yet repeated them. Try again.",
            retryable=True,
        )

    def _has_caught_up(self) -> bool:
        return self._store.has_caught_up(self._store.keys.standing())

    def _run(self) -> None:
        try:
            _catch_up(self._scope, self._store)
        except LedgerError as error:
            log.warning("erasure_unfinished", detail=str(error))


def _catch_up(scope: Scope, store: EncryptedStore) -> None:
    """It can be killed and repeated. A store that cannot catch up is not served."""
    token = _is_catching_up.set(True)
    try:
        done = set[str]()
        while not store.has_caught_up(seen := store.keys.standing()):
            if not _erase_again(scope, store, done):
                eraser.fence(scope)  # No other backup has this event.
                store.keys.record(seen, store.journal_head(), (), ())
    except KeyringError:
        raise
    except StoreError as error:
        # A replica cannot be written to, and may be only a moment behind.
        deadline = time.monotonic() + REPLICA_SECONDS
        while not store.has_caught_up(store.keys.standing()):
            if time.monotonic() > deadline:
                raise StoreError(
                    "This store lacks erasures that its keyring has recorded, and could not repeat "
                    "them. If it is a backup, open it once where it can be written. If it is a "
                    f"replica, wait for it. {error}",
                    retryable=True,
                ) from None
            time.sleep(0.05)
    finally:
        _is_catching_up.reset(token)


def write_off(scope: Scope, *, dry_run: bool) -> list[str]:
    """Erase each stream, of any tenant, whose key has been lost. Return their names."""
    if not isinstance(store := scope.log.store, EncryptedStore):
        raise InvalidArgument("This store is not encrypted, so it has no keys to lose.")
    eraser.require_erasable(scope)
    lost = store.write_off(dry_run=dry_run)
    _catch_up(scope, store)
    if not dry_run:
        store.remind_keyring(of_all=True)
    return lost


def _erase_again(scope: Scope, store: EncryptedStore, done: set[str]) -> bool:
    """Return whether there was anything to erase."""
    eraser.finish(scope)
    due = defaultdict[tuple[bool, str], Targets](lambda: Targets(store))
    for erased in store.keys.erasures():
        if (stream := StreamId.parse(erased.stream)) is None or repr(erased) in done:
            continue
        done.add(repr(erased))
        if not erased.whole:
            due[erased.quiet, stream.tenant].add(
                stream, to_runs(store.versions_of(erased, held=True))
            )
        elif not scope.last_version(stream):
            # It began after the backup was made. A retry or an import must still find that it went.
            ending = ContentErased((), whole=True, keys=dict.fromkeys(erased.keys, 0))
            scope.log.writer.write_regardless(stream, None, ending, scope.now(), None)
        elif not has_ended(store, stream) and store.versions_of(erased):
            due[False, stream.tenant].add(stream, (), whole=True)
    for (quiet, _), targets in sorted(due.items()):
        if targets:
            searched = scope.log.feed.last_position() if quiet else targets.first_position() - 1
            # A preservation that the backup shows in force had been released by then.
            begun = ErasureBegun(targets.listed(), searched, _REASON, quiet)
            eraser.begin(scope, begun, Targets(store))
    return any(due.values())
