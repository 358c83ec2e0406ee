"""Where each page is. Any text is an id, so ids are spelled in a way that nothing will tidy up."""

import re
from typing import Self
from urllib.parse import quote, unquote, urlencode

from starlette.requests import Request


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

    def moment(self, id: str, version: int) -> str:
        return self.session(id, "at", version)

    def call(self, id: str, number: int) -> str:
        return self.session(id, "calls", number)

    def work(self, name: str) -> str:
        return self.page(f"works/{slug(name)}")


class Anchors(Links):
    """The links of an exported page, which has only itself."""

    live = False

    def page(self, path: str = "", /, **query: object) -> str:
        return ""

    def message(self, id: str, version: int) -> str:
        return f"#v{version}"

    def call(self, id: str, number: int) -> str:
        return f"#call-{number}"
