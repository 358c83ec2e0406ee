"""The ways in to the viewer. Each imports the web stack only when it is called."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import turnledger  # `Ledger` imports this module, so it is named only when a hint is read.


def create_viewer(
    ledger: turnledger.Ledger, *, token: str | None = None, hosts: Iterable[str] | None = None
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """A read-only ASGI application that shows what `ledger` can see. It needs the `web` extra.

    Give the `token` that visitors must have, or else the `hosts` of an application that does its
    own authentication. It never closes the ledger.
    """
    from turnledger.web.app import build

    return build(ledger, token, hosts)


def html(ledger: turnledger.Ledger, id: str) -> str:
    from turnledger.web.standalone import page

    return page(ledger, id)
