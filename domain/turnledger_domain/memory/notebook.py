"""What is certain about a session, folded from its events: the extractor that needs no model."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from turnledger_domain.blocks import ToolCall
from turnledger_domain.briefing import Place, Quote, quote
from turnledger_domain.events import Recorded
from turnledger_domain.exchange import Exchange
from turnledger_domain.folds import Fold
from turnledger_domain.memory.events import (
    EVENTS,
    Bridged,
    Checkpointed,
    Continued,
    Extracted,
    TakenOver,
    Trigger,
)
from turnledger_domain.memory.knowledge import Record, Remembered
from turnledger_domain.messages import Message
from turnledger_domain.runs import versions_in
from turnledger_domain.session import events as ev
from turnledger_domain.streams import StreamId

_PATH_KEY = re.compile(
    r"(|file|notebook|target|absolute|output)_?(path|file|filename|name)s?", re.I
)
_CHANGES = re.compile(
    r"write|edit|create|patch|save|replace|insert|delete|remove|move|append", re.I
)
_PATCHED = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", re.MULTILINE)
_MAY_NAME_A_FILE = re.compile(r"path|file", re.I)
_LONGEST_PATH = 1024

FIRST_REQUESTS, LAST_REQUESTS = 3, 200


class Touch(NamedTuple):
    path: str
    changed: bool


def touched_by(call: ToolCall) -> list[Touch]:
    if not _MAY_NAME_A_FILE.search(call.arguments):
        return []
    try:
        arguments = msgspec.json.decode(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        arguments = {"input": call.arguments}
    if not isinstance(arguments, dict) or "url" in arguments or "method" in arguments:
        return []
    changes = bool(_CHANGES.search(call.name)) and arguments.get("command") != "view"
    touches = []
    for key, value in arguments.items():
        for text in value if isinstance(value, list) else [value]:
            if not isinstance(text, str):
                continue
            if _PATH_KEY.fullmatch(key) and _MAY_NAME_A_FILE.search(key):
                touches.append(Touch(text, changes))
            elif key in ("input", "patch", "command", "cmd") and "*** Begin Patch" in text:
                touches += [Touch(path.strip(), True) for path in _PATCHED.findall(text)]
    return [t for t in touches if 0 < len(t.path) <= _LONGEST_PATH and t.path.isprintable()]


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
            case ev.Cleared():
                self.checkpoints, self.extracted, self.requests, self.taken_over = [], [], [], []
                self.files, self.continued, self._staged = {}, Continued(), {}
                self.knowledge = [r for r in self.knowledge if not r.data.extracted]
                self.extracted_until = event.version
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
