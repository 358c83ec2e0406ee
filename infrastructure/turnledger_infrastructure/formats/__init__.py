"""Providers' message formats: `parse` reads them and `render` writes them.

Each format is a package with a reader and a writer. What every provider needs (pairing, call ids,
what to say in place of a thing that cannot be sent) is decided once, in the modules beside them.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import anthropic, openai_chat, openai_responses
from turnledger_infrastructure.formats.dialect import REVISION, Dialect
from turnledger_infrastructure.formats.endings import without_barred_calls
from turnledger_infrastructure.formats.server_work import since_compaction

__all__ = ["FORMATS", "REVISION", "Dialect", "parse", "read", "render", "require_format"]

_USUAL = Dialect()


class _Format(NamedTuple):
    read: Callable[[object], list[Message]]
    write: Callable[[Sequence[Message], Dialect], dict[str, Any]]


_FORMATS = {
    "anthropic": _Format(anthropic.read, anthropic.write),
    "openai-chat": _Format(openai_chat.read, openai_chat.write),
    "openai-responses": _Format(openai_responses.read, openai_responses.write),
}
FORMATS = tuple(_FORMATS)


def parse(format: str, value: object) -> list[Message]:
    """Read a request, a reply, a message list or one message, as dicts or SDK objects.

    Order and pairing are not judged. Malformed input raises `InvalidMessage`, whose text starts
    with the place, such as `messages[3].content[0]`. Calls that must not run are left out.
    """
    return without_barred_calls(read(format, value))


def read(format: str, value: object) -> list[Message]:
    """As `parse`, with every call. A reply that gives its ending has that noted as `stop`."""
    return _named(format).read(value)


def render(
    format: str,
    messages: Sequence[Message],
    *,
    stale: Collection[int] = (),
    pinned: Collection[int] = (),
    dialect: Dialect = _USUAL,
) -> dict[str, Any]:
    """Write any admitted messages as the part of a request that the provider will accept.

    `stale` holds the versions of messages whose prefix was edited after they were made. Their
    Anthropic thinking is bound to that prefix, and is left out. `pinned` ones outlast a
    compaction by the server.
    """
    write = _named(format).write
    if not dialect.is_first:
        messages = since_compaction(format, messages, pinned)
    if stale and format == "anthropic":
        messages = anthropic.without_stale_thinking(messages, stale)
    return write(messages, dialect)


def require_format(format: str) -> None:
    _named(format)


def _named(format: object) -> _Format:
    if isinstance(format, str) and format in _FORMATS:
        return _FORMATS[format]
    raise InvalidArgument(f"There is no format {format!r}. Use one of: {', '.join(FORMATS)}.")
