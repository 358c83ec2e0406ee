"""URLs that name a file or a folder, read as SQLAlchemy reads them."""

import os
from pathlib import Path
from urllib.parse import unquote

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from turnledger_domain.errors import InvalidArgument

EXAMPLES = (
    "sqlite:///relative.db, sqlite:////absolute/path.db, jsonl:///folder, "
    "postgresql://host/database or memory://"
)
POSTGRES = ("postgresql://", "postgresql+psycopg://", "postgres://")


def path_in(url: str) -> Path:
    """Errors never repeat the URL, which may hold a password."""
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise InvalidArgument(f"That is not a store URL. Use {EXAMPLES}.") from None
    if parsed.host or parsed.username or parsed.query:
        raise InvalidArgument(f"This store takes no host or options. Use {EXAMPLES}.")
    # SQLAlchemy 2.1 decodes `parsed.database` and 2.0 does not, yet both must open the same file.
    name = unquote(url.partition(":///")[2].partition("?")[0])
    if not name or name == ":memory:" or "\0" in name:
        raise InvalidArgument(f"The URL must have a path. Use {EXAMPLES}.")
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path raises on ~stranger)


def absolute_url(url: str) -> str:
    """A URL for the same store or views from any directory. One with no local path is unchanged."""
    scheme, separator, _ = url.partition("://")
    if separator and scheme not in ("sqlite", "jsonl"):
        return url
    path = path_in(url).as_posix()
    return f"{scheme}:///{path.replace('%', '%25').replace('?', '%3F')}"
