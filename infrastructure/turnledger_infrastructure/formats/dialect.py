"""Who a request is for: the revision to write, the model, and what its server is strict about."""

from collections.abc import Collection
from typing import Literal, NamedTuple, TypeAlias

from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.fields import noted

REVISION = 2
"""Recorded with each model call. To change what any messages render as, raise this and keep the
old behaviour for the old number: recorded calls are replayed by rendering them again."""

Rule: TypeAlias = Literal["one_system", "alternate", "short_ids", "no_tool_role", "no_system"]
"""A demand beyond the format's own. Under each, a request has:

- `one_system`: one system message, at the start. A later one goes as marked user text.
- `alternate`: the user first, and neighbours with one role joined. A short assistant message
  separates tool results from user text.
- `short_ids`: call ids of nine letters and digits, as Mistral demands.
- `no_tool_role`: earlier calls and results as text.
- `no_system`: all system text as marked user text.
"""


class Dialect(NamedTuple):
    """`model` is None when it is not known, and each reply is then taken for its own."""

    revision: int = REVISION
    model: str | None = None
    strict: Collection[str] = ()

    @property
    def is_first(self) -> bool:
        return self.revision < 2

    def made(self, message: Message) -> bool | None:
        """Whether this model wrote the message. None if the message names no model."""
        names = [name for name in (message.model, noted(message, "asked")) if isinstance(name, str)]
        if not any(names):
            return None
        return not self.model or any(is_same_model(name, self.model) for name in names)


def is_same_model(one: str, other: str) -> bool:
    """A gateway adds or removes a prefix, and a reply adds a date to the name that was asked."""
    short, long = sorted((name.rpartition("/")[2].lower() for name in (one, other)), key=len)
    return bool(short) and long.startswith(short)
