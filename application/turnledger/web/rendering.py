"""Fills the templates. Whatever a template prints is escaped, with its control codes spelled."""

import shlex
from base64 import b64encode
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from turnledger import Usage
from turnledger.describing import describe_event
from turnledger.printable import counted, one_line, printable
from turnledger.web import markup, prose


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
    "arguments": markup.arguments,
    "as_json": markup.as_json,
    "counted": counted,
    "day": _day,
    "described": describe_event,
    "digest": lambda text: b64encode(sha256(text.encode()).digest()).decode(),
    "image_source": markup.image_source,
    "input_tokens": input_tokens,
    "kind": lambda value: type(value).__name__,
    "markdown": prose.markdown,
    "marked": markup.marked,
    "number": _number,
    "one_line": one_line,
    "when": _when,
}
