"""Opens the views that a `views=` URL names."""

from turnledger_domain.errors import InvalidArgument
from turnledger_infrastructure.urls import path_in
from turnledger_infrastructure.views.base import Views
from turnledger_infrastructure.views.sqlite import SqliteViews


def open_views(url: object) -> Views:
    if url == "memory://":
        return SqliteViews(None)
    if isinstance(url, str) and url.startswith("sqlite://"):
        return SqliteViews(path_in(url), ours=False)
    raise InvalidArgument("Views go in a sqlite:///file or in memory://.")
