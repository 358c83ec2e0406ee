"""What code, not a summarizer, carries over a compaction or into another session."""

from collections.abc import Iterable, Sequence

from turnledger.extension_handles import AggregateHandle
from turnledger.memory import knowledge
from turnledger.memory.composing import Heading, Line, compose, lines, pinned
from turnledger.memory.quotes import Quote, as_places
from turnledger.memory.recollection import Recollection, recollect
from turnledger.scope import Scope
from turnledger.stream import Stream
from turnledger_domain.errors import AggregateNotFound, SessionQuarantined
from turnledger_domain.knowledge import Entry
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.compaction import Carried
from turnledger_domain.tokens import TokenCounter, estimate_tokens
from turnledger_infrastructure.logs import log

LEAST_BUDGET = 400

_FOUNDING_DECISIONS = 3
_OPENING = "[The following comes from the session's record, word for word.]"


def carried(stream: Stream[Session], budget: int, count: TokenCounter = estimate_tokens) -> Carried:
    """For a compaction. The requests and the work done are the summary's job."""
    known = recollect(stream)
    decisions, others = standing_lines(stream, known)
    ranked = [
        *pinned(known.pins),
        *tied_work(stream, budget * 2 // 3, count),
        *decisions[:1],
        *state_lines(known),
        *decisions[1:],
        *others,
    ]
    text = compose(_OPENING, ranked, budget, count)
    return Carried(str(text), text.sources)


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
    return list(standing)


def knowledge_lines(entries: Sequence[Entry]) -> tuple[list[Line], list[Line]]:
    """Lines for the decisions and for the rest. What a person or an agent recorded comes first."""

    def weight(order: int) -> tuple[bool, int, int]:
        return entries[order].extracted, -len(entries[order].records), -order

    ranked = sorted(range(len(entries)), key=weight)
    found = [Line(heading_of(entries[at]), described(entries[at]), at) for at in ranked]
    decisions = [line for line in found if line.heading == "Decisions"]
    return decisions, [line for line in found if line.heading != "Decisions"]


def heading_of(entry: Entry) -> Heading:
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


def tied_work(stream: Stream[Session], budget: int, count: TokenCounter) -> list[Line]:
    from turnledger.work.ties import WORK

    name = stream.state.labels.get(WORK)
    return work_lines(stream.scope, name, stream.state.user, budget, count) if name else []


def work_lines(
    scope: Scope, name: str, user: str | None, budget: int, count: TokenCounter
) -> list[Line]:
    """Anyone can set a session's label, so another user's work is not carried."""
    # Work is built on turnledger.extend, which is built on the session handle that uses this.
    from turnledger.work.aggregate import Work
    from turnledger.work.brief import brief

    try:
        work = AggregateHandle(scope, Work, name).state
    except (AggregateNotFound, SessionQuarantined) as error:
        log.warning("work_unreadable", detail=str(error))
        return []
    text, sources = brief(work, budget, count) if work.user in (None, user) else ("", ())
    quote = Quote(text, tuple(as_places(sources)))
    return [Line("Shared work", quote, claim="first")] if text else []
