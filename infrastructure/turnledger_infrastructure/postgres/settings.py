"""The options of a PostgreSQL URL. No error here repeats the URL, which may hold a password."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, TypedDict
from urllib.parse import parse_qsl

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from turnledger_domain.errors import InvalidArgument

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


class Options(TypedDict, total=False):
    schema: str
    lock_timeout: float
    idle_timeout: float
    reconnect_timeout: float
    pool_size: int
    max_overflow: int
    pool_timeout: float
    pool_recycle: float
    connect_timeout: int


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """docs/postgresql.md says what each one means."""

    schema: str = "turnledger"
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
