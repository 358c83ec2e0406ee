"""The viewer: as an ASGI application, on a server of its own, or as one standalone page."""

import socket
from collections.abc import Callable, Iterable

import uvicorn
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from turnledger import (
    Clip,
    Erased,
    InvalidArgument,
    Ledger,
    LedgerError,
    SessionQuarantined,
    TranscriptEntry,
)
from turnledger.extend import Clipped
from turnledger.web import retention_pages, session_model, session_pages, tenant_pages, usage_pages
from turnledger.web.access import Gate
from turnledger.web.html import asset, render
from turnledger.web.knowledge_model import Related
from turnledger.web.request import Anchors, Visit
from turnledger.web.session_model import Subject

PAGES: dict[str, Callable[[Visit], Response]] = {
    "/": tenant_pages.sessions,
    "/sessions": tenant_pages.sessions,
    "/search": tenant_pages.search,
    "/knowledge": tenant_pages.knowledge,
    "/usage": usage_pages.usage,
    "/tool-calls": usage_pages.tool_calls,
    "/retention": retention_pages.retention,
    "/works": tenant_pages.works,
    "/works/{slug}": tenant_pages.work,
    "/sessions/{slug}": session_pages.transcript,
    "/sessions/{slug}/at": session_pages.moment,
    "/sessions/{slug}/at/{version}": session_pages.moment,
    "/sessions/{slug}/messages/{version}": session_pages.message,
    "/sessions/{slug}/replaced/{version}": session_pages.replaced,
    "/sessions/{slug}/calls": session_pages.calls,
    "/sessions/{slug}/calls/{number}": session_pages.call,
    "/sessions/{slug}/calls/{number}/json": session_pages.request_json,
    "/sessions/{slug}/calls/{number}/diff": session_pages.request_diff,
    "/sessions/{slug}/knowledge": session_pages.knowledge,
    "/sessions/{slug}/integrity": session_pages.integrity,
    "/sessions/{slug}/origin": session_pages.origin,
    "/sessions/{slug}/hold": session_pages.hold,
    "/viewer.css": lambda _: Response(asset("viewer.css"), media_type="text/css"),
    "/viewer.js": lambda _: Response(asset("viewer.js"), media_type="text/javascript"),
}
_ERRORS: dict[type[Exception], tuple[int, str]] = {
    Erased: (410, "Erased"),
    LookupError: (404, "Not found"),
    SessionQuarantined: (409, "Quarantined"),
    InvalidArgument: (400, "That cannot be shown"),
    LedgerError: (500, "That could not be read"),
}


def build(ledger: Ledger, token: str | None, hosts: Iterable[str] | None) -> ASGIApp:
    if not isinstance(ledger, Ledger):
        raise InvalidArgument("The viewer takes a Ledger, which it reads in worker threads.")

    def route(path: str, page: Callable[[Visit], Response]) -> Route:
        return Route(path, lambda request: page(Visit(ledger, request)))

    def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            code, heading = error.status_code, error.detail.capitalize()
            text = "The viewer has no such page." if code == 404 else "The viewer only reads."
        else:
            code, heading = next(said for kind, said in _ERRORS.items() if isinstance(error, kind))
            text = str(error)
        return Visit(ledger, request).show("error", code=code, heading=heading, text=text)

    routes = [route(path, page) for path, page in PAGES.items()]
    app = Starlette(
        routes=routes, exception_handlers={LedgerError: explain, HTTPException: explain}
    )
    return Gate(app, token, hosts)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        # An access log would hold what people searched for.
        config = uvicorn.Config(
            app,
            access_log=False,
            log_config=None,
            log_level="warning",
            server_header=False,
            ws="none",
        )
        super().__init__(config)


def listen(host: str, port: int) -> socket.socket:
    """Bound before the server starts, so that a taken port is one clear message."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]  # The rest repeats the address.
        raise InvalidArgument(
            f"The viewer cannot listen on {host}, port {port}: {reason}. "
            "Choose another --host or --port."
        ) from None
    # asyncio does this only for sockets of its own, and without it a small answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def page(ledger: Ledger, id: str) -> str:
    subject = Subject(ledger, id, verify=True)
    # A file may be read far from its store, so a damaged session raises and is not cut short.
    entries = ledger.transcript(id, version=None if subject.problem else subject.last)
    chart = subject.chart(whole=True)
    return render(
        "standalone.html",
        links=Anchors(subject.ends),
        tenant=ledger.tenant,
        subject=subject,
        chart=chart,
        rows=session_model.of_entries(subject, entries, chart.calls if chart else ()),
        related=Related(subject.knowledge),
        by_version={entry.version: entry for entry in entries},
        cuts=_cuts(ledger, id, entries),
        entries=subject.knowledge,
        head=ledger.event(id, subject.last),
    )


def _cuts(ledger: Ledger, id: str, entries: Iterable[TranscriptEntry]) -> dict[int, Clip]:
    """A file has no time travel, so each clipped message brings what its last clip cut."""
    found = {}
    for entry in entries:
        if entry.clipped_by and entry.message:
            clip = ledger.event(id, entry.clipped_by).data
            if isinstance(clip, Clipped) and clip.content is not None:
                shown = replace(entry.message, content=clip.content, clipped=True)
                found[entry.version] = Clip.between(entry.message, shown)
    return found
