"""The days and months that a query names, in English or as ISO 8601."""

import re
from datetime import date
from typing import NamedTuple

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
