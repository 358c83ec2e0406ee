"""The line of a hit that shows why it was found."""

from collections import Counter, deque
from collections.abc import Iterable
from itertools import islice

from turnledger_projections.search.analyzer import Match, Matcher, excerpts, slices

_WIDTH = 160


def snippet(text: str, matcher: Matcher, excerpt: int = 0) -> str:
    """One line of the text, around the place where most of the query's words stand closest.

    If the text has none of them, the line starts with the excerpt of that number.
    """
    if len(line := _one_line(text)) <= _WIDTH:
        return line
    if found := _densest(matcher.matches(line)):
        start = found.start - max(_WIDTH - len(found), 0) // 3
    else:
        before = _one_line("".join(islice(excerpts(text), excerpt)))
        start = len(before) + bool(before)
    start = max(0, min(start, len(line) - _WIDTH))
    end = start + _WIDTH
    return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")


def _densest(matches: Iterable[Match]) -> range | None:
    near, counts, best, found = deque[Match](), Counter[str](), (0, 0), None
    for match in matches:
        near.append(match)
        for each in match.stems:
            counts[each] += 1
        while len(near) > 1 and (
            match.end - near[0].start > _WIDTH or all(counts[each] > 1 for each in near[0].stems)
        ):
            for each in near.popleft().stems:
                counts[each] -= 1
        # The longer a word is, the rarer it tends to be.
        weight = sum(len(each) for each, count in counts.items() if count)
        if (merit := (weight, near[0].start - match.end)) > best:
            best, found = merit, range(near[0].start, match.end)
    return found


def _one_line(text: str) -> str:
    if text.isprintable() and "  " not in text:
        return text.strip()
    return " ".join(filter(None, (" ".join(part.split()) for part in slices(text))))
