"""Makes a store of any eventsourcing recorder. What a recorder cannot do is held here alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from threading import Condition
from typing import Any

from eventsourcing.persistence import (
    ApplicationRecorder,
    IntegrityError,
    Notification,
    OperationalError,
    StoredEvent,
)
from eventsourcing.popo import POPORecorder
from eventsourcing.sqlite import SQLiteRecorder

from turnledger_domain.errors import InvalidArgument, StoreError, Unsupported, closed
from turnledger_domain.runs import Runs
from turnledger_infrastructure import forks
from turnledger_infrastructure.record.layout import hash_of, split
from turnledger_infrastructure.stores.base import FIRST, LAST, Advance, Head, Row, Store
from turnledger_infrastructure.stores.sqlite.database import inherited

_PAGE = 500


class RecorderStore(Store, forks.Resource):
    """Wraps an `ApplicationRecorder` that takes text ids and holds no other application's events.

    A recorder keeps no heads, so a stream's last event stands as its head, and a cut tail cannot be
    seen. It cannot erase, and rows read by stream have position 0. It has no log id either: give
    each log its own `log_id` if views outlive the process. `close` is called when the store closes.

    - A change to a stream's last header cannot be seen either. If two processes start the same id
      at once, and one of them as a fork, that session is quarantined.
    - The first listing reads the whole log, and a tenant's reads pass over other tenants' events.
    - If the recorder skips a position, as a PostgreSQL sequence does after a conflict, `verify`
      reports a gap.
    - Views are in memory unless the ledger has `views=`.
    - Only eventsourcing's SQLite and in-memory recorders survive `os.fork()`. Make any other after
      it.
    """

    erases = False

    def __init__(
        self,
        recorder: ApplicationRecorder,
        *,
        log_id: str = "recorder",
        close: Callable[[], object] | None = None,
    ) -> None:
        if not isinstance(recorder, ApplicationRecorder):
            raise InvalidArgument("RecorderStore takes an eventsourcing ApplicationRecorder.")
        if getattr(getattr(recorder, "datastore", None), "originator_id_type", None) == "uuid":
            # It would accept the writes, and then fail to read them back.
            raise InvalidArgument(
                "This recorder takes UUID ids, and stream names are text. "
                'Make its datastore with originator_id_type="text" (ORIGINATOR_ID_TYPE=text).'
            )
        self._recorder, self._log_id, self._close = recorder, log_id, close
        self._closed, self._in_flight, self._idle = False, 0, Condition()
        self._opening, self._listing = forks.ForkSafeLock(), forks.ForkSafeLock()
        self._streams: set[str] = set()
        self._listed_to = 0
        self._can_fork = self._is_inherited = False
        forks.watch(self)

    @property
    def log_id(self) -> str:
        return self._log_id

    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        # Writers that expect the same head want the same version, so the recorder picks one. Only
        # those that start a stream can differ in version, as forks do.
        with self._opening if advance and not advance.expected else nullcontext():
            if advance and self.head(advance.stream) != advance.expected:
                raise IntegrityError("The head has moved.")
            with self._using("written") as recorder:
                return recorder.insert_events(stored_events, **kwargs) or []

    def head(self, stream: str) -> Head | None:
        rows = self.read(stream, FIRST, LAST, 1, desc=True)
        return Head(rows[0][1], hash_of(rows[0][3])) if rows else None

    def streams(self) -> Sequence[str]:
        """The first call reads the whole log, and later ones read what is new."""
        with self._listing:
            while page := self.select_notifications(self._listed_to + 1, _PAGE):
                self._streams.update(str(each.originator_id) for each in page)
                self._listed_to = page[-1].id
            return list(self._streams)

    def read(
        self, stream: str, first: int, last: int, limit: int | None = None, *, desc: bool = False
    ) -> Sequence[Row]:
        # The open bounds do not fit every database's integers.
        gt, lte = None if first <= FIRST else first - 1, None if last >= LAST else last
        with self._using("read") as recorder:
            events = recorder.select_events(stream, gt=gt, lte=lte, desc=desc, limit=limit)
            return [(0, e.originator_version, e.topic, *split(bytes(e.state))) for e in events]

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        with self._using("read") as recorder:
            return recorder.select_notifications(
                start, limit, stop, topics, inclusive_of_start=inclusive_of_start
            )

    def max_notification_id(self) -> int | None:
        with self._using("read") as recorder:
            return recorder.max_notification_id() or None

    def blank(self, stream: str, versions: Runs) -> None:
        raise Unsupported(
            "An eventsourcing recorder cannot change what it has stored, so it cannot erase. "
            "Copy the log to SQLite, JSONL or PostgreSQL, erase there, and delete the original."
        )

    def close(self) -> None:
        # Closing a driver's connection under a thread that is using it can crash the process.
        with self._idle:
            was_closed, self._closed = self._closed, True
            self._idle.wait_for(lambda: not self._in_flight)
        if self._close and not was_closed and not self._is_inherited:
            self._close()

    def before_fork(self) -> None:
        """Of any recorder but these two, we cannot know what a child would share."""
        recorder = self._recorder
        self._can_fork = not self._in_flight and isinstance(recorder, POPORecorder | SQLiteRecorder)
        if self._can_fork and isinstance(recorder, SQLiteRecorder) and not self._closed:
            pool = recorder.datastore.pool
            for _ in range(0 if pool.is_sqlite_memory_mode else pool.num_in_pool):
                connection = pool.get_connection()
                connection.close()
                pool.put_connection(connection)

    def after_fork(self) -> None:
        self._in_flight, self._idle = 0, Condition()
        if not self._can_fork:
            self._is_inherited = True
            forks.abandon(self)

    @contextmanager
    def _using(self, doing: str) -> Iterator[ApplicationRecorder]:
        """A recorder's errors can quote the record, so only their type is passed on."""
        with forks.in_sqlite:
            if self._is_inherited:
                raise inherited(f"the database of a {type(self._recorder).__name__}")
            with self._idle:
                if self._closed:
                    raise closed()
                self._in_flight += 1
            try:
                yield self._recorder
            except IntegrityError:
                raise IntegrityError("The version is taken.") from None
            except Exception as error:
                raise StoreError(
                    f"The store could not be {doing}: {type(self._recorder).__name__} raised "
                    f"{type(error).__name__}. Check its database, and that its table exists.",
                    retryable=isinstance(error, OperationalError),
                ) from None
            finally:
                with self._idle:
                    self._in_flight -= 1
                    self._idle.notify_all()
