"""Who may look, and what a browser may do with a page."""

import hmac
import re
from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import parse_qs, quote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnledger import InvalidArgument
from turnledger.web.html import render
from turnledger.web.request import Links

SHORTEST_TOKEN = 16

_COOKIE = "turnledger_pass"
_PUBLIC = ("/viewer.css", "/viewer.js")
_LARGEST_FORM = 4096
_PATH_DIGITS = 24
_SECRET_PATH = re.compile(f"/~[0-9a-f]{{{_PATH_DIGITS}}}(?=/)")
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
    """A browser sends a cookie to every port of a host, and another account may listen on one.

    So a browser that signs in over plain HTTP is moved to a secret path, and its cookie is for that
    path alone. The path without the cookie opens nothing.
    """

    def __init__(self, app: ASGIApp, token: str | None, hosts: Iterable[str] | None) -> None:
        if token is None and hosts is None:
            raise InvalidArgument(
                "The viewer would answer every account on this machine. Give it a token, from "
                "secrets.token_urlsafe(), or the hosts of an application that authenticates."
            )
        if token is not None and not (isinstance(token, str) and len(token) >= SHORTEST_TOKEN):
            raise InvalidArgument(
                f"The viewer's token needs {SHORTEST_TOKEN} characters or more. "
                "Make one with secrets.token_urlsafe()."
            )
        names = [hosts] if isinstance(hosts, str) else hosts
        self._hosts = None if names is None else set(map(_name_of, names))
        self._app, self._pass = app, token and _pass_for(token)
        self._secret_path = token and f"/~{_pass_for(token, b'path')[:_PATH_DIGITS]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = None
        if scope["type"] == "http":
            mount, scope = Links.of(Request(scope)).root, self._under_secret_path(scope)
            refusal = await self._refusal(Request(scope, receive), mount)
        await (refusal or self._app)(scope, receive, send_guarded)

    def _under_secret_path(self, scope: Scope) -> Scope:
        """Any path of that shape serves, so that one from an earlier token leads to signing in."""
        root = scope.get("root_path", "")
        if self._pass and (found := _SECRET_PATH.match(scope["path"].removeprefix(root))):
            return {**scope, "root_path": root + found[0]}
        return scope

    async def _refusal(self, request: Request, mount: str) -> Response | None:
        host = _host_in(request.headers.get("host", ""))
        if self._hosts is not None and host not in self._hosts:
            return PlainTextResponse("The viewer does not answer at this host.", 403)
        # The page that asks for the token needs the stylesheet and the script, which hold no data.
        if not self._pass or (request.method == "GET" and _page_of(request) in _PUBLIC):
            return None
        if request.method == "POST":
            return self._sign_in(request, mount, await _token_posted(request))
        if "token" in request.query_params:
            return self._sign_in(request, mount, request.query_params["token"])
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._accepts(_pass_for(bearer)):
            return None
        return None if self._accepts(request.cookies.get(_COOKIE, "")) else _ask(request, mount)

    def _accepts(self, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(), str(self._pass).encode())

    def _sign_in(self, request: Request, mount: str, token: str) -> Response:
        if not self._accepts(offered := _pass_for(token)):
            return _ask(request, mount, wrong=True)
        secure = request.scope.get("scheme") == "https"
        is_browser = "text/html" in request.headers.get("accept", "")
        root = f"{mount}{self._secret_path}" if is_browser and not secure else mount
        # The redirect takes the token out of the address bar. After two slashes would come a host.
        query = [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
        page = f"{root}/{quote(_page_of(request).lstrip('/'))}"
        response = RedirectResponse(f"{page}?{urlencode(query)}" if query else page, 303)
        response.set_cookie(_COOKIE, offered, path=root or "/", secure=secure, httponly=True)
        return response


def _page_of(request: Request) -> str:
    return str(request.scope["path"].removeprefix(request.scope.get("root_path", "")))


async def _token_posted(request: Request) -> str:
    form = b""
    async for chunk in request.stream():
        if len(form := form + chunk) > _LARGEST_FORM:
            return ""
    return parse_qs(form.decode("latin-1")).get("token", [""])[0]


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


def _pass_for(token: str, use: bytes = b"cookie") -> str:
    """What the cookie holds. It has one length, and does not give the token away."""
    return hmac.new(token.encode(errors="replace"), b"turnledger " + use, "sha256").hexdigest()


def _ask(request: Request, mount: str, *, wrong: bool = False) -> Response:
    page = render("sign_in.html", links=Links(mount), wrong=wrong)
    return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})
