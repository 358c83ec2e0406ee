"""Collects warnings about a file, so that a thousand alike take no more room than a few."""

from collections import Counter

from turnledger_domain.values import clean_text
from turnledger_infrastructure.transcripts.conversation import at_line

_MOST_ALIKE = 20


class Remarks:
    def __init__(self) -> None:
        self._lines: dict[str, dict[int, None]] = {}
        self._counts = Counter[str]()
        self._first: dict[str, int] = {}

    def add(self, line: int, text: str) -> None:
        self._lines.setdefault(text, {})[line] = None

    def skipped(self, line: int, what: str) -> None:
        """Count a line that is left out. `what` follows the words `Skipped 3 lines`."""
        self._first.setdefault(what, line)
        self._counts[what] += 1

    def unknown(self, line: int, kind: object) -> None:
        named = isinstance(kind, str) and (len(self._counts) < 100)
        self.skipped(line, f"of unknown type {str(kind)[:60]!r}" if named else "of no known type")

    def listed(self) -> list[str]:
        found = []
        for text, lines in self._lines.items():
            ordered = sorted(lines)
            found += [(line, text) for line in ordered[:_MOST_ALIKE]]
            if rest := ordered[_MOST_ALIKE:]:
                found.append((rest[0], f"{text} The same goes for {len(rest) - 1} later lines."))
        for what, count in self._counts.items():
            lines_of = "1 line" if count == 1 else f"{count} lines"
            found.append((self._first[what], f"Skipped {lines_of} {what}."))
        return [clean_text(at_line(line, text)) for line, text in sorted(found)]
