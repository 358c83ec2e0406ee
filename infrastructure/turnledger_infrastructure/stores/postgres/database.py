"""A schema on a server, and the connections to it.

Nothing is kept in a server session, be it a setting, a lock or a prepared statement, so PgBouncer
may hand each transaction to a different one.
"""

import copy
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Self, TypeAlias, TypedDict, TypeVar
from urllib.parse import parse_qsl

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import tuple_row
from sqlalchemy import Engine, PoolProxiedConnection, create_engine, event
from sqlalchemy.exc import DisconnectionError

from turnledger_domain.errors import InvalidArgument, closed
from turnledger_infrastructure import forks
from turnledger_infrastructure.stores.postgres import failures

T = TypeVar("T")

_Seconds = Annotated[float, msgspec.Meta(ge=0.001, le=86_400)]
_URL = re.compile(
    r"postgres(?:ql)?(?:\+psycopg)?://(?P<place>(?:[^@/?]*@)?[^@?]*)(?:\?(?P<query>[^@]*))?"
)
_LONGEST_NAME = 63

# Without these, a call to a server that has vanished from the network waits for hours.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "turnledger",
}

_DIALECT = "postgresql+psycopg://"
_POOL_OPTIONS = {"pool_size", "max_overflow", "pool_timeout", "pool_recycle", "connect_timeout"}


class Options(TypedDict, total=False):
    schema: str
    migrate: bool
    lock_timeout: float
    idle_timeout: float
    reconnect_timeout: float
    pool_size: int
    max_overflow: int
    pool_timeout: float
    pool_recycle: float
    connect_timeout: int


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The options of a URL, with times in seconds. docs/postgresql.md says what each one means."""

    schema: str = "turnledger"
    migrate: bool = True
    lock_timeout: _Seconds = 30
    idle_timeout: _Seconds = 10
    reconnect_timeout: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 10
    pool_size: Annotated[int, msgspec.Meta(ge=1)] = 5
    max_overflow: Annotated[int, msgspec.Meta(ge=0)] = 10
    pool_timeout: _Seconds = 30
    pool_recycle: _Seconds = 3600
    connect_timeout: Annotated[int, msgspec.Meta(ge=1, le=86_400)] | None = None

    def __post_init__(self) -> None:
        name = self.schema
        # The server would cut a longer name short, so two names could mean one schema.
        if not 0 < len(name.encode()) <= _LONGEST_NAME or "\0" in name:
            raise ValueError(f"A schema's name has 1 to {_LONGEST_NAME} bytes, and no NUL")
        if name.startswith("pg_") or name == "$user":
            raise ValueError("PostgreSQL keeps that schema name for itself")


def checked_settings(options: Mapping[str, object]) -> Settings:
    try:
        return msgspec.convert(options, Settings, strict=False)
    except ValueError as error:
        raise InvalidArgument(f"A PostgreSQL option cannot be used. {error}.") from None


def parse_url(url: str, options: Mapping[str, object]) -> tuple[Settings, dict[str, Any]]:
    """Our settings, in which `options` outrank the URL, and the parameters for libpq."""
    found, parameters = _URL.fullmatch(url), None
    if found and "\0" not in url and "%00" not in found["place"]:
        with suppress(psycopg.Error, UnicodeError):
            parameters = conninfo_to_dict(f"postgresql://{found['place']}")
    # With the host left out, `user:password` would be taken for a host and a port.
    if not found or parameters is None or re.search(r"[^\d,]", str(parameters.get("port", ""))):
        raise InvalidArgument(
            "That is not a PostgreSQL URL. Use postgresql://user:password@host:port/database, "
            "with any @, /, ? or % inside a part written as %40, %2F, %3F or %25."
        )
    query = dict(parse_qsl(found["query"] or "", keep_blank_values=True))
    # A mistyped separator leaves the password inside a part that errors are free to quote.
    parts = [parameters.get("dbname"), *(v for k, v in query.items() if "password" not in k)]
    if any("password=" in str(part).lower() for part in parts):
        raise InvalidArgument(
            "The PostgreSQL URL has a password inside another part. Put ? before the first option, "
            "and & between options."
        )
    ours = {name: query.pop(name) for name in Settings.__struct_fields__ if name in query}
    _require_known(query)
    settings = checked_settings({**ours, **options})
    if settings.connect_timeout:
        parameters["connect_timeout"] = settings.connect_timeout
    return settings, {**_CONNECTION_DEFAULTS, **parameters, **query, "client_encoding": "UTF8"}


def _require_known(query: Mapping[str, str]) -> None:
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    if unknown := sorted(query.keys() - known):
        # What follows an unescaped & in a password looks like an option.
        named = "" if any("password" in name for name in query) else f" ({', '.join(unknown)})"
        raise InvalidArgument(
            f"The PostgreSQL URL has an unknown option{named}. Use libpq's connection "
            f"parameters, or {', '.join(Settings.__struct_fields__)}."
        )


Driver: TypeAlias = psycopg.Connection[Any]


class Database(forks.Resource):
    def __init__(self, engine: Engine, settings: Settings, place: str, *, ours: bool) -> None:
        self.settings = settings
        self.quoted_schema = '"{}"'.format(settings.schema.replace('"', '""'))
        self._engine, self._place, self._ours = engine, place, ours
        self._closed = False
        forks.watch(self)

    @classmethod
    def at(cls, target: str | Engine, options: Mapping[str, object]) -> Self:
        """Nothing connects until it is used."""
        if not isinstance(target, str):
            return cls._borrowing(target, options)
        settings, parameters = parse_url(target, options)
        engine = create_engine(
            _DIALECT,
            # Passed this way, the password is in no URL that a repr or a log could show.
            creator=lambda: psycopg.connect(**parameters, autocommit=True, prepare_threshold=None),
            isolation_level="AUTOCOMMIT",
            use_native_hstore=False,
            pool_size=settings.pool_size,
            max_overflow=settings.max_overflow,
            pool_timeout=settings.pool_timeout,
            pool_recycle=settings.pool_recycle,
        )
        place = _place(*map(parameters.get, ("host", "port", "dbname")))
        return cls(engine, settings, place, ours=True)

    @classmethod
    def _borrowing(cls, engine: Engine, options: Mapping[str, object]) -> Self:
        if not isinstance(engine, Engine) or engine.driver != "psycopg" or engine.dialect.is_async:
            raise InvalidArgument(f"Give a URL, or a synchronous engine made from {_DIALECT}.")
        if misplaced := sorted(_POOL_OPTIONS & options.keys()):
            raise InvalidArgument(f"Set {', '.join(misplaced)} on your own engine.")
        url = engine.url
        place = _place(url.host, url.port, url.database)
        return cls(engine, checked_settings(options), place, ours=False)

    def __str__(self) -> str:
        return f"{self._place} (schema {self.settings.schema})"

    def sql(self, template: str) -> str:
        """A statement for `execute`, with the schema in place of each `{}`."""
        return template.replace("{}", self.quoted_schema.replace("%", "%%"))

    def transactional_engine(self) -> Engine:
        """A new engine, for the caller to dispose of, with an empty pool made like the first.

        With a pool of their own, views never keep an append waiting for a connection.
        """
        engine = create_engine(
            _DIALECT,
            pool=self._engine.pool.recreate(),
            isolation_level="READ COMMITTED",
            use_native_hstore=False,
            hide_parameters=True,
            logging_name="turnledger",
        )

        logging.getLogger("sqlalchemy.engine.Engine.turnledger").addFilter(_quotes_no_rows)

        @event.listens_for(engine, "checkout")
        def make_ready(driver: Driver, *_: object) -> None:
            if _has_hung_up(driver):
                raise DisconnectionError
            driver.prepare_threshold = None

        return engine

    @contextmanager
    def connection(self) -> Iterator[Driver]:
        """A driver's connection on which each statement commits by itself."""
        if self._closed:
            raise closed()
        with forks.busy:
            pooled, driver = self._checked_out()
            autocommit = driver.autocommit
            try:
                if not autocommit:
                    driver.autocommit = True
                yield driver
            finally:
                if driver.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                    pooled.invalidate()
                else:
                    if not autocommit:
                        driver.autocommit = False
                    pooled.close()

    def _checked_out(self) -> tuple[PoolProxiedConnection, Driver]:
        while True:
            pooled = self._engine.raw_connection()
            driver: Any = pooled.driver_connection
            if not _has_hung_up(driver):
                return pooled, driver
            pooled.invalidate()

    def run(self, work: Callable[[Driver], T], doing: str) -> T:
        """Run work that is safe to repeat, again on a new connection each time that one is lost."""
        deadline, pause = None, 0.01
        while True:
            try:
                with self.connection() as driver:
                    return work(driver)
            except failures.DRIVER_ERRORS as error:
                failure = failures.failure(f"The store at {self} could not be {doing}", error)
                lost = failures.is_disconnection(error) and failure.retryable
            deadline = deadline or time.monotonic() + self.settings.reconnect_timeout
            if not lost or time.monotonic() >= deadline:
                raise failure
            time.sleep(pause)
            pause = min(pause * 2, 0.5)

    def close(self) -> None:
        self._closed = True
        with forks.busy:
            if self._ours:
                self._engine.dispose()

    def after_fork(self) -> None:
        """The sockets are the parent's. A borrowed engine is left as it is, for its owner."""
        forks.abandon(self._engine)
        self._engine, self._ours = copy.copy(self._engine), True
        self._engine.pool = self._engine.pool.recreate()


def execute(driver: Driver, statement: str, parameters: Sequence[object] = ()) -> list[Any]:
    """Going through Core would double the cost of an append."""
    with psycopg.Cursor(driver, row_factory=tuple_row) as cursor:
        cursor.execute(statement, parameters, prepare=False, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []


def _has_hung_up(driver: Driver) -> bool:
    """A ping that costs no round trip. The first read may take only the server's farewell."""
    with suppress(psycopg.OperationalError):
        driver.pgconn.consume_input()
        driver.pgconn.consume_input()
    return driver.closed


def _quotes_no_rows(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG


def _place(host: object, port: object, database: object) -> str:
    return f"postgresql://{host or ''}{f':{port}' if port else ''}/{database or ''}"
