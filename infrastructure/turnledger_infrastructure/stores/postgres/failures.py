"""Says what went wrong, without the parts of a driver's error that quote a row or a password.

Raise these outside the `except` block: even `from None` keeps the driver's error as `__context__`.
"""

import re

import psycopg
from sqlalchemy import exc

from turnledger_domain.errors import StoreError

DRIVER_ERRORS = (psycopg.Error, exc.DBAPIError, exc.TimeoutError)

LOCK_TIMEOUT = "55P03"
NO_PRIVILEGE = "42501"
READ_ONLY = "25006"

_MISSING = ("3F000", "42P01", "42883")
# Connection lost, transaction rolled back, resources short, and operator intervention.
_PASSING = ("08", "40", "53", "57", "25P03", LOCK_TIMEOUT)
# libpq gives no SQLSTATE for a connection that the server refuses.
_REFUSED = re.compile(r"authentication|password|pg_hba|does not exist|no such|invalid|denied")
_NO_DATABASE = re.compile(r'database ".*" does not exist|no such database')


def sqlstate(error: BaseException) -> str:
    return getattr(_cause(error), "sqlstate", None) or ""


def is_disconnection(error: BaseException) -> bool:
    if state := sqlstate(error):
        return state.startswith(("08", "57P", "25P03"))
    return isinstance(_cause(error), psycopg.OperationalError)


def is_missing_database(error: BaseException) -> bool:
    return bool(_NO_DATABASE.search(reason(error)))


def is_passing(error: BaseException) -> bool:
    if state := sqlstate(error):
        return state.startswith(_PASSING)
    if is_disconnection(error):
        return not _REFUSED.search(reason(error))
    return isinstance(_cause(error), exc.TimeoutError)


def reason(error: BaseException) -> str:
    if isinstance(_cause(error), exc.TimeoutError):
        return "every connection in the pool stayed busy"
    if sqlstate(error).startswith("22"):
        return f"the server refused a value (SQLSTATE {sqlstate(error)})"
    # The lines after the first give the detail and the context, which quote rows.
    return str(_cause(error)).partition("\n")[0].rstrip(".")


def failure(subject: str, error: BaseException) -> StoreError:
    """`subject` is the start of the message, such as "The store at … could not be read"."""
    return StoreError(f"{subject}: {reason(error)}. {_way_out(error)}", retryable=is_passing(error))


def _way_out(error: BaseException) -> str:
    state = sqlstate(error)
    if state == NO_PRIVILEGE or state in _MISSING:
        return "Run `turnledger migrate` as a role that may create tables, and check the grants."
    if state == LOCK_TIMEOUT:
        return "Another client is holding it. Try again, or raise lock_timeout."
    if state == "25P03":
        return "Try again, or raise idle_timeout."
    if isinstance(_cause(error), exc.TimeoutError):
        return "Try again, or raise pool_size."
    return "Check the server, and try again." if is_passing(error) else "Check the URL and server."


def _cause(error: BaseException) -> BaseException:
    return getattr(error, "orig", None) or error
