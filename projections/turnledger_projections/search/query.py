"""What is asked of a search index, and what it answers."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import msgspec

from turnledger_projections.search.analyzer import query_phrases


class SearchQuery(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """`lineage` limits it to one history: each of its streams, with the last version there.

    `shared` lets other users' shared facts past the `user` filter.
    """

    text: str
    tenant: str
    limit: int
    user: str | None = None
    shared: bool = True
    lineage: Sequence[tuple[str, int]] | None = None
    labels: Mapping[str, str] = {}
    roles: Collection[str] = ()
    since: datetime | None = None
    until: datetime | None = None

    @cached_property
    def phrases(self) -> list[str]:
        return query_phrases(self.text)

    @property
    def is_filtered(self) -> bool:
        return any((self.user, self.lineage, self.labels, self.roles, self.since, self.until))


class Pointer(NamedTuple):
    """A passage in the log, and what ranking needs to know of it.

    `place` counts the messages of its stream. A fact has none, as it is nobody's neighbour.
    """

    position: int
    stream: str
    version: int
    hash: bytes
    place: int | None
    time: int
    words: int
    speaker: str
    fact: bytes | None
