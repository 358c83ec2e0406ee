"""One request to the viewer: its parameters, and the links and page that answer it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar
from urllib.parse import quote, unquote, urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from turnledger import InvalidArgument, Ledger, Page
from turnledger.extend import Link
from turnledger.web.html import render

T = TypeVar("T")


def slug(id: str) -> str:
    """Percent-encoding, with ~ for %. Servers decode %2F before routing, and browsers drop `..`."""
    return re.sub("[^A-Za-z0-9_-]", lambda found: "~" + found[0].encode().hex("~").upper(), id)


def id_in(slug: str) -> str:
    """The server has already decoded any %, and a ~ that spells no byte stands for itself."""
    return re.sub("(?:~[0-9A-F]{2})+", lambda found: unquote(found[0].replace("~", "%")), slug)


class Links:
    """A link is empty where there is no such page to go to."""

    live = True

    def __init__(self, root: str = "") -> None:
        self.root = root

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(quote(request.scope.get("root_path", "").rstrip("/")))

    def page(self, path: str = "", /, **query: object) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return f"{self.root}/{path}" + (f"?{urlencode(given)}" if given else "")

    def session(self, id: str, *path: object, **query: object) -> str:
        return self.page("/".join(["sessions", slug(id), *map(str, path)]), **query)

    def message(self, id: str, version: int) -> str:
        return f"{self.session(id, around=version)}#v{version}"

    def hit(self, id: str, version: int, query: str) -> str:
        return f"{self.session(id, around=version, q=query)}#hit"

    def knowledge(self, id: str) -> str:
        return self.page("knowledge", id=id)

    def reach(self, id: str, version: int) -> bool:
        """Whether that event may be named here."""
        return True

    def to(self, link: Link, id: str) -> str:
        """Where some words of a caption lead, for an event in the history of session `id`."""
        id = link.session_id or id
        if link.work is not None:
            return self.work(link.work)
        if link.knowledge is not None:
            return self.knowledge(link.knowledge)
        if link.call is not None:
            return self.call(id, link.call)
        return self.session(id) if link.version is None else self.message(id, link.version)

    def moment(self, id: str, version: int) -> str:
        return self.session(id, "at", version)

    def call(self, id: str, number: int) -> str:
        return self.session(id, "calls", number)

    def work(self, name: str) -> str:
        return self.page(f"works/{slug(name)}")


class Anchors(Links):
    """The links of an exported page, which has only itself."""

    live = False

    def __init__(self, ends: Mapping[str, int]) -> None:
        """`ends` has each session of its history, with the last version that it takes from it."""
        self._ends = ends

    def reach(self, id: str, version: int) -> bool:
        return version <= self._ends.get(id, 0)

    def knowledge(self, id: str) -> str:
        return f"#k-{id}"

    def page(self, path: str = "", /, **query: object) -> str:
        return ""

    def message(self, id: str, version: int) -> str:
        return f"#v{version}"

    def call(self, id: str, number: int) -> str:
        return f"#call-{number}"


ROWS = 50


@dataclass(frozen=True)
class Visit:
    ledger: Ledger
    request: Request

    @property
    def id(self) -> str:
        return id_in(self.request.path_params["slug"])

    @property
    def links(self) -> Links:
        return Links.of(self.request)

    def text(self, name: str) -> str | None:
        """A form sends its empty fields too, and they mean nothing."""
        return self.request.path_params.get(name) or self.request.query_params.get(name) or None

    def number(self, name: str) -> int | None:
        if (text := self.text(name)) is not None and not re.fullmatch("[0-9]{1,18}", text):
            raise InvalidArgument(f"{name} is a whole number, not {text[:40]!r}.")
        return None if text is None else int(text)

    def page_of(self, everything: Sequence[T]) -> Page[T]:
        end = (self.number("skip") or 0) + ROWS
        return Page(everything[end - ROWS : end], str(end) if end < len(everything) else None)

    def show(self, page: str, /, *, code: int = 200, **context: object) -> Response:
        shared = {"links": self.links, "tenant": self.ledger.tenant, "asked": self.text}
        return HTMLResponse(render(f"{page}.html", **shared, **context), code)

    def show_part_or(self, page: str, part: str, /, **context: object) -> Response:
        """The script asks for just the part, to put in a page that is already open."""
        return self.show(f"parts/{part}" if self.text("part") else page, code=200, **context)
