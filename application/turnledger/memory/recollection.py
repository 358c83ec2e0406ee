"""A session's own notebook, after what it took over from the sessions before it."""

from collections.abc import Iterator
from typing import NamedTuple

from turnledger.extension_handles import following
from turnledger.memory.checkpoints import sections_of, still_needed
from turnledger.memory.events import Continued, Extracted, Passage, TakenOver
from turnledger.memory.notebook import FIRST_REQUESTS, LAST_REQUESTS, File, Notebook
from turnledger.memory.quotes import Place, Quote, quote, read_sound
from turnledger.stream import Stream
from turnledger_domain.events import Recorded
from turnledger_domain.knowledge import Record
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import message_of
from turnledger_domain.summaries.request import transcript

_MOST_OF_A_LIST = 40


class Recollection(NamedTuple):
    """`pins` are those of earlier sessions. The session's own are in its live context."""

    checkpoints: list[Recorded]
    knowledge: list[Record]
    extracted: list[Recorded]
    requests: list[Quote]
    files: dict[str, File]
    pins: list[Quote]
    passages: list[Recorded]

    def section(self, name: str) -> list[Quote]:
        """A section of the note, with what an extractor found for it."""
        found = [(e, e.data) for e in self.extracted if isinstance(e.data, Extracted)]
        if name == "in_progress" and found:
            # What was under way at an earlier extraction may have been finished since.
            latest = found[-1][0].stream, found[-1][1].until
            found = [(e, data) for e, data in found if (e.stream, data.until) == latest]
        extracted = [quote(data.text, event) for event, data in found if data.kind == name]
        return [*extracted[-_MOST_OF_A_LIST:], *sections_of(self.checkpoints)[name]]

    def taken_over(self, kind: Passage) -> list[Quote]:
        return [
            quote(event.data.text, event)
            for event in self.passages
            if isinstance(event.data, TakenOver) and event.data.kind == kind
        ]

    def key_files(self) -> list[Quote]:
        """Those changed come last, and in each group the latest comes last."""
        files = sorted(self.files.items(), key=lambda item: item[1].changed)[-_MOST_OF_A_LIST:]
        verbs = {True: "changed", False: "read"}
        return [Quote(f"{path} ({verbs[file.changed]})", file.places) for path, file in files]

    def places(self) -> Iterator[Place]:
        """The events from which a later session can recollect the same."""
        yield from ((record.stream, record.version) for record in self.knowledge)
        yield from ((event.stream, event.version) for event in still_needed(self.checkpoints))
        for name in ("completed", "in_progress"):
            yield from (place for said in self.section(name) for place in said.places)
        for said in (*self.requests, *self.key_files()):
            yield from said.places


class _Inheritance(Notebook):
    """What `Continued` points at. It holds until the next erasure, in whatever session."""

    def __init__(self, stream: Stream[Session], continued: Continued) -> None:
        super().__init__()
        self.read_for = continued, stream.erasures
        for event in read_sound(stream.scope, continued.kept):
            self.take(event)
        pinned = ((e, message_of(e)) for e in read_sound(stream.scope, continued.pinned))
        self.pins = [quote(as_pin(said), e) for e, said in pinned if said and not e.erased]


def recollect(stream: Stream[Session]) -> Recollection:
    own = following(stream, Notebook).state()
    earlier: _Inheritance | None = stream.folds.get(_Inheritance)
    if earlier is None or earlier.read_for != (own.continued, stream.erasures):
        earlier = stream.folds[_Inheritance] = _Inheritance(stream, own.continued)
    return Recollection(
        earlier.checkpoints + own.checkpoints,
        earlier.knowledge + own.knowledge,
        earlier.extracted + own.extracted,
        _distinct([*earlier.requests, *own.requests]),
        earlier.files | own.files,
        earlier.pins,
        own.taken_over,
    )


def _distinct(requests: list[Quote]) -> list[Quote]:
    """A request that is made again is the latest, unless it is one of the first."""
    first = {request.text: request for request in reversed(requests[:FIRST_REQUESTS])}
    latest: dict[str, Quote] = {}
    for request in reversed(requests):
        if request.text not in first and len(latest) < LAST_REQUESTS:
            latest.setdefault(request.text, request)
    opening = (request for request in requests[:FIRST_REQUESTS] if first[request.text] is request)
    return [*opening, *reversed(latest.values())]


def as_pin(message: Message) -> str:
    return f"user: {message.text}" if message.role == "user" else transcript([message])
