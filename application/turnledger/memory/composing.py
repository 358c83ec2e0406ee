"""Fits quotes under headings into a budget. What is quoted is word for word, or visibly cut."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from turnledger.memory.quotes import Briefing, Quote, as_sources
from turnledger_domain.tokens import TokenCounter, shorten

_SHORTEST_EXCERPT = 40
_SHARE_OF_ONE = 3
_HEADINGS = (
    *("Pinned", "Goal", "The user's requests", "Decisions", "Known", "Summary", "Work done"),
    *("Current state", "Pending", "Blockers", "Calls that may have run", "Shared work"),
    *("Key files", "Notes for this time", "Load first", "Said earlier"),
)


class Line(NamedTuple):
    """`order` places it under its heading. An `essential` one is kept whole, beyond any budget.

    A `fitted` one has been cut to size by its maker, and is not cut again.
    """

    heading: str
    quote: Quote
    order: int = 0
    essential: bool = False
    fitted: bool = False


def lines(heading: str, quotes: Sequence[Quote], *, essential: bool = False) -> list[Line]:
    """The last matters most, so it comes first here. They are shown in their own order."""
    return [Line(heading, q, order, essential) for order, q in reversed(list(enumerate(quotes)))]


def compose(
    opening: str, by_importance: Iterable[Line], budget: int, count: TokenCounter
) -> Briefing:
    given = list(by_importance)
    essential = [line for line in given if line.essential]
    budget += count(_render("", essential))
    chosen = _choose(opening, given, budget, count)
    # Counts of parts need not add up to the count of the whole.
    while len(chosen) > len(essential) and count(_render(opening, chosen)) > budget:
        chosen.pop()
    if not chosen:
        return Briefing("")
    places = (place for line in chosen for place in line.quote.places)
    return Briefing(_render(opening, chosen), as_sources(places))


def _choose(opening: str, given: list[Line], budget: int, count: TokenCounter) -> list[Line]:
    chosen = [line for line in given if line.essential]
    left = budget - count(_render(opening, chosen))
    costs = [(line, count(f"- {line.quote.text}\n")) for line in given if not line.essential]
    crowded = sum(cost for _, cost in costs) > left
    most = max(left // _SHARE_OF_ONE, _SHORTEST_EXCERPT) if crowded else left
    headings = {line.heading for line in chosen}
    for line, cost in costs:
        heading = 0 if line.heading in headings else count(f"\n## {line.heading}\n")
        room = left - heading if line.fitted else min(left - heading, most)
        if cost > room >= _SHORTEST_EXCERPT and not line.fitted:
            excerpt = shorten(line.quote.text, room - 3, count)
            line, cost = line._replace(quote=Quote(excerpt, line.quote.places)), room
        if cost <= room:
            chosen.append(line)
            headings.add(line.heading)
            left -= heading + cost
    return chosen


def _render(opening: str, chosen: Sequence[Line]) -> str:
    parts = [opening] if opening else []
    for heading in _HEADINGS:
        under = sorted((line for line in chosen if line.heading == heading), key=lambda x: x.order)
        bullet = "" if heading in ("Summary", "Shared work") else "- "
        if under:
            parts.append("\n".join([f"## {heading}", *(bullet + x.quote.text for x in under)]))
    return "\n\n".join(parts)
