"""Verified state that a process keeps, so that a new handle reads only what is new."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

from turnledger_domain.streams import StreamId
from turnledger_infrastructure.forks import ForkSafeLock
from turnledger_infrastructure.record.feed import LogFeed
from turnledger_infrastructure.stores.base import Head

FEW_ERASURES = 16
"""Any tenant's erasures add to the journal, so past a few it is cheaper to load again."""

_MOST_BYTES = 64 * 2**20
_LARGEST = _MOST_BYTES // 4


class Kept(NamedTuple):
    """`value` is as of `head`, and of the version `erasures` of the erasure journal."""

    stream: StreamId
    head: Head
    erasures: int
    value: Any
    size: int


class Cache:
    """Nothing in it is ever changed. Whoever takes an entry checks that the log goes on from it."""

    def __init__(self, feed: LogFeed) -> None:
        self._feed, self._lock = feed, ForkSafeLock()
        self._kept = OrderedDict[tuple[str, str, str, Hashable], Kept]()
        self._size = self._erasures = 0

    def get(self, stream: StreamId, what: Hashable = None) -> Kept | None:
        """It may be of any generation of that id."""
        with self._lock:
            if kept := self._kept.get(key := _key(stream, what)):
                self._kept.move_to_end(key)
            return kept and kept._replace(erasures=self._erasures)

    def put(self, kept: Kept, what: Hashable = None) -> None:
        self.heed(kept.erasures)
        with self._lock:
            self._drop(key := _key(kept.stream, what))
            if kept.erasures == self._erasures and kept.size <= _LARGEST:
                self._kept[key] = kept
                self._size += kept.size
            while self._size > _MOST_BYTES:
                self._drop(next(iter(self._kept)))

    def heed(self, erasures: int) -> None:
        """Forget each tenant that has erased anything, up to this version of the journal."""
        while erasures > (seen := self._erasures):
            worth_reading = self._kept and erasures - seen <= FEW_ERASURES
            targets = self._feed.targets_since(seen) if worth_reading else None
            streams = (StreamId.parse(target.stream) for target in targets or ())
            tenants = {stream.tenant for stream in streams if stream}
            with self._lock:
                if self._erasures == seen:
                    self._erasures = erasures
                    for key in [k for k in self._kept if targets is None or k[0] in tenants]:
                        self._drop(key)

    def clear(self) -> None:
        """For when the log is found damaged, or set back."""
        with self._lock:
            self._kept.clear()
            self._size = self._erasures = 0

    def _drop(self, key: tuple[str, str, str, Hashable]) -> None:
        if kept := self._kept.pop(key, None):
            self._size -= kept.size


def _key(stream: StreamId, what: Hashable) -> tuple[str, str, str, Hashable]:
    return stream.tenant, stream.kind, stream.id, what
