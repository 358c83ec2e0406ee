"""A session's own notebook, after what it took over from the sessions before it."""

from collections.abc import Iterator
from typing import NamedTuple

from turnledger.extension_handles import following
from turnledger.memory.checkpoints import sections_of
from turnledger.memory.events import Extracted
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

    def section(self, name: str) -> list[Quote]:
        """A section of the note, with what an extractor found for it."""
        found = [(e, e.data) for e in self.extracted if isinstance(e.data, Extracted)]
        if name == "in_progress" and found:
            # What was under way at an earlier extraction may have been finished since.
            latest = found[-1][0].stream, found[-1][1].until
            found = [(e, data) for e, data in found if (e.stream, data.until) == latest]
        extracted = [quote(data.text, event) for event, data in found if data.kind == name]
        return [*extracted, *sections_of(self.checkpoints)[name]][-_MOST_OF_A_LIST:]

    def key_files(self) -> list[Quote]:
        """Those changed come last, and in each group the latest comes last."""
        files = sorted(self.files.items(), key=lambda item: item[1].changed)[-_MOST_OF_A_LIST:]
        verbs = {True: "changed", False: "read"}
        return [Quote(f"{path} ({verbs[file.changed]})", file.places) for path, file in files]

    def places(self) -> Iterator[Place]:
        """The events from which a later session can recollect the same."""
        yield from ((record.stream, record.version) for record in self.knowledge)
        for name in sections_of(()):
            yield from (place for said in self.section(name) for place in said.places)
        for said in (*self.requests, *self.key_files()):
            yield from said.places
        # The last checkpoints to touch a list may have emptied it, and are then quoted nowhere.
        yield from ((event.stream, event.version) for event in self.checkpoints[-_MOST_OF_A_LIST:])


def recollect(stream: Stream[Session]) -> Recollection:
    own, earlier = following(stream, Notebook).state(), Notebook()
    for event in read_sound(stream.scope, own.continued.kept):
        earlier.take(event)
    requests: dict[str, Quote] = {}
    for request in (*earlier.requests, *own.requests):
        requests.setdefault(request.text, request)
    distinct = list(requests.values())
    del distinct[FIRST_REQUESTS:-LAST_REQUESTS]
    pinned = (
        (event, message_of(event)) for event in read_sound(stream.scope, own.continued.pinned)
    )
    return Recollection(
        earlier.checkpoints + own.checkpoints,
        earlier.knowledge + own.knowledge,
        earlier.extracted + own.extracted,
        distinct,
        earlier.files | own.files,
        [
            quote(as_pin(message), event)
            for event, message in pinned
            if message and not event.erased
        ],
    )


def as_pin(message: Message) -> str:
    return f"user: {message.text}" if message.role == "user" else transcript([message])
