"""URLs that name a file or a folder, read as SQLAlchemy reads them."""

import os
from pathlib import Path

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from turnledger_domain.errors import InvalidArgument

EXAMPLES = (
    "sqlite:///relative.db, sqlite:////absolute/path.db, jsonl:///folder, "
    "postgresql://host/database or memory://"
)


def path_in(url: str) -> Path:
    """Errors never repeat the URL, which may hold a password."""
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise InvalidArgument(f"That is not a store URL. Use {EXAMPLES}.") from None
    if parsed.host or parsed.username or parsed.query:
        raise InvalidArgument(f"This store takes no host or options. Use {EXAMPLES}.")
    name = parsed.database
    if not name or name == ":memory:" or "\0" in name:
        raise InvalidArgument(f"The URL must have a path. Use {EXAMPLES}.")
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path raises on ~stranger)
