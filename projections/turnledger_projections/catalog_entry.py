"""What the catalog knows of one session, and how each event changes it."""

from datetime import datetime
from typing import Literal, TypeAlias

import msgspec

from turnledger_domain.events import Recorded
from turnledger_domain.exchange import Exchange
from turnledger_domain.folds import Owned
from turnledger_domain.messages import Message
from turnledger_domain.session import events as ev
from turnledger_domain.streams import SESSION, StreamId

Status: TypeAlias = Literal["active", "interrupted", "waiting", "held", "archived", "damaged"]

_TITLE_LENGTH = 80


class SessionInfo(msgspec.Struct, frozen=True):
    """One row of the catalog.

    A fork's counts include what it inherits, but its tokens are only those spent since. Times are
    None only for a session that is damaged from its first event.
    """

    id: str
    title: str
    status: Status
    user: str | None
    labels: dict[str, str]
    parent: str | None
    forked_at: int | None
    version: int
    messages: int
    turns: int
    tool_calls: int
    compactions: int
    input_tokens: int
    output_tokens: int
    tokens: int
    created_at: datetime | None
    updated_at: datetime | None


class Entry(msgspec.Struct, omit_defaults=True):
    id: str
    generation: int = 1
    version: int = 0
    position: int = 0
    user: str | None = None
    title: str | None = None
    first_request: tuple[int, str] | None = None
    labels: dict[str, str] = {}
    parent: str | None = None
    forked_at: int | None = None
    exchange: Exchange = msgspec.field(default_factory=Exchange)
    tally: ev.Tally = msgspec.field(default_factory=ev.Tally)
    input_tokens: int = 0
    output_tokens: int = 0
    created_at: datetime | None = None
    updated_at: datetime | None = None
    archived: bool = False
    erased: bool = False
    parent_generation: int = 1
    damaged_at: int | None = None

    def apply(self, event: Recorded) -> None:
        self.version, self.position, self.updated_at = event.version, event.position, event.time
        self.exchange = ev.advance_exchange(self.exchange, event)
        match data := event.data:
            case ev.Appended():
                self._count(data.message, event.version)
            case ev.Compacted():
                self.tally.add(Message("summary"))
            case ev.Created() | ev.Forked():
                self.user, self.title, self.labels = data.user, data.title, dict(data.labels)
                self.created_at = event.time
                if isinstance(data, ev.Forked):
                    self.parent, self.forked_at = data.parent, event.version - 1
                    self.parent_generation = data.generation
                    self.tally = msgspec.structs.replace(data.tally)
            case Owned():
                self.user = data.user
            case ev.Retitled():
                self.title = data.title
            case ev.Labelled():
                self.labels.update(data.labels)
                for name in data.removed:
                    self.labels.pop(name, None)
            case ev.Archived():
                self.archived = True
            case ev.ContentErased():
                self.user, self.erased = data.user or self.user, data.whole

    def parent_in(self, tenant: str) -> StreamId | None:
        if self.parent is None:
            return None
        return StreamId(tenant, SESSION, self.parent, self.parent_generation)

    @property
    def inherits_its_request(self) -> bool:
        return self.first_request is not None and self.first_request[0] <= (self.forked_at or 0)

    def inherit(self, parent: "Entry") -> None:
        upto = self.forked_at or 0
        if parent.first_request and parent.first_request[0] <= upto:
            self.first_request = parent.first_request
        if parent.damaged_at is not None and parent.damaged_at <= upto:
            self.damaged_at = parent.damaged_at

    def _count(self, message: Message, version: int) -> None:
        self.tally.add(message)
        if usage := message.usage:
            self.input_tokens += usage.total - usage.output_tokens
            self.output_tokens += usage.output_tokens
        is_request = message.role == "user" and not message.erased
        if is_request and not self.first_request and (title := _title_from(message.text)):
            self.first_request = (version, title)

    @property
    def status(self) -> Status:
        if self.damaged_at is not None:
            return "damaged"
        return "archived" if self.archived else self.exchange.status

    def info(self) -> SessionInfo:
        return SessionInfo(
            id=self.id,
            title=self.title or (self.first_request[1] if self.first_request else ""),
            status=self.status,
            user=self.user,
            labels=self.labels,
            parent=self.parent,
            forked_at=self.forked_at,
            version=self.version,
            **msgspec.structs.asdict(self.tally),
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            tokens=self.input_tokens + self.output_tokens,
            created_at=self.created_at,
            updated_at=self.updated_at,
        )


def _title_from(request: str) -> str:
    line = " ".join(request.lstrip()[: _TITLE_LENGTH * 10].split())
    return line if len(line) <= _TITLE_LENGTH else line[: _TITLE_LENGTH - 1].rstrip() + "…"
