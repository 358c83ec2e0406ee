"""What a session's successor is told in its first turn."""

from typing import NamedTuple

from turnledger.memory import carrying
from turnledger.memory.composing import Line, compose, lines, pinned
from turnledger.memory.events import Passage, TakenOver
from turnledger.memory.quotes import Briefing, Quote, as_sources
from turnledger.memory.recollection import Recollection
from turnledger.stream import Stream
from turnledger_domain.session import compaction
from turnledger_domain.session.aggregate import Session
from turnledger_domain.summaries.plain import without_requests
from turnledger_domain.tokens import TokenCounter, estimate_tokens, shorten

_LATEST_REQUESTS = 3
_MOST_CALLS, _LONGEST_CALL, _LONGEST_REPLY = 20, 200, 1000


class Terms(NamedTuple):
    """`summary` stands for the `covered` versions. The `moved` ones go on in the new session."""

    budget: int
    pins: bool = True
    summary: str = ""
    covered: frozenset[int] = frozenset()
    moved: frozenset[int] = frozenset()
    count: TokenCounter = estimate_tokens


def brief(
    old: Stream[Session], known: Recollection, pins: list[Quote], terms: Terms
) -> tuple[Briefing, list[TakenOver]]:
    """The briefing, and the parts of it that the next handoff could find nowhere else."""
    passages: dict[Passage, list[Quote]] = {
        "call": [*known.taken_over("call"), *_unknown_calls(old)][-_MOST_CALLS:],
        "summary": _summaries(old, terms) or known.taken_over("summary"),
        "reply": _last_reply(old, known, terms),
    }
    # A summary made without a model is mostly the requests again.
    asked = [request.text for request in known.requests]
    told = (q._replace(text=without_requests(q.text, asked)) for q in passages["summary"])
    summary = lines("Summary", [quote for quote in told if quote.text])
    requests = _requests(old, known, pins, terms)
    decisions, others = carrying.standing_lines(old, known)
    work_budget = max(terms.budget // 3, min(terms.budget // 2, carrying.LEAST_BUDGET))
    ranked = [
        *pinned(pins),
        *carrying.tied_work(old, work_budget, terms.count),
        *decisions[:1],
        *lines("Calls that may have run", passages["call"]),
        *requests[-1:],
        *carrying.state_lines(known),
        # The guard has set room aside for the summary that it has just had written.
        *(line._replace(claim="first") if terms.summary else line for line in summary),
        *requests[:-1][:_LATEST_REQUESTS],
        *decisions[1:],
        *lines("Notes for this time", known.section("notes")),
        *lines("Load first", known.section("load"), latest_first=False),
        *lines("Last reply", passages["reply"]),
        *requests[:-1][_LATEST_REQUESTS:],
        *others,
        *lines("Work done", known.section("completed")),
        *lines("Key files", known.key_files()),
    ]
    lead = f"[This session carries on from session {old.id.id}, where the whole history is kept.]"
    briefing = compose(lead, ranked, terms.budget, terms.count)
    kept = ((kind, quote) for kind, quotes in passages.items() for quote in quotes)
    return (
        briefing or Briefing(shorten(lead, terms.budget, terms.count)),
        [TakenOver(kind, quote.text, as_sources(quote.places)) for kind, quote in kept],
    )


def _requests(
    old: Stream[Session], known: Recollection, pins: list[Quote], terms: Terms
) -> list[Line]:
    """The latest first, without those that the new session will have anyway."""
    quoted = {place for pin in pins for place in pin.places}
    moved = {old.state.live[version].text for version in terms.moved}
    asked = [q for q in known.requests if q.places[0] not in quoted and q.text not in moved]
    return lines("The user's requests", asked)


def _summaries(old: Stream[Session], terms: Terms) -> list[Quote]:
    live = old.state.live
    if terms.summary and not any(live[version].erased for version in terms.covered):
        return [Quote(terms.summary, tuple((old.id, version) for version in terms.covered))]
    summaries = (m for m in live.values() if m.role == "summary" and not m.erased)
    return [Quote(compaction.written(m), ((old.id, m.version),)) for m in summaries]


def _unknown_calls(old: Stream[Session]) -> list[Quote]:
    calls = (old.state.describe(slot.ref) for slot in old.state.unknown)
    return [
        Quote(shorten(f"{call.name}({call.arguments})", _LONGEST_CALL), ((old.id, call.version),))
        for call in calls
    ]


def _last_reply(old: Stream[Session], known: Recollection, terms: Terms) -> list[Quote]:
    """With no checkpoint to say how things stand, the last reply is the best sign of it."""
    if known.section("state") or terms.moved:
        return []
    replies = [m for m in old.state.live.values() if m.role == "assistant" and m.text.strip()]
    if not replies:
        return known.taken_over("reply")
    last = replies[-1]
    quote = Quote(shorten(last.text, _LONGEST_REPLY), ((old.id, last.version),))
    return [] if last.erased else [quote]
