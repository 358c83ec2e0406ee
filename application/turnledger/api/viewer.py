"""The way to the viewer, which can be named without the `web` extra."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from turnledger.api.ledger import Ledger


def create_viewer(
    ledger: Ledger, *, token: str | None = None, hosts: Iterable[str] | None = None
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """A read-only ASGI application that shows what `ledger` can see. It needs the `web` extra.

    Give the `token` that visitors must have, or else the `hosts` of an application that does its
    own authentication. It never closes the ledger.
    """
    from turnledger.web.app import build

    return build(ledger, token, hosts)
