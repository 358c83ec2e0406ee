"""Views in a PostgreSQL schema. Their pool is made on the first query, never by a commit."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from turnledger_domain.errors import StoreError, closed
from turnledger_infrastructure import forks
from turnledger_infrastructure.stores.postgres import failures
from turnledger_infrastructure.stores.postgres.database import Database
from turnledger_infrastructure.stores.postgres.transactions import guarded_engine
from turnledger_infrastructure.stores.views import Views

# Classes of SQLSTATE: connection, transaction state, authorisation, no database or schema,
# rollback, resources, object in use, operator intervention, system and internal errors.
_SERVER_FAULTS = ("08", "25", "28", "3D", "3F", "40", "53", "55", "57", "58", "XX")


class PostgresViews(Views, forks.Resource):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database
        self._engine: Engine | None = None
        forks.watch(self)

    @contextmanager
    def connect(self, wait: float | None = None) -> Iterator[Connection]:
        with forks.busy:
            with self._lock:
                if self._closed:
                    raise closed()
                engine = self._engine = self._engine or guarded_engine(self._database)
            with engine.connect() as connection:
                yield connection.execution_options(wait=wait)

    @contextmanager
    def glance(self) -> Iterator[Connection]:
        with self.connect() as connection:
            yield connection.execution_options(
                isolation_level="AUTOCOMMIT",
                schema_translate_map={None: self._database.settings.schema},
                alone=True,
            )

    def after_fork(self) -> None:
        if self._engine:
            forks.abandon(self._engine)
        self._engine = None

    def _dispose(self) -> None:
        if self._engine:
            self._engine.dispose()
        self._engine = None

    def recover(self, error: DBAPIError) -> bool:
        return False

    def failure(self, error: DBAPIError) -> StoreError | None:
        state = failures.sqlstate(error)
        at_fault = state.startswith((*_SERVER_FAULTS, failures.NO_PRIVILEGE))
        if not (at_fault or failures.is_disconnection(error) or failures.is_passing(error)):
            return None
        subject = f"The log is unharmed, but the views at {self._database} could not be used"
        return failures.failure(subject, error)

    def scrub(self) -> None:
        """Deleted rows are left to autovacuum. No query or dump can see them."""
