"""Renders Markdown so that no word is lost, and nothing is live but a plain web link."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup

from turnledger.printable import printable

_LONGEST_PARSED = 100_000
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class _Renderer(RendererHTML):
    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        said = Markup('<span class="unloaded">Image not loaded: {} {}</span>')
        return str(said.format(tokens[idx].content, tokens[idx].attrs["src"]))

    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        token = tokens[idx]
        label = Markup("<small>{}</small>").format(token.info) if token.info.strip() else ""
        return str(Markup("<pre>{}<code>{}</code></pre>").format(label, token.content))

    def renderToken(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        token = tokens[idx]
        if token.type == "link_open":
            token.attrs["rel"] = "noopener noreferrer nofollow"
        elif token.type == "list_item_open" and token.info:  # Or a browser would renumber it.
            token.attrs["value"] = token.info
        elif token.type.startswith("heading_"):  # A message's headings stay below the page's own.
            token.tag = f"h{min(int(token.tag[1]) + 3, 6)}"
        elif style := token.attrs.pop("style", None):  # The content policy allows no inline style.
            token.attrs["class"] = str(style).replace("text-align:", "align-")
        return super().renderToken(tokens, idx, options, env)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))

    def normalizeLink(self, url: str) -> str:
        """A browser does this itself, and percent-encoding would upset the count of letters."""
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


_parser = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
# A reference's definition is never shown, and an entity can spell a character that hides text.
_parser.disable(["reference", "entity"])


def markdown(text: str) -> Markup:
    """Text that would lose a word is shown as it is stored, because the model read all of it.

    Markdown drops a row's surplus cells, a link with no text and whatever is nested too deep.
    """
    text = printable(text)
    if len(text) <= _LONGEST_PARSED and not _could_balloon(text):
        tokens = _parser.parse(text)
        if sum(map(_letters, _shown(tokens))) >= _letters(text):
            return Markup(_parser.renderer.render(tokens, _parser.options, {}))
    return Markup("<pre>\n{}</pre>").format(text)


def _could_balloon(text: str) -> bool:
    """A table's short rows are padded, so a page of text can ask for a million cells."""
    lines = text.split("\n")
    return max(line.count("|") for line in lines) * len(lines) > 4 * len(text)


def _shown(tokens: Sequence[Token]) -> Iterator[str]:
    for index, token in enumerate(tokens):
        if token.type == "inline":
            yield from _shown(token.children or ())
        elif token.type != "link_open":
            yield from (token.content, token.info if token.nesting >= 0 else "")
            yield str(token.attrs.get("src", ""))
        elif token.markup != "autolink" and tokens[index + 1].type != "link_close":
            yield str(token.attrs["href"])


def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))
