"""Store URLs, read as SQLAlchemy reads them."""

from pathlib import Path

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from turnledger_domain.errors import InvalidArgument

_EXAMPLES = "sqlite:///relative.db, sqlite:////absolute/path.db or memory://"


def sqlite_path(url: object) -> Path | None:
    """The file that a URL names, or None for `memory://`. Errors never repeat the URL's secrets."""
    try:
        parsed = make_url(url) if isinstance(url, str) else None
    except (ArgumentError, ValueError):
        parsed = None
    if parsed is None:
        raise InvalidArgument(f"That is not a store URL. Use {_EXAMPLES}.")
    if parsed.drivername not in ("sqlite", "memory"):
        raise InvalidArgument(
            f"There is no store for {parsed.drivername}:// URLs. Use {_EXAMPLES}."
        )
    if parsed.host or parsed.username or parsed.query:
        raise InvalidArgument(f"This store takes no host or options. Use {_EXAMPLES}.")
    if parsed.drivername == "memory" and not parsed.database:
        return None
    name = parsed.database
    if parsed.drivername == "memory" or not name or name == ":memory:" or "\0" in name:
        raise InvalidArgument(f"The URL must name a file, or be memory://. Use {_EXAMPLES}.")
    return Path(name).expanduser().absolute()
