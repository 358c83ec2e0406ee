"""Opens the views that a `views=` URL names."""

from turnledger_domain.errors import InvalidArgument
from turnledger_infrastructure.urls import path_in
from turnledger_infrastructure.views.base import Views
from turnledger_infrastructure.views.sqlite import SqliteViews

_POSTGRES = ("postgresql://", "postgresql+psycopg://", "postgres://")


def open_views(url: object) -> Views:
    if url == "memory://":
        return SqliteViews(None)
    if isinstance(url, str) and url.startswith("sqlite://"):
        return SqliteViews(path_in(url), ours=False)
    if isinstance(url, str) and url.startswith(_POSTGRES):
        # psycopg is an extra, and slow to import.
        from turnledger_infrastructure.postgres.database import Database
        from turnledger_infrastructure.views.postgres import PostgresViews

        return PostgresViews(Database.at(url, {}))
    raise InvalidArgument(
        "Views go in a sqlite:///file, a postgresql://host/database or memory://."
    )
