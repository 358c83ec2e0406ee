"""What an extractor is given."""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from turnledger_domain.messages import Message
from turnledger_domain.summaries.request import transcript


class ExtractionRequest(msgspec.Struct, frozen=True):
    """`messages` have not been read by an extractor before. Each item must cite one's `version`.

    An extractor returns a list of items, as dicts or objects, or JSON text that holds one. An item
    has a `text` of up to 4,000 characters, a `version`, a `kind` (one of knowledge, "completed" or
    "in_progress"), and perhaps `area`, `why` and `path`. Any other item is dropped, and so is
    feedback that does not cite the user.
    """

    session_id: str
    messages: tuple[Message, ...]

    @property
    def text(self) -> str:
        """A transcript in which each message starts with its version, as in `[7] user: …`."""
        # With every other line indented, no text in a message can pass for the start of another.
        said = ((m.version, transcript([m]).replace("\n", "\n  ")) for m in self.messages)
        return "\n".join(f"[{version}] {text}" for version, text in said if text)


Extractor: TypeAlias = Callable[[ExtractionRequest], Any]
"""Returns a list of items, as dicts or objects, or JSON text that holds one."""
