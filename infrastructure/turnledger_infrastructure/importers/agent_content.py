"""Takes what it can from values that may be anything, and keeps what it cannot read."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from hashlib import blake2b
from itertools import groupby
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from turnledger_domain.blocks import Block, Media, Opaque, Text, ToolResult
from turnledger_domain.errors import InvalidArgument, InvalidMessage
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message, Role
from turnledger_domain.values import checked_time, clean_text
from turnledger_infrastructure.formats import arrangement
from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.importers.agent_lines import Place

B = TypeVar("B", bound=Block)

_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]*")


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def object_of(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def list_of(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def count_of(value: object) -> int:
    if value is None:
        return 0
    try:
        count = msgspec.convert(value, int, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        return 0
    return count if 0 <= count < 2**32 else 0


def time_of(record: Json) -> datetime | None:
    try:
        return checked_time(record.get("timestamp"), "timestamp")
    except InvalidArgument:
        return None


def runs_of(roles: Iterable[Role]) -> list[tuple[Role, int, int]]:
    """Divide a line's blocks into messages: each role, with the range of blocks that it takes."""
    runs: list[tuple[Role, int, int]] = []
    start = 0
    for role, group in groupby(roles):
        stop = start + len(list(group))
        # A tool message holds one result.
        step = 1 if role == "tool" else stop - start
        runs += [(role, at, at + step) for at in range(start, stop, step)]
        start = stop
    return runs


def or_kept(place: Place, value: object, read: Callable[[], Iterable[Block]]) -> list[Block]:
    """The blocks that `read` makes of a value, or else one that holds it and is never sent."""
    try:
        return [_sendable(block) for block in read()]
    except (InvalidMessage, RecursionError) as error:
        place.remark(f"Malformed content was kept, and will not be sent. {error}")
    try:
        return [Opaque({"malformed": json.dumps(value)})]
    except (ValueError, RecursionError):
        return []


def admitted(place: Place, message: Message) -> Message:
    """The message, or one that says why it cannot be stored and leaves its exchange whole."""
    try:
        return admit(message)
    except InvalidMessage as error:
        place.remark(f"The message was left out. {error}")
    notice = Text(f"[Line {place.line} of the imported file could not be stored.]")
    if result := message.result:
        return Message("tool", (ToolResult(clean_text(result.call_id[:256]), (notice,)),))
    return Message(message.role, (notice,), sent_at=message.sent_at)


def is_redacted(data: str) -> bool:
    return "REDACTED" in data


def _sendable(block: B) -> B | Opaque:
    """Redactors write over base64, and a provider would refuse every request that held it."""
    if isinstance(block, ToolResult):
        return replace(block, content=tuple(map(_sendable, block.content)))
    data = block.data if isinstance(block, Media) else None
    if isinstance(block, Media) and data and (is_redacted(data) or not _BASE64.fullmatch(data)):
        return Opaque({"malformed": data}, arrangement.omitted(block))
    return block


class Entry(NamedTuple):
    """A message that has not been read yet, with a key for each line that it is made of.

    A response may have gained lines since it was stored, so `read` takes the indexes of those that
    are wanted. `size` is in bytes of the file. A `derived` entry restates earlier ones.
    """

    keys: tuple[str, ...]
    role: Role
    size: int
    read: Callable[[Sequence[int]], Message]
    derived: bool = False


class Moment(NamedTuple):
    """The agent's context: the first `kept` entries of the one before it, and then `entries`.

    `key` names the line that led to it, if that added no entry.
    """

    kept: int
    entries: list[Entry]
    key: str | None = None


class Recording(NamedTuple):
    """One agent's session. Its `moments` hold every entry, and the last is its live context.

    `id` and `parent` are the agent's own ids. It is not `whole` if it needs a file that is missing.
    """

    id: str
    moments: Callable[[], Iterator[Moment]]
    labels: dict[str, str]
    title: str | None = None
    parent: str | None = None
    instructions: str | None = None
    whole: bool = True


def key_of(*identity: object) -> str:
    """Keys outlive erasure, so they are made from ids, times and places, and never from content."""
    return blake2b(ascii(identity).encode(), digest_size=8).hexdigest()


def labels_from(**values: object) -> dict[str, str]:
    return {name: clean_text(v) for name, v in values.items() if isinstance(v, str) and v}
