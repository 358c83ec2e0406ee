"""Who may look, and what a browser may do with a page."""

import hmac
import re
from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import parse_qs

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnledger import InvalidArgument
from turnledger.web.links import Links
from turnledger.web.rendering import render

SHORTEST_TOKEN = 16

_COOKIE = "turnledger_viewer"
_PUBLIC = ("/viewer.css", "/viewer.js")
_LARGEST_FORM = 4096
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]+)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",  # A cached page would outlive an erasure.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


class Gate:
    def __init__(self, app: ASGIApp, token: str | None, hosts: Iterable[str] | None) -> None:
        if token is not None and not (isinstance(token, str) and len(token) >= SHORTEST_TOKEN):
            raise InvalidArgument(
                f"The viewer's token needs {SHORTEST_TOKEN} characters or more. "
                "Make one with secrets.token_urlsafe()."
            )
        names = [hosts] if isinstance(hosts, str) else hosts
        self._hosts = None if names is None else set(map(_name_of, names))
        self._app, self._pass = app, token and _pass_for(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = await self._refusal(Request(scope, receive)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_guarded)

    async def _refusal(self, request: Request) -> Response | None:
        if not self._answers_at(request):
            why = "The viewer does not answer at this host. Give it a token, or name its hosts."
            return PlainTextResponse(why, 403)
        # The page that asks for the token needs the stylesheet and the script, which hold no data.
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        if not self._pass or (request.method == "GET" and path in _PUBLIC):
            return None
        if request.method == "POST":
            return await self._sign_in(request)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._accepts(_pass_for(bearer)):
            return None
        return None if self._accepts(request.cookies.get(_COOKIE, "")) else _ask(request)

    def _answers_at(self, request: Request) -> bool:
        host = _host_in(request.headers.get("host", ""))
        if self._hosts is not None:
            return host in self._hosts
        # The header stops another site that has pointed its name at this machine. But any client
        # can write one, so the address that the request came in on has to agree.
        address, port = request.scope.get("server") or ("", None)
        return bool(self._pass) or (is_loopback(host) and (port is None or is_loopback(address)))

    def _accepts(self, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(), str(self._pass).encode())

    async def _sign_in(self, request: Request) -> Response:
        form = b""
        async for chunk in request.stream():
            if len(form := form + chunk) > _LARGEST_FORM:
                return _ask(request, wrong=True)
        offered = _pass_for(parse_qs(form.decode("latin-1")).get("token", [""])[0])
        if not self._accepts(offered):
            return _ask(request, wrong=True)
        # A bare query leads back to this very page, and so can lead nowhere else.
        response = RedirectResponse(f"?{request.scope['query_string'].decode('latin-1')}", 303)
        path, secure = Links.of(request).root or "/", request.scope.get("scheme") == "https"
        response.set_cookie(_COOKIE, offered, path=path, secure=secure, httponly=True)
        return response


def _host_in(header: str) -> str:
    found = _HOST.fullmatch(header.lower())
    return (found[1] or found[2]) if found else ""


def _name_of(host: str) -> str:
    name = _host_in(host) or _host_in(f"[{host}]")
    if not name or re.search(r"[*/\s]", name):
        raise InvalidArgument(
            f"No request would match the host {host!r}. "
            "Give each name in full, such as ops.example.com."
        )
    return name


def _pass_for(token: str) -> str:
    """What the cookie holds. It has one length, and does not give the token away."""
    return hmac.new(token.encode(errors="replace"), b"turnledger viewer", "sha256").hexdigest()


def _ask(request: Request, *, wrong: bool = False) -> Response:
    page = render("sign_in.html", links=Links.of(request), wrong=wrong)
    return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})
