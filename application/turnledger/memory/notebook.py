"""What is certain about a session, folded from its events: the extractor that needs no model."""

from collections.abc import Iterable
from typing import NamedTuple

from turnledger.memory.events import (
    EVENTS,
    Bridged,
    Checkpointed,
    Continued,
    Extracted,
    TakenOver,
    Trigger,
)
from turnledger.memory.quotes import Place, Quote, quote
from turnledger.memory.touched_files import Touch, touched_by
from turnledger_domain.events import Recorded
from turnledger_domain.exchange import Exchange
from turnledger_domain.folds import Fold
from turnledger_domain.knowledge import Record, Remembered
from turnledger_domain.messages import Message
from turnledger_domain.runs import versions_in
from turnledger_domain.session import events as ev
from turnledger_domain.streams import StreamId

FIRST_REQUESTS, LAST_REQUESTS = 3, 200


class File(NamedTuple):
    """The places are the call and its result."""

    changed: bool
    places: tuple[Place, ...]


class Notebook(Fold):
    """It holds all of the checkpoints and knowledge, but only the first and the latest requests.

    The bridge runs at each compaction, archive, completed task and `Bridged` event. Its snapshot is
    derived here, which is why it can wait for open calls across a crash, and cannot fail halfway.
    """

    events = (*EVENTS, *ev.CORE_EVENTS)

    def __init__(self) -> None:
        self.checkpoints: list[Recorded] = []
        self.knowledge: list[Record] = []
        self.extracted: list[Recorded] = []
        self.requests: list[Quote] = []
        self.files: dict[str, File] = {}
        self.continued = Continued()
        self.taken_over: list[Recorded] = []
        self.wrote_back: set[StreamId] = set()
        self.extracted_until = 0
        self.has_news = False
        self.due: Trigger | None = None
        self.exchange = Exchange()
        self._calls: dict[str, tuple[list[Touch], Place]] = {}
        self._staged: dict[int, Recorded] = {}

    def apply(self, event: Recorded) -> None:
        self.exchange = ev.advance_exchange(self.exchange, event)
        self.take(event)
        self.due = self.due or _trigger(event)
        if self.due and not self.exchange.open:
            if self.has_news:
                self._bridge(self.due, event)
            self.due, self.has_news = None, False

    def take(self, event: Recorded) -> None:
        """Note an event's content. It may be of an earlier session."""
        if event.type == Remembered.event_type:
            self.wrote_back.add(event.stream)
        match data := event.data:
            case ev.Appended(staged=False):
                self._message(data.message, event)
            case ev.Appended(made_from=None):
                self._staged[event.version] = event
            case ev.Placed():
                self._place(versions_in(data.placed))
            case Checkpointed():
                self.checkpoints.append(event)
            case Remembered():
                self.knowledge.append(Record(event.stream, event.version, event.time, data))
            case Extracted():
                self.extracted.append(event)
            case Continued():
                self.continued = data
                self.wrote_back.update([event.stream] if data.wrote_back else [])
            case TakenOver():
                self.taken_over.append(event)
            case Bridged():
                self.extracted_until = max(self.extracted_until, data.extracted_until)
        self.has_news |= isinstance(data, ev.Appended | Checkpointed | Remembered | Extracted)

    def _place(self, versions: Iterable[int]) -> None:
        """A host may store a message before it knows where that goes. It counts once it is live."""
        for version in versions:
            if (event := self._staged.pop(version, None)) and (message := ev.message_of(event)):
                self._message(message, event)
                self.has_news = True

    def _message(self, message: Message, event: Recorded) -> None:
        place = event.stream, event.version
        if message.role == "user" and not message.erased and message.text.strip():
            self._request(quote(message.text, event), event)
        for call in message.tool_calls:
            self._calls[call.id] = touched_by(call), place
        if result := message.result:
            touches, called = self._calls.get(result.call_id, ((), place))
            if result.outcome != "unknown":
                self._calls.pop(result.call_id, None)
            # Only a tool's own word that it succeeded shows that a file was touched.
            if not (result.is_error or message.erased or result.outcome in ("unknown", "denied")):
                for touch in touches:
                    self._touch(touch, (called, place), event)

    def _request(self, request: Quote, event: Recorded) -> None:
        self.requests.append(request)
        del self.requests[FIRST_REQUESTS:-LAST_REQUESTS]

    def _touch(self, touch: Touch, places: tuple[Place, ...], event: Recorded) -> None:
        known = self.files.pop(touch.path, None)
        was_changed = known and known.changed and not touch.changed
        self.files[touch.path] = known if known and was_changed else File(touch.changed, places)

    def _bridge(self, trigger: Trigger, event: Recorded) -> None:
        """A snapshot ends at this event."""


def _trigger(event: Recorded) -> Trigger | None:
    match data := event.data:
        case Bridged():
            return data.trigger
        case ev.Compacted():
            return "compaction"
        case ev.Archived():
            return "end"
        case Checkpointed() if data.completed:
            return "task"
    return None
