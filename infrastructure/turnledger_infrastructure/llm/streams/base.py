"""What the assemblers of all formats share."""

from abc import ABC, abstractmethod
from typing import ClassVar

from turnledger_domain.errors import InvalidMessage
from turnledger_domain.messages import Usage
from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.llm.replies import Reply, read_fragment, read_reply


class Assembler(ABC):
    """Rebuilds the body that the provider would have sent whole, and reads it as any other.

    Only the provider's own deltas are believed. An SDK's snapshots repeat them, and complete
    unfinished JSON by guessing.
    """

    format: ClassVar[str]

    def __init__(self) -> None:
        self._opening = True
        self._finished = False
        self._error: Json | None = None
        self._head: Json = {}

    @abstractmethod
    def take(self, event: object) -> None:
        """Add the next event, a dict or an SDK's object. One of an unknown type adds nothing."""

    @abstractmethod
    def _content(self) -> Json:
        """The fields of the body that deltas build. `_head` holds the others."""

    @property
    def opening(self) -> bool:
        """Whether nothing has come yet but a preamble, which a refusal may still follow."""
        return self._opening

    @property
    def finished(self) -> bool:
        """Whether the provider ended the reply. In Chat, its usage may still follow."""
        return self._finished

    @property
    def error(self) -> Json | None:
        """A failure that came as an event, which the SDK may not have raised."""
        return self._error

    @property
    def usage(self) -> Usage | None:
        """The tokens reported so far."""
        try:
            return read_fragment(self.format, {"usage": self._head.get("usage")}).usage
        except InvalidMessage:
            # This is asked while another error is being handled, and `reply` names the cause.
            return None

    def reply(self) -> Reply:
        """The reply so far, which is `cut_off` until the stream has finished."""
        read = read_reply if self._finished else read_fragment
        return read(self.format, self._head | self._content() | {"error": self._error})
