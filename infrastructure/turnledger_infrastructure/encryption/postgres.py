"""A keyring in a PostgreSQL schema."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qs

from turnledger_domain.errors import KeyringError, StoreError
from turnledger_infrastructure.encryption.database import TABLES, Execute, KeyDatabase
from turnledger_infrastructure.stores.postgres.database import Database, Driver, execute
from turnledger_infrastructure.stores.postgres.transactions import milliseconds

T = TypeVar("T")

_SETTINGS = """
    SELECT set_config('lock_timeout', ?, true),
           set_config('idle_in_transaction_session_timeout', ?, true),
           CASE WHEN current_setting('synchronous_commit') = 'off'
                THEN set_config('synchronous_commit', 'on', true) END
"""
_LOCK = "SELECT pg_advisory_xact_lock{}(hashtextextended('turnledger keyring ' || ?, 0))::text"
_HAS_SCHEMA = "SELECT true FROM pg_namespace WHERE nspname = ?"
_HAS_TABLE = """
    SELECT true FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE nspname = ? AND relname = ?
"""
_HAS_LOG = "SELECT true FROM pg_class WHERE relname = 'turnledger_log'"
# The planner's samples would keep keys after they were destroyed.
_UNSAMPLED = """
    ALTER TABLE {}.turnledger_keyring_keys
    ALTER wrapped SET STATISTICS 0, ALTER next_wrapped SET STATISTICS 0
"""


class PostgresKeys(KeyDatabase):
    def __init__(self, url: str) -> None:
        base, _, options = url.partition("?")  # An option that the URL gives comes later, and wins.
        self._database = Database.at(f"{base}?schema=turnledger_keys&{options}", {})
        self._schema = self._database.settings.schema
        self._names_its_schema = "schema" in parse_qs(options)

    def __str__(self) -> str:
        return str(self._database)

    def has(self, table: str) -> bool:
        return bool(self.fetch(_HAS_TABLE, self._schema, table))

    def is_dumped_with_a_log(self) -> bool:
        return not self._names_its_schema and bool(self.fetch(_HAS_LOG))

    def create(self, fill: Callable[[Execute], object]) -> bool:
        def create(execute: Execute) -> bool:
            if execute(_HAS_TABLE, self._schema, "turnledger_keyring"):
                return False
            if not execute(_HAS_SCHEMA, self._schema):
                execute("CREATE SCHEMA {}")
            for statement in (*TABLES, _UNSAMPLED):
                execute(statement)
            fill(execute)
            return True

        return self.transact(create, alone=True)

    def fetch(self, statement: str, /, *parameters: object) -> list[Any]:
        return self._run(lambda driver: self._execute(driver, statement, *parameters))

    def transact(self, work: Callable[[Execute], T], *, alone: bool = False) -> T:
        settings = self._database.settings
        timeouts = milliseconds(settings.lock_timeout), milliseconds(settings.idle_timeout)

        def run(driver: Driver) -> T:
            """A connection that is left in its transaction is thrown away, which rolls it back."""
            execute = partial(self._execute, driver)
            execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            execute(_SETTINGS, *timeouts)
            execute(_LOCK.format("" if alone else "_shared"), self._schema)
            result = work(execute)
            execute("COMMIT")
            return result

        return self._run(run)

    def scrub(self) -> None:
        self.fetch("VACUUM (SKIP_LOCKED, TRUNCATE false) {}.turnledger_keyring_keys")

    def close(self) -> None:
        self._database.close()

    def _execute(self, driver: Driver, statement: str, *parameters: object) -> list[Any]:
        return execute(driver, self._database.sql(statement.replace("?", "%s")), parameters)

    def _run(self, work: Callable[[Driver], T]) -> T:
        try:
            return self._database.run(work, "used")
        except StoreError as error:
            text, retryable = str(error).replace("The store", "The keyring", 1), error.retryable
        raise KeyringError(text, retryable=retryable)
