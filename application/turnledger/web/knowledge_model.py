"""What the pages show of knowledge, beside each entry: the others that it bears on."""

from collections import defaultdict
from collections.abc import Iterable

from turnledger import Knowledge


class Related:
    """It names only the entries that it is given, so a page can reveal no other."""

    def __init__(self, known: Iterable[Knowledge]) -> None:
        self._by_id = {entry.id: entry for entry in known}
        self._replaced = defaultdict[str | None, list[Knowledge]](list)
        for entry in self._by_id.values():
            self._replaced[entry.superseded_by].append(entry)

    def of(self, entry: Knowledge) -> list[tuple[str, Knowledge | str]]:
        """Each relation, with the other entry or else words for it."""
        found: list[tuple[str, Knowledge | str]] = [
            ("Replaces", old) for old in self._replaced.get(entry.id, ())
        ]
        if entry.superseded_by == "[erased]":
            found.append(("Replaced by", "an entry that was erased"))
        elif entry.superseded_by:
            found.append(("Replaced by", self._named(entry.superseded_by)))
        return found + [("Conflicts with", self._named(id)) for id in entry.conflicts]

    def _named(self, id: str) -> Knowledge | str:
        return self._by_id.get(id, "an entry that is not shown here")
