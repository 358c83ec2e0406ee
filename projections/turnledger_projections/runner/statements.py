"""SQL that was compiled for one ledger's views, kept for the other ledgers of the process."""

from typing import Any

from sqlalchemy import Connection, Dialect

_MOST = 1_000

_compiled: dict[object, dict[object, Any]] = {}


class _Cache(dict[Any, Any]):
    """SQLAlchemy puts the engine's own dialect object in each key, and it is left out here."""

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(_for_any_engine(key), default)

    def __setitem__(self, key: Any, compiled: Any) -> None:
        if len(self) >= _MOST:
            self.clear()
        super().__setitem__(_for_any_engine(key), compiled)


def _for_any_engine(key: tuple[object, ...]) -> tuple[object, ...]:
    return tuple([part for part in key if not isinstance(part, Dialect)])


def shared_by(connection: Connection) -> dict[object, Any]:
    """Never for an encrypted store: a compiled statement keeps the cipher of its first dialect."""
    kind = type(connection.dialect), connection.dialect.server_version_info
    return _compiled.get(kind) or _compiled.setdefault(kind, _Cache())
