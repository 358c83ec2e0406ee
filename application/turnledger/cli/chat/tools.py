"""The model's tools. They only read, and only what belongs to the session's user."""

from abc import abstractmethod
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from turnledger import (
    Hit,
    InvalidArgument,
    Ledger,
    LedgerError,
    Message,
    OpenCall,
    SessionHandle,
    SessionNotFound,
    estimate_tokens,
)

_MOST_HITS = 5
_CANDIDATES = 25
_MOST_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class Memory:
    """A session with no user sees only its own history, since no filter means every user's."""

    ledger: Ledger
    session: SessionHandle

    def search(self, query: str) -> list[Hit]:
        session, user = self.session, self.session.user
        hits = self.ledger.search(
            query,
            user=user,
            session_id=session.id if user is None else None,
            role=("user", "assistant"),
            limit=_CANDIDATES,
        )
        # The best matches would otherwise be the question itself, and the searches for it.
        turn = max((m.version for m in session.context() if m.role == "user"), default=0)
        earlier = (hit for hit in hits if hit.session_id != session.id or hit.version < turn)
        return [hit for hit in earlier if not hit.text.startswith(f"{Search.name}(")][:_MOST_HITS]

    def message(self, id: str, version: int) -> Message:
        session = self.session
        if id == session.id:
            return session.message(version)
        if session.user is not None:
            return self.ledger.for_user(session.user).replay(id).message(version)
        # What a fork inherits goes by the id of the session that recorded it.
        if version <= (session.forked_at or 0) and session.message(version).session_id == id:
            return session.message(version)
        raise SessionNotFound(f"Only session {session.id} can be read from here.")


class Tool(BaseModel):
    """The fields are a tool's arguments."""

    model_config = ConfigDict(extra="forbid")
    name: ClassVar[str]
    description: ClassVar[str]

    @abstractmethod
    def run(self, memory: Memory, tokens: int) -> str:
        """The result, in about that many tokens at most."""

    @classmethod
    def parameters(cls) -> dict[str, Any]:
        """The JSON schema without its titles, which every call would pay for."""
        schema = cls.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            del part["title"]
        return schema


class Search(Tool):
    name = "search_memory"
    description = (
        "Search earlier conversation with this user by keywords, including what has been "
        "summarised away. Gives excerpts, each with a session_id and version to fetch."
    )
    query: str = Field(min_length=1)

    def run(self, memory: Memory, tokens: int) -> str:
        lines = [
            f'session_id="{hit.session_id}", version={hit.version}, {hit.time:%Y-%m-%d}, '
            f"{hit.role}: {hit.snippet}"
            for hit in memory.search(self.query)
        ]
        while len(lines) > 1 and estimate_tokens("\n".join(lines)) > tokens:
            lines.pop()
        return "\n".join(lines) or "Nothing matched. Try other words."


class Fetch(Tool):
    name = "fetch_message"
    description = "Read the whole of a clipped result or a search hit, a page at a time."
    session_id: str
    version: int = Field(ge=1)
    offset: int = Field(default=0, ge=0, description="The character to start from.")

    def run(self, memory: Memory, tokens: int) -> str:
        message = memory.message(self.session_id, self.version)
        if message.erased:
            raise InvalidArgument("That message has been erased.")
        calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
        text = "\n".join(filter(None, [message.text, *calls]))
        if self.offset > len(text):
            raise InvalidArgument(f"That message has only {len(text)} characters.")
        page = _first(text[self.offset :], tokens)
        end = self.offset + len(page)
        more = f"For more, use offset={end}." if end < len(text) else "That is the end."
        return f"{page}\n[Characters {self.offset} to {end} of {len(text)}. {more}]"


TOOLS: dict[str, type[Tool]] = {tool.name: tool for tool in (Search, Fetch)}


def answer(call: OpenCall, memory: Memory, tokens: int) -> tuple[str, bool]:
    """The result, and whether it is an error. The model's mistakes are for it to put right."""
    if call.name not in TOOLS:
        return f"There is no such tool. The tools are {' and '.join(TOOLS)}.", True
    try:
        tool = TOOLS[call.name].model_validate_json(call.arguments or "{}")
        return tool.run(memory, tokens), False
    except ValidationError as error:
        faults = (": ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors())
        return _first(f"Bad arguments. {'; '.join(faults)}.", tokens), True
    except LedgerError as error:
        return _first(str(error), tokens), True


def _first(text: str, tokens: int) -> str:
    """The longest start of the text that fits. It is never empty, so paging always advances."""
    lengths = range(1, min(len(text), tokens * _MOST_CHARACTERS_PER_TOKEN) + 1)
    return text[: bisect_right(lengths, tokens, key=lambda n: estimate_tokens(text[:n])) or 1]
