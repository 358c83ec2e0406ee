"""A store of plain text: one event a line, one file a stream. docs/record.md has the layout."""

from turnledger_infrastructure.stores.jsonl.order_repair import rebuild_order
from turnledger_infrastructure.stores.jsonl.store import JsonlStore
from turnledger_infrastructure.stores.urls import path_in

__all__ = ["JsonlStore", "open_url", "rebuild_order"]


def open_url(url: str, *, create: bool) -> JsonlStore:
    return JsonlStore(path_in(url), create=create)
