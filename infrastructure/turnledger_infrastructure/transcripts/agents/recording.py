"""What reading a coding agent's file gives: the contexts that the agent had, one after another."""

from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple

from turnledger_domain.messages import Message, Role
from turnledger_domain.values import clean_text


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
