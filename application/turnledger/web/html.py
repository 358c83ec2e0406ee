"""The templates, and the filters that keep stored text from becoming markup."""

import json
import re
import shlex
from base64 import b64decode, b64encode
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files
from textwrap import indent

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from turnledger import Media, Usage
from turnledger.text.escape import UNPRINTABLE, counted, one_line, printable
from turnledger.web.stored_text import exact, markdown, marked, visible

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
    "exact": exact,
    "markdown": markdown,
    "marked": marked,
    "number": _number,
    "one_line": one_line,
    "visible": visible,
    "when": _when,
}
