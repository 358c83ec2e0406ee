"""Fits quotes under headings into a budget. Each knows its events, so that erasure follows it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

from msgspec import Struct
from msgspec.structs import astuple

from turnledger_domain.events import Recorded, Source
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import StreamId
from turnledger_domain.tokens import TokenCounter, fair_shares, shorten
from turnledger_domain.values import MAX_DEPTH

Place: TypeAlias = tuple[StreamId, int]

_FEATURES = ""  # Where the texts that features have fitted go, each under its own heading.
_HEADINGS = (
    "Pinned",
    "Goal",
    "The user's requests",
    "Asked last time",
    "Decisions",
    "Known",
    "Summary",
    "Work done",
    "Current state",
    "Last reply",
    "Pending",
    "Blockers",
    "Calls that may have run",
    _FEATURES,
    "Key files",
    "Notes for this time",
    "Load first",
    "Said earlier",
)
"""In the order in which they are shown."""

_WEIGHTS: dict[str, int] = {"Decisions": 4, "The user's requests": 4, "Summary": 2, "Known": 2}
_PROSE = ("Summary", "Last reply")
_SHORTEST_EXCERPT = 40
_PARTIAL = " (some left out)"


class Quote(NamedTuple):
    text: str
    places: tuple[Place, ...] = ()


class Briefing(str):
    """Text to inject, or to give as a message or a parameter. It is erased with what it quotes.

    So is its sum with other text. Any other edit, such as an f-string, gives plain text.
    """

    sources: tuple[Source, ...]

    def __new__(cls, text: str, sources: Iterable[Source] = ()) -> Self:
        briefing = super().__new__(cls, text)
        briefing.sources = tuple(sources)
        return briefing

    def __add__(self, other: str) -> "Briefing":
        if not isinstance(other, str):
            return NotImplemented
        return Briefing(f"{self}{other}", (*self.sources, *sources_in(other)))

    def __radd__(self, other: str) -> "Briefing":
        if not isinstance(other, str):
            return NotImplemented
        return Briefing(f"{other}{self}", (*sources_in(other), *self.sources))


def sources_in(value: object, depth: int = 0) -> tuple[Source, ...]:
    """Those of each briefing in a JSON value or a message's blocks."""
    if isinstance(value, str) or depth > MAX_DEPTH:
        return value.sources if isinstance(value, Briefing) else ()
    if isinstance(value, Struct):
        value = astuple(value)
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list | tuple):
        return ()
    assert isinstance(items, Iterable)
    return tuple(dict.fromkeys(s for item in items for s in sources_in(item, depth + 1)))


def quote(text: str, event: Recorded) -> Quote:
    return Quote(text, ((event.stream, event.version),))


def as_sources(places: Iterable[Place]) -> tuple[Source, ...]:
    versions = defaultdict[StreamId, list[int]](list)
    for stream, version in places:
        versions[stream].append(version)
    return tuple(Source.of(*found, stream=stream) for stream, found in versions.items())


def as_places(sources: Iterable[Source]) -> list[Place]:
    named = ((StreamId.parse(source.stream), source.versions) for source in sources)
    return [(stream, version) for stream, runs in named if stream for version in versions_in(runs)]


class Line(NamedTuple):
    """`order` places it under its heading, and `claim` says how it gets its room.

    A `pinned` line is kept whole, beyond any budget. A `first` one is served before the rest, if it
    fits whole. The headings then share what is left, so that none crowds out another. A `fitted`
    one is a `first` that its maker has laid out: it is shown as it is or not at all.
    """

    heading: str
    quote: Quote
    order: int = 0
    claim: Literal["pinned", "fitted", "first", "shared"] = "shared"


def lines(heading: str, quotes: Sequence[Quote], *, latest_first: bool = True) -> list[Line]:
    """By importance. They are shown in their own order."""
    listed = [Line(heading, quote, order) for order, quote in enumerate(quotes)]
    return listed[::-1] if latest_first else listed


def pinned(quotes: Sequence[Quote]) -> list[Line]:
    return [Line("Pinned", quote, order, "pinned") for order, quote in enumerate(quotes)]


def fitted(heading: str, text: Briefing) -> list[Line]:
    said = Quote(str(text), tuple(as_places(text.sources)))
    return [Line(heading, said, claim="fitted")] if text else []


def compose(
    opening: str, by_importance: Iterable[Line], budget: int, count: TokenCounter
) -> Briefing:
    given = list(by_importance)
    pins = [line for line in given if line.claim == "pinned"]
    rest = [line for line in given if line.claim != "pinned"]
    budget += count(_render("", pins, pins))
    chosen = _Room(rest, budget - count(_render(opening, pins, pins)), count).fill()
    # Counts of parts need not add up to the count of the whole.
    while chosen and count(_render(opening, pins + chosen, given)) > budget:
        chosen.pop()
    if not (chosen := pins + chosen):
        return Briefing("")
    places = (place for line in chosen for place in line.quote.places)
    return Briefing(_render(opening, chosen, given), as_sources(places))


class _Room:
    """Grants tokens to lines, which it knows by their index."""

    def __init__(self, given: Sequence[Line], tokens: int, count: TokenCounter) -> None:
        self._given, self._left, self._count = given, tokens, count
        self._costs = [count(f"{_shown(line)}\n") for line in given]
        self._granted: dict[int, int] = {}
        self._opened: set[str] = set()

    def fill(self) -> list[Line]:
        """What fits, in the order in which it got its room."""
        waiting = defaultdict[str, list[int]](list)
        for index, line in enumerate(self._given):
            if line.claim in ("fitted", "first") and self._need(index) <= self._left:
                self._grant(index, self._left)
            else:
                waiting[line.heading].append(index)
        needs = [self._need(first) + self._cost(more) for first, *more in waiting.values()]
        shares = fair_shares(needs, self._left, [_WEIGHTS.get(name, 1) for name in waiting])
        for indexes, share in zip(waiting.values(), shares, strict=True):
            self._spend(share, indexes)
        for index in range(len(self._given)):
            self._grant(index, self._left)
        return [self._cut(index, tokens) for index, tokens in self._granted.items()]

    def _spend(self, share: int, indexes: Sequence[int]) -> None:
        """One long line leaves half of the share to those after it, if they need that much."""
        later = self._cost(indexes)
        for index in indexes:
            later -= self._costs[index]
            most = max(share // 2, share - later, min(share, 2 * _SHORTEST_EXCERPT))
            share -= self._grant(index, most)

    def _grant(self, index: int, most: int) -> int:
        """Give a line up to `most` tokens more, if it then fits or makes an excerpt."""
        line, cost, had = self._given[index], self._costs[index], self._granted.get(index, 0)
        title = self._need(index) - cost
        tokens = min(cost, had + most - title)
        if tokens < cost and (tokens < _SHORTEST_EXCERPT or line.claim == "fitted"):
            return 0
        self._granted[index] = tokens
        self._opened.add(line.heading)
        self._left -= title + tokens - had
        return title + tokens - had

    def _need(self, index: int) -> int:
        heading = self._given[index].heading
        remark = "" if _is_prose(self._given[index]) else _PARTIAL
        title = 0 if heading in self._opened else self._count(f"\n## {heading}{remark}\n")
        return title + self._costs[index]

    def _cost(self, indexes: Iterable[int]) -> int:
        return sum(self._costs[index] for index in indexes)

    def _cut(self, index: int, tokens: int) -> Line:
        line, cost = self._given[index], self._costs[index]
        if tokens == cost:
            return line
        text = shorten(line.quote.text, tokens - cost + self._count(line.quote.text), self._count)
        return line._replace(quote=line.quote._replace(text=text))


def _render(opening: str, chosen: Sequence[Line], given: Sequence[Line]) -> str:
    parts = [opening] if opening else []
    others = dict.fromkeys(line.heading for line in given if line.heading not in _HEADINGS)
    for heading in (name for known in _HEADINGS for name in ([known] if known else others)):
        if under := sorted((x for x in chosen if x.heading == heading), key=lambda x: x.order):
            is_partial = len(under) < sum(line.heading == heading for line in given)
            title = f"## {heading}{_PARTIAL if is_partial else ''}"
            parts.append("\n".join([title, *map(_shown, under)]))
    return "\n\n".join(parts)


def _is_prose(line: Line) -> bool:
    return line.heading in _PROSE or line.claim == "fitted"


def _shown(line: Line) -> str:
    """A fence keeps the headings and lists of a quote from passing for ours, and changes none."""
    text, bullet = line.quote.text, "" if _is_prose(line) else "- "
    if line.claim == "fitted" or not re.search(r"[\r\n]|^\s*(#|```)", text):
        return bullet + text
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
