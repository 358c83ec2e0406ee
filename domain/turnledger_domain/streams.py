"""The name of a stream, which is safe to store whatever text its parts hold."""

import re
from functools import lru_cache

import msgspec

from turnledger_domain.errors import InvalidArgument

SESSION = "session"

_UNSAFE = re.compile(r"[%/\x00-\x1f\x7f]")
_ESCAPED = re.compile(r"%([0-9A-F]{2})")


class StreamId(msgspec.Struct, frozen=True):
    """The events of one aggregate. `kind` is `session` or a team's own.

    An id that was erased whole can be used again, for a stream of the next `generation`.
    """

    tenant: str
    kind: str
    id: str
    generation: int = 1

    @property
    def name(self) -> str:
        """`tenant/kind/id`, with `%`, `/` and control characters percent-encoded.

        From the second generation on, `/generation` follows.
        """
        return _name(self)

    @staticmethod
    def parse(name: str) -> "StreamId | None":
        """The stream that has this `name`, or None if that is malformed."""
        return _parse(name)

    def __str__(self) -> str:
        return f"{self.kind.removeprefix('turnledger.').capitalize()} {self.id}"


def require_version(stream: StreamId, version: int, last: int) -> None:
    if version > last:
        raise InvalidArgument(f"{stream} has versions 1 to {last}, and no {version}.")


@lru_cache(maxsize=4096)
def _name(stream: StreamId) -> str:
    parts = [stream.tenant, stream.kind, stream.id]
    parts += [str(stream.generation)] if stream.generation > 1 else []
    return "/".join(_UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", part) for part in parts)


@lru_cache(maxsize=4096)
def _parse(name: str) -> StreamId | None:
    parts = [_ESCAPED.sub(lambda found: chr(int(found[1], 16)), part) for part in name.split("/")]
    if len(parts) == 3:
        parts.append("1")
    if len(parts) != 4 or not re.fullmatch("[0-9]{1,9}", parts[3]):
        return None
    stream = StreamId(parts[0], parts[1], parts[2], int(parts[3]))
    return stream if stream.name == name else None


ERASURES = StreamId("", "erasure", "journal")
"""The store's own record of erasures begun and finished. No tenant has an empty name."""
