"""Gives each call an id that the provider accepts, keeping its own wherever that is possible."""

import re

_PORTABLE = re.compile(r"[A-Za-z0-9_-]{1,40}")
_UNPORTABLE_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")


class CallIds:
    """The ids of one request. Each depends only on those before it, so appending changes none.

    A call that came from this provider keeps any id that matches `accepted`, and with `reusable`
    may repeat one from an earlier exchange. Every other id is made to suit all providers.
    """

    def __init__(self, accepted: re.Pattern[str], *, reusable: bool) -> None:
        self._accepted = accepted
        self._reusable = reusable
        self._in_request: set[str] = set()
        self._in_exchange: set[str] = set()
        self._last_suffix: dict[str, int] = {}

    def begin_exchange(self) -> None:
        self._in_exchange = set()

    def claim(self, wanted: str, *, native: bool) -> str:
        accepted = self._accepted if native else _PORTABLE
        taken = self._in_exchange if native and self._reusable else self._in_request
        fits = accepted.fullmatch(wanted) and wanted.strip() and wanted not in taken
        given = wanted if fits else self._unused(wanted)
        self._in_request.add(given)
        self._in_exchange.add(given)
        return given

    def _unused(self, wanted: str) -> str:
        given = stem = _UNPORTABLE_CHARACTER.sub("_", wanted[:32]) or "call"
        while given in self._in_request:
            suffix = self._last_suffix[stem] = self._last_suffix.get(stem, 1) + 1
            given = f"{stem}_{suffix}"
        return given


def portable_name(name: str) -> str:
    """A tool's or a speaker's name, in the characters that every provider allows."""
    return _UNPORTABLE_CHARACTER.sub("_", name[:64]) or "unnamed"
