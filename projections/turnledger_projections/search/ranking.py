"""Orders candidates by what they match, what is said around them, who spoke and when.

It is the same code for every database, so they rank alike.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from datetime import date
from math import fsum, pow
from typing import NamedTuple

from turnledger_projections.search.bm25 import LONG
from turnledger_projections.search.query import QUOTE, Near, Pointer, SearchQuery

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
_OF_SESSION = 0.2  # A session that has all of a query's words somewhere is about its subject.
_NAMED_SPEAKER = 1.5
_NAMED_ROLE = 1.25  # Less, as "my" may also ask what the assistant said of it.
_NAMED_DATE = 1
_BEST_MEANING = 1.25
_WHOLE_IDENTIFIER = 1.5  # To a model, its parts in any order are as good as the thing itself.
_WORDS_IN_FULL = 30
_MEANING = -1  # Beside the query's phrases, which are numbered from 0.

# "What did you suggest?" asks for the assistant's words, and "When is my flight?" for the user's.
# "How do I pay?" asks for nobody's.
_ROLES = {
    "assistant": re.compile(r"\b(?:did you|you (?:\w\w+[^e\W]ed|said|told|gave|wrote))\b", re.I),
    "user": re.compile(r"(?<!\bdo )(?<!can )(?<!ould )(?<!\S)(?:i|my)(?![^\s'\u2019?,])", re.I),
}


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
    query: SearchQuery,
    speakers: Set[str],
    by_words: Mapping[Pointer, Mapping[int, float]],
    by_meaning: Mapping[Pointer, Near],
) -> list[tuple[Pointer, float]]:
    """Best first, and of equals the newest. Facts with one id are there once.

    `speakers` has the query's words, any of which may be a speaker's name.
    """
    evidence = _scaled(by_words, by_meaning)
    placed = defaultdict[str, dict[int | None, dict[int, float]]](dict)
    anywhere = defaultdict[str, dict[int, float]](dict)
    for pointer, found in evidence.items():
        placed[pointer.stream][pointer.place], most = found, anywhere[pointer.stream]
        for phrase, value in found.items():
            if value > most.get(phrase, 0):
                most[phrase] = value
    of_session = {stream: _OF_SESSION * fsum(most.values()) for stream, most in anywhere.items()}
    periods, exact = periods_in(query.text), query.wording.identifiers
    role = next((role for role, cue in _ROLES.items() if cue.search(query.text)), None)

    def score(pointer: Pointer) -> float:
        # Each phrase counts once, at its best, so a run of weak matches never adds up to a strong.
        own, substance, near = evidence[pointer], _substance(pointer), placed[pointer.stream]
        best = own
        if pointer.place and len(near) > 1:
            # A long message says for itself what it is about.
            best, need = dict(own), substance * min(LONG / (pointer.words or 1), 1)
            for distance, share in _BORROWED.items():
                if neighbour := near.get(pointer.place + distance):
                    for phrase, value in neighbour.items():
                        if share * need * value > best.get(phrase, 0):
                            best[phrase] = share * need * value
        total = fsum(best.values()) + substance * of_session[pointer.stream]
        if pointer.role == role or (role == "user" and pointer.place is None):
            total *= _NAMED_ROLE
        if exact and not exact.isdisjoint(own):
            total += _WHOLE_IDENTIFIER
        if periods and any(period.holds(pointer.time) for period in periods):
            total += _NAMED_DATE
        is_named = pointer.speaker and not speakers.isdisjoint(pointer.speaker.split())
        return total * _NAMED_SPEAKER if is_named else total

    scores = list(map(score, evidence))
    lead = max(scores, default=0)
    totals = [
        (total + lead if QUOTE in found else total, pointer)
        for total, (pointer, found) in zip(scores, evidence.items(), strict=True)
    ]
    distinct: dict[bytes | int, tuple[Pointer, float]] = {}
    for total, pointer in sorted(totals, reverse=True):
        distinct.setdefault(pointer.fact or pointer.position, (pointer, total))
    return list(distinct.values())


def _substance(pointer: Pointer) -> float:
    """A bare "Thanks!" is seldom the answer, whatever it stands beside or a model likens it to."""
    if pointer.place is None or pointer.words >= _WORDS_IN_FULL:
        return 1
    return pow(max(pointer.words, 1) / _WORDS_IN_FULL, 0.25)


def _scaled(
    by_words: Mapping[Pointer, Mapping[int, float]], by_meaning: Mapping[Pointer, Near]
) -> dict[Pointer, dict[int, float]]:
    """The best match by words is worth 1, and the best by meaning a little more."""
    most = max((fsum(scores.values()) for scores in by_words.values()), default=1)
    evidence = {
        pointer: {phrase: score / most for phrase, score in scores.items()}
        for pointer, scores in by_words.items()
    }
    nearest = max((near.nearness for near in by_meaning.values()), default=1)
    for pointer, near in by_meaning.items():
        meaning = _BEST_MEANING * near.nearness / nearest * _substance(pointer)
        evidence.setdefault(pointer, {})[_MEANING] = meaning
    return evidence
