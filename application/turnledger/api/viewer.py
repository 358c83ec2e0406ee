"""The way to the viewer, which can be named without the `web` extra."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from turnledger.api.async_ledger import AsyncLedger
from turnledger.api.ledger import Ledger
from turnledger.core.steps import in_thread, perform
from turnledger_domain.errors import InvalidArgument

Application: TypeAlias = Callable[[Any, Any, Any], Awaitable[None]]
Chooser: TypeAlias = Callable[[Any], Ledger | AsyncLedger | Awaitable[Ledger | AsyncLedger]]


def create_viewer(
    ledger: Ledger | Chooser, *, token: str | None = None, hosts: Iterable[str] | None = None
) -> Application:
    """A read-only ASGI application that shows what `ledger` can see. It needs the `web` extra.

    Give the `token` that visitors must have, or else the `hosts` of an application that does its
    own authentication. It never closes the ledger.

    For many tenants, `ledger` is a function, sync or async, of each Starlette request. It returns
    the `Ledger` or `AsyncLedger` that this visitor may read, or raises to refuse them.
    """
    from turnledger.web.app import Gate, build  # type: ignore[attr-defined]

    if not callable(ledger):
        return build(ledger, token, hosts)
    from starlette.requests import Request

    names = hosts if hosts is None or isinstance(hosts, str) else list(hosts)

    async def viewer(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return
        chosen = await perform(partial(ledger, Request(scope)))
        if not isinstance(chosen, Ledger | AsyncLedger):
            raise InvalidArgument(
                f"The viewer's function returned {type(chosen).__name__}. Return a Ledger or an "
                "AsyncLedger, or raise HTTPException to refuse the visitor."
            )
        opened = await in_thread(chosen._sync) if isinstance(chosen, AsyncLedger) else chosen
        await build(opened, token, names)(scope, receive, send)

    Gate(viewer, token, names)  # A weak token or a bad host is refused now, and not on a visit.
    return viewer
