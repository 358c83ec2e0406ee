"""What code, not a summarizer, carries over a compaction or into another session."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from turnledger.core.aggregates import following
from turnledger.core.commit import Stream
from turnledger.core.scope import Scope
from turnledger.features.memory import knowledge
from turnledger_domain.blocks import Text
from turnledger_domain.briefing import (
    Briefing,
    Line,
    Place,
    Quote,
    as_places,
    as_sources,
    lines,
    pinned,
    quote,
)
from turnledger_domain.errors import Erased, LogRewound, SessionQuarantined
from turnledger_domain.events import Recorded, Source
from turnledger_domain.memory.events import Continued, Extracted, Passage, TakenOver
from turnledger_domain.memory.knowledge import Entry, Record
from turnledger_domain.memory.note import sections_of, still_needed
from turnledger_domain.memory.notebook import FIRST_REQUESTS, LAST_REQUESTS, File, Notebook
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import message_of
from turnledger_domain.summaries.request import transcript
from turnledger_domain.tokens import TokenCounter
from turnledger_infrastructure.logs import log

_MOST_OF_A_LIST = 40

_FOUNDING_DECISIONS = 3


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


def for_compaction(stream: Stream[Session]) -> list[Line]:
    """The requests and the work done are the summary's job."""
    known = recollect(stream)
    decisions, others = standing_lines(stream, known)
    return [*pinned(known.pins), *decisions[:1], *state_lines(known), *decisions[1:], *others]


def behind_briefing(stream: Stream[Session], injection: int) -> list[tuple[Message, Place]] | None:
    """What a handoff's briefing told, apart from what is carried beside every summary."""
    if following(stream, Notebook).state().continued.briefing != injection:
        return None
    known = recollect(stream)
    earlier: _Inheritance = stream.folds[_Inheritance]
    told = [
        *(("", said) for said in known.taken_over("summary")),
        *(("This call may have run: ", said) for said in known.taken_over("call")),
    ]
    found = [
        *((Message("summary", (Text(lead + said.text),)), said) for lead, said in told),
        *((Message.user(said.text), said) for said in earlier.requests),
        *((Message.assistant(said.text), said) for said in known.taken_over("reply")),
    ]
    return [(message, said.places[0]) for message, said in found]


def pins_taken_over(stream: Stream[Session], count: TokenCounter) -> int:
    """The tokens that are carried beyond any budget."""
    return sum(count(pin.text) for pin in recollect(stream).pins)


def standing_lines(stream: Stream[Session], known: Recollection) -> tuple[list[Line], list[Line]]:
    """The first decisions lead, since later ones build on them and a summary loses them first."""
    entries = _standing(stream, known)
    decisions, others = knowledge_lines(entries)
    stated = (line for line in decisions if not entries[line.order].extracted)
    founding = sorted(stated, key=lambda line: line.order)[:_FOUNDING_DECISIONS]
    later = [line for line in decisions if line not in founding]
    return [*(line._replace(claim="first") for line in founding[:1]), *founding[1:], *later], others


def _standing(stream: Stream[Session], known: Recollection) -> list[Entry]:
    """What the session and those before it recorded, in order, or what has superseded that."""
    reachable = knowledge.reachable(stream, known.knowledge) if known.knowledge else []
    by_id = {id: entry for entry in reachable for id in entry.ids}
    standing: dict[Entry, None] = {}
    for entry in filter(None, (by_id.get(record.data.id) for record in known.knowledge)):
        while entry.superseded_by:
            entry = entry.superseded_by
        standing[entry] = None
    return [entry for entry in standing if entry.is_live]


def knowledge_lines(entries: Sequence[Entry]) -> tuple[list[Line], list[Line]]:
    """Lines for the decisions and for the rest. What a person or an agent recorded comes first."""

    def weight(order: int) -> tuple[bool, int, int]:
        return entries[order].extracted, -len(entries[order].records), -order

    ranked = sorted(range(len(entries)), key=weight)
    found = [Line(heading_of(entries[at]), described(entries[at]), at) for at in ranked]
    decisions = [line for line in found if line.heading == "Decisions"]
    return decisions, [line for line in found if line.heading != "Decisions"]


def heading_of(entry: Entry) -> str:
    return "Decisions" if entry.records[0].data.kind == "decision" else "Known"


def described(entry: Entry) -> Quote:
    said = entry.knowledge()
    remarks = [
        said.path if said.path and said.path not in said.text else None,
        said.why and f"why: {said.why}",
        "extracted by a model" if said.extracted else None,
        f"another entry disagrees on {said.key}" if said.conflicts else None,
    ]
    text = said.text if said.kind == "decision" else f"{said.kind.capitalize()}: {said.text}"
    text += f" ({'; '.join(filter(None, remarks))})" if any(remarks) else ""
    return Quote(text, tuple((record.stream, record.version) for record in entry.quoted))


def state_lines(known: Recollection) -> Iterable[Line]:
    yield from lines("Goal", known.section("goal"))
    yield from lines("Current state", known.section("state"))
    yield from lines("Pending", known.section("in_progress"), latest_first=False)
    yield from lines("Blockers", known.section("blockers"), latest_first=False)


def still_quotable(scope: Scope, text: object) -> tuple[Source, ...]:
    """The sources of a briefing, which may have been made some time ago."""
    events = read_sound(scope, text.sources) if isinstance(text, Briefing) else []
    if any(event.erased for event in events):
        raise Erased("Part of that briefing has been erased since it was made. Ask for a new one.")
    return as_sources((event.stream, event.version) for event in events)


def read_sound(scope: Scope, sources: Iterable[Source]) -> list[Recorded]:
    """Events of other sessions. One that is damaged, or not in this store, stops no other."""
    found, unsound = [], set()
    for stream, version in as_places(sources):
        if stream.tenant == scope.tenant and stream not in unsound:
            try:
                found.append(scope.log.reader.at(stream, version))
            except (SessionQuarantined, LogRewound):
                unsound.add(stream)
                detail = f"{stream} is damaged or missing, so not all of it can be quoted."
                log.warning("source_unreadable", session=stream.id, detail=detail)
    return found
