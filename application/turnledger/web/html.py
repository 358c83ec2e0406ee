"""The templates, and the filters that keep stored text from becoming markup."""

import json
import re
import shlex
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files
from textwrap import indent
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup, escape

from turnledger import Media, Usage
from turnledger.text.escape import UNPRINTABLE, counted, one_line, printable

_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_RASTERS = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}


def image_source(media: Media) -> str | None:
    """A data URL, if the bytes are a raster image. The type that was claimed counts for nothing."""
    inline = _DATA_URL.match(media.url or "")
    data = media.data or (inline.string[inline.end() :] if inline else "")
    with suppress(ValueError):
        start = b64decode(data[:16], validate=True)
        for media_type, signature in _RASTERS.items():
            if media.kind == "image" and re.match(signature, start, re.DOTALL):
                return f"data:{media_type};base64,{data}"
    return None


def as_json(value: object) -> str:
    """What a page would spell out is escaped in JSON's own way, so a copy of it still parses."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return UNPRINTABLE.sub(lambda found: json.dumps(found[0])[1:-1], text)


def arguments(text: str) -> str:
    """A tool's arguments, one to a line and with their line breaks. Odd ones stay as they are."""
    with suppress(ValueError, RecursionError):
        json.loads(text, object_pairs_hook=_refuse_repeats)
        lines = []
        for name, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
            value = msgspec.json.decode(raw)
            if isinstance(value, str) and "\n" in value:
                lines.append(f"{name}:\n{indent(value, '  ')}")
            else:
                lines.append(f"{name}: {msgspec.json.format(bytes(raw)).decode()}")
        return "\n".join(lines) or text
    return text


def _refuse_repeats(pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("Only one of a repeated key's values would be shown.")


def marked(text: str, query: str) -> Markup:
    """The text, with the query's words picked out."""
    words = sorted(set(re.findall(r"\w{2,}", query)[:32]), key=len, reverse=True)
    if not words:
        return escape(printable(text))
    pieces = re.split(rf"\b((?:{'|'.join(words)})\w*)", printable(text), flags=re.IGNORECASE)
    mark = Markup("<mark>{}</mark>")
    return Markup().join(mark.format(p) if odd % 2 else p for odd, p in enumerate(pieces))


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
        if sum(map(_letters, _as_shown(tokens))) >= _letters(text):
            return Markup(_parser.renderer.render(tokens, _parser.options, {}))
    return Markup("<pre>\n{}</pre>").format(text)


def _could_balloon(text: str) -> bool:
    """A table's short rows are padded, so a page of text can ask for a million cells."""
    lines = text.split("\n")
    return max(line.count("|") for line in lines) * len(lines) > 4 * len(text)


def _as_shown(tokens: Sequence[Token]) -> Iterator[str]:
    for index, token in enumerate(tokens):
        if token.type == "inline":
            yield from _as_shown(token.children or ())
        elif token.type != "link_open":
            yield from (token.content, token.info if token.nesting >= 0 else "")
            yield str(token.attrs.get("src", ""))
        elif token.markup != "autolink" and tokens[index + 1].type != "link_close":
            yield str(token.attrs["href"])


def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def render(template: str, /, **context: object) -> str:
    return _templates.get_template(template).render(context)


@cache
def asset(name: str) -> str:
    return (files("turnledger.web") / "static" / name).read_text("utf-8")


def input_tokens(usage: Usage) -> int:
    return usage.total - usage.output_tokens


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value


def _when(time: datetime | None, format: str = "%Y-%m-%d %H:%M") -> Markup:
    if time is None:
        return Markup()
    utc, tag = time.astimezone(UTC), Markup('<time datetime="{}" title="{}">{}</time>')
    return tag.format(utc.isoformat(), f"{utc:%Y-%m-%d %H:%M:%S} UTC", utc.strftime(format))


def _day(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d}"


def _number(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _command(tenant: str, name: str, *ids: str, options: str = "") -> str:
    start = shlex.join(["turnledger", *([] if tenant == "default" else ["--tenant", tenant]), name])
    if any(id.startswith("-") for id in ids):
        return " ".join(filter(None, [start, options, "--", shlex.join(ids)]))
    return " ".join(filter(None, [start, shlex.join(ids), options]))


_templates = Environment(
    loader=PackageLoader("turnledger.web"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"command": _command, "asset": asset}
_templates.filters |= {
    "arguments": arguments,
    "as_json": as_json,
    "counted": counted,
    "day": _day,
    "digest": lambda text: b64encode(sha256(text.encode()).digest()).decode(),
    "image_source": image_source,
    "input_tokens": input_tokens,
    "kind": lambda value: type(value).__name__,
    "markdown": markdown,
    "marked": marked,
    "number": _number,
    "one_line": one_line,
    "when": _when,
}
