"""What a new session, or the next run of a routine, should be told."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from turnledger.core.commit import Stream
from turnledger.core.features import Features
from turnledger.core.scope import Scope
from turnledger.core.sessions import load
from turnledger.features.memory import carry, knowledge
from turnledger.features.memory.carry import Recollection, recollect
from turnledger.queries import catalog
from turnledger.queries.search import Hit
from turnledger.queries.search import search as search_for
from turnledger_domain.briefing import Briefing, Line, Quote, compose, lines
from turnledger_domain.errors import SessionNotFound, SessionQuarantined
from turnledger_domain.memory.knowledge import Entry
from turnledger_domain.session.aggregate import Session
from turnledger_domain.tokens import estimate_tokens
from turnledger_domain.values import Labels, checked_count, checked_id, checked_labels

ROUTINE = "routine"

_OPENING = "[From earlier sessions. Some of it may be out of date.]"
_RUNS_LOOKED_AT = 10
_OF_A_SUBAGENT = {"imported_from", "parent"}
_FACTS, _MESSAGES = 20, 5
_LAST_FILES = 10
_MESSAGES_LOOKED_AT = 30
_MOST_HITS_SIFTED = 2000
_LEAST_RELEVANCE = 0.3
_ALIKE = 0.8


def briefing(
    scope: Scope,
    features: Features,
    *,
    user: str | None,
    routine: str | None,
    labels: Labels | None,
    query: str | None,
    lead: Callable[[str | None, int], list[Line]] | None,
    session_id: str | None,
    budget: int,
) -> Briefing:
    """`lead` gives what was asked for by name, for a user and within a budget."""
    budget, labels = checked_count(budget, "budget"), checked_labels(labels)
    labels |= {} if routine is None else {ROUTINE: checked_id(routine, "routine")}
    user, possible = scope.user_filter(user)
    if not possible:
        return Briefing("")
    sources = _Sources(scope, user, labels)
    ranked = lead(user, budget * 2 // 3) if lead else []
    carried = partial(
        features.carried, occasion="briefing", budget=budget // 2, count=estimate_tokens
    )
    has_own_note = False
    background: list[Line] = []
    stream = None if session_id is None else load(replace(scope, user=user), session_id)
    if stream and stream.state.user == user:
        known = recollect(stream)
        decisions, others = carry.standing_lines(stream, known)
        ranked += carried(stream)
        ranked += [*decisions, *_note_lines(known), *others]
        background += lines("The user's requests", known.requests[-3:])
        background += lines("Key files", known.key_files())
        has_own_note = bool(known.checkpoints)
    relevant = [] if query is None else list(sources.matching(query))
    ranked += [line for line in relevant if line.heading != "Said earlier"]
    if labels or (query is None and lead is None and session_id is None):
        ranked += [] if has_own_note else sources.last_run(carried, requests=not session_id)
        decisions, others = carry.knowledge_lines(sources.knowledge())
        ranked += [*decisions, *others]
    ranked += [*background, *(line for line in relevant if line.heading == "Said earlier")]
    return compose(_OPENING, _once_each(ranked), budget, estimate_tokens)


def _once_each(ranked: list[Line]) -> list[Line]:
    first: dict[tuple[str, Quote], Line] = {}
    for line in ranked:
        first.setdefault((line.heading, line.quote), line)
    return list(first.values())


def _note_lines(known: Recollection) -> list[Line]:
    return [
        *lines("Notes for this time", known.section("notes")),
        *carry.state_lines(known),
        *lines("Load first", known.section("load"), latest_first=False),
        *lines("Work done", known.section("completed")[-5:]),
    ]


class _Sources:
    """What is shared, and what is this user's. With no user, that is what has no owner."""

    def __init__(self, scope: Scope, user: str | None, labels: Mapping[str, str]) -> None:
        self._scope, self._user, self._labels = scope, user, labels
        latest = catalog.sessions(scope, user=user, labels=labels, limit=None if labels else 100)
        self._selected = {s.id for s in latest}
        self._sessions = {s.id: s.labels for s in latest if s.user == user}
        entries = knowledge.entries(self._scope, user)
        self._live = [entry for entry in entries if entry.is_live]

    def knowledge(self) -> list[Entry]:
        return [entry for entry in self._live if not self._labels or self._is_selected(entry)]

    def matching(self, query: str) -> Iterator[Line]:
        """A query reaches past the labels for knowledge, since a fact may matter to any task."""
        at = {(r.stream.id, r.version): entry for entry in self._live for r in entry.records}
        # One user's ledger would hide where a shared fact is, which is how its entry is found.
        search = partial(
            search_for, replace(self._scope, user=None), query, user=self._user, role="fact"
        )
        facts = _relevant(search, _FACTS, lambda hit: _place(hit) in at)
        for order, entry in enumerate(at[_place(hit)] for hit in facts):
            yield Line(carry.heading_of(entry), carry.described(entry), order - _FACTS)
        for order, hit in enumerate(islice(self._said(query), _MESSAGES)):
            text = f"{hit.time:%Y-%m-%d}, {hit.role} in {hit.session_id}: {hit.snippet}"
            place = self._scope.stream(hit.session_id), hit.version
            yield Line("Said earlier", Quote(text, (place,)), order)

    def _said(self, query: str) -> Iterator[Hit]:
        """Agents retry calls and handoffs copy turns, so the best hits are often alike."""
        seen: list[set[str]] = []
        scope, user, roles = self._scope, self._user, ["user", "assistant"]
        search = partial(search_for, scope, query, user=user, labels=self._labels, role=roles)
        is_ours = cache(lambda id: user is not None or catalog.info(scope, id).user is None)
        for hit in _relevant(search, _MESSAGES_LOOKED_AT, lambda hit: is_ours(hit.session_id)):
            words = set(re.findall(r"\w+", hit.snippet.lower()))
            if any(len(words & other) >= _ALIKE * len(words | other) for other in seen):
                continue
            seen.append(words)
            yield hit

    def last_run(
        self, carried: Callable[[Stream[Session]], list[Line]], *, requests: bool
    ) -> list[Line]:
        """The latest note, and what was asked and touched in a later run that left none.

        The session that is being briefed may already exist, and has neither.
        """
        runs = list(self._runs())
        noted = next((known for _, known in runs if known.checkpoints), None)
        later = next((known for _, known in runs if known.requests and known is not noted), None)
        found = carried(runs[0][0]) if runs else []
        if known := noted or later:
            found += _note_lines(known)
        if later and requests:
            asked = [*later.requests[:1], *later.requests[1:][-2:]]
            found += lines("Asked last time", asked, latest_first=False)
            found += lines("Key files", later.key_files()[-_LAST_FILES:])
        return found

    def _runs(self) -> Iterator[tuple[Stream[Session], Recollection]]:
        # An imported sub-agent is part of its parent's run, and no user wrote its requests.
        runs = [id for id, labels in self._sessions.items() if not labels.keys() >= _OF_A_SUBAGENT]
        for id in runs[:_RUNS_LOOKED_AT]:
            try:
                stream = load(self._scope, id)
                known = recollect(stream)
            except (SessionNotFound, SessionQuarantined):
                continue
            if stream.state.user != self._user:  # It has been claimed since it was listed.
                continue
            yield stream, known
            if known.checkpoints:
                return

    def _is_selected(self, entry: Entry) -> bool:
        return any(r.stream.id in self._selected for r in entry.records)


def _relevant(
    search: Callable[..., list[Hit]], most: int, may_quote: Callable[[Hit], bool]
) -> list[Hit]:
    """A search with no user finds everyone's words, which must not crowd out the rest."""
    for limit in (most, most * 8, _MOST_HITS_SIFTED):
        found = search(limit=limit)
        hits = list(islice(filter(may_quote, found), most))
        if len(hits) == most or len(found) < limit:
            break
    return [hit for hit in hits if hit.score >= hits[0].score * _LEAST_RELEVANCE]


def _place(hit: Hit) -> tuple[str, int]:
    return hit.session_id, hit.version
