"""One request for a page: what it asks for, and the way to answer it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from turnledger import InvalidArgument, Ledger, Page
from turnledger.web.links import Links, id_in
from turnledger.web.rendering import render

T = TypeVar("T")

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
