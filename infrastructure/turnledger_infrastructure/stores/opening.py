"""Maps a URL to a store or to views: one of ours, or a store that another package registers."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import TypeAlias, cast

from turnledger_domain.errors import InvalidArgument
from turnledger_infrastructure.stores.base import Store
from turnledger_infrastructure.stores.sqlite.views import SqliteViews
from turnledger_infrastructure.stores.urls import EXAMPLES, POSTGRES, path_in
from turnledger_infrastructure.stores.views import Views

ENTRY_POINT_GROUP = "turnledger.stores"

Opener: TypeAlias = Callable[..., Store]
"""Called as `opener(url, create=...)`. Without `create`, a missing store is `StoreNotFound`."""

# Each module has an `open_url`, and is imported only when its scheme is used.
_BUILT_IN = {
    "sqlite": "sqlite.store",
    "memory": "memory",
    "jsonl": "jsonl",
    "postgresql": "postgres.store",
    "postgresql+psycopg": "postgres.store",
    "postgres": "postgres.store",
}


def open_store(url: object, *, create: bool) -> Store:
    found = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*)://", url) if isinstance(url, str) else None
    if found is None:
        raise InvalidArgument(f"That is not a store URL. Use {EXAMPLES}.")
    return _opener(found[1])(url, create=create)


def _opener(scheme: str) -> Opener:
    if scheme in _BUILT_IN:
        return cast(Opener, import_module(f"{__package__}.{_BUILT_IN[scheme]}").open_url)
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=scheme):
        return cast(Opener, entry.load())
    raise InvalidArgument(
        f"There is no store for {scheme}:// URLs. Install a package that adds one, "
        f"or use {EXAMPLES}."
    )


def open_views(url: object) -> Views:
    if url == "memory://":
        return SqliteViews(None)
    if isinstance(url, str) and url.startswith("sqlite://"):
        return SqliteViews(path_in(url), ours=False)
    if isinstance(url, str) and url.startswith(POSTGRES):
        # psycopg is an extra, and slow to import.
        from turnledger_infrastructure.stores.postgres.database import Database
        from turnledger_infrastructure.stores.postgres.views import PostgresViews

        return PostgresViews(Database.at(url, {}))
    raise InvalidArgument(
        "Views go in a sqlite:///file, a postgresql://host/database or memory://."
    )
