"""Orders candidates by what they match, what is said around them, who spoke and when.

It is the same code for every database, so they rank alike.
"""

import re
from collections.abc import Mapping
from datetime import date
from math import fsum, pow
from typing import NamedTuple

from turnledger_projections.search.analyzer import identifier_phrases, query_phrases
from turnledger_projections.search.query import Pointer

_MONTHS = "January February March April May June July August September October November December"
_NUMBERS = {name.lower(): number for number, name in enumerate(_MONTHS.split(), 1)}
_MONTH, _DAY = f"(?P<month>{'|'.join(_NUMBERS)})", r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4})"
_SPELLINGS = [
    # The edges keep out a date that is part of a path or an identifier.
    re.compile(rf"(?<![\w/.-]){spelling}(?![\w/-]|\.\w)", re.IGNORECASE | re.ASCII)
    for spelling in (
        rf"{_YEAR}-(?P<month>\d\d)(?:-(?P<day>\d\d))?",
        rf"{_DAY} (?:of )?{_MONTH}(?:,? ?{_YEAR})?",
        rf"{_MONTH} {_DAY}(?:(?:, ?| ){_YEAR})?",
        rf"{_MONTH},? {_YEAR}",
        rf"(?:in|of|during|last|early|late) {_MONTH}",  # Alone, "may" and "march" are verbs.
    )
]
_MOST = 8
_EPOCH, _MICROSECONDS_A_DAY = date(1970, 1, 1).toordinal(), 86_400_000_000

# An answer seldom repeats the words of its question. By the distance to the neighbour:
_BORROWED = {-1: 0.7, 1: 0.7, -2: 0.5, 2: 0.5}
_NAMED_SPEAKER = 1.5
_NAMED_DATE = 0.5
_WHOLE_IDENTIFIER = 1  # To a model, its parts in any order are as good as the thing itself.
_WORDS_IN_FULL = 30
_MEANING = -1  # Beside the query's phrases, which are numbered from 0.


class Period(NamedTuple):
    year: int | None
    month: int
    day: int | None

    def holds(self, microseconds: int) -> bool:
        """A day takes in the one on each side, as the asker's time zone is not known."""
        sent = _EPOCH + microseconds // _MICROSECONDS_A_DAY
        days = (sent - 1, sent, sent + 1) if self.day else (sent,)
        return any(self._is(date.fromordinal(n)) for n in days if 0 < n <= date.max.toordinal())

    def _is(self, day: date) -> bool:
        return (day.year, day.month, day.day) == (
            self.year or day.year,
            self.month,
            self.day or day.day,
        )


def periods_in(query: str) -> list[Period]:
    periods, rest = [], " ".join(query.split())
    for spelling in _SPELLINGS:
        for found in spelling.finditer(rest):
            year, month, day = map(found.groupdict().get, ("year", "month", "day"))
            number = _NUMBERS.get(found["month"].lower()) or int(month or 0)
            periods.append(Period(int(year) if year else None, number, int(day) if day else None))
        rest = spelling.sub("|", rest)
    return periods[:_MOST]


def rank(
    query: str, by_words: Mapping[Pointer, Mapping[int, float]], by_meaning: Mapping[Pointer, float]
) -> list[tuple[Pointer, float]]:
    """Best first, and of equals the newest. Facts with one id are there once."""
    evidence = _scaled(by_words, by_meaning)
    placed = {(pointer.stream, pointer.place): found for pointer, found in evidence.items()}
    phrases, periods = query_phrases(query), periods_in(query)
    asked, identifiers = set(phrases), identifier_phrases(query)
    exact = {number for number, phrase in enumerate(phrases) if phrase in identifiers}

    def score(pointer: Pointer) -> float:
        # Each phrase counts once, at its best, so a run of weak matches never adds up to a strong.
        best, substance = dict(evidence[pointer]), _substance(pointer)
        for distance, share in _BORROWED.items() if pointer.place else ():
            neighbour = placed.get((pointer.stream, (pointer.place or 0) + distance), {})
            for phrase, value in neighbour.items():
                if share * substance * value > best.get(phrase, 0):
                    best[phrase] = share * substance * value
        total = fsum(best.values())
        if not exact.isdisjoint(evidence[pointer]):
            total += _WHOLE_IDENTIFIER
        if any(period.holds(pointer.time) for period in periods):
            total += _NAMED_DATE
        return total if asked.isdisjoint(pointer.speaker.split()) else total * _NAMED_SPEAKER

    distinct: dict[bytes | int, tuple[Pointer, float]] = {}
    for total, pointer in sorted(((score(pointer), pointer) for pointer in evidence), reverse=True):
        distinct.setdefault(pointer.fact or pointer.position, (pointer, total))
    return list(distinct.values())


def _substance(pointer: Pointer) -> float:
    """A bare "Thanks!" is seldom the answer, whatever it stands beside or a model likens it to."""
    if pointer.place is None:
        return 1
    return pow(min(max(pointer.words, 1) / _WORDS_IN_FULL, 1), 0.25)


def _scaled(
    by_words: Mapping[Pointer, Mapping[int, float]], by_meaning: Mapping[Pointer, float]
) -> dict[Pointer, dict[int, float]]:
    """The best match by words and the best by meaning are each worth 1."""
    most = max((fsum(scores.values()) for scores in by_words.values()), default=1)
    evidence = {
        pointer: {phrase: score / most for phrase, score in scores.items()}
        for pointer, scores in by_words.items()
    }
    nearest = max(by_meaning.values(), default=1)
    for pointer, nearness in by_meaning.items():
        evidence.setdefault(pointer, {})[_MEANING] = nearness / nearest * _substance(pointer)
    return evidence
