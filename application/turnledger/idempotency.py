"""Idempotency keys. They are read from the log, so they hold across handles and processes."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import takewhile

import msgspec

from turnledger_domain.errors import KeyReused
from turnledger_domain.events import Recorded
from turnledger_domain.folds import Receipt
from turnledger_domain.messages import Message, unquoted
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import seal_fingerprint

WINDOW = 1000


def fingerprint(content: object) -> bytes:
    return sha256(msgspec.json.encode(_as_stored(content), order="deterministic")).digest()[:18]


def _as_stored(content: object) -> object:
    if isinstance(content, list):
        return [_as_stored(item) for item in content]
    return unquoted(content) if isinstance(content, Message) else content


def key_digest(stream: StreamId, key: str) -> str:
    """All that outlives the erasure of a keyed commit. Nothing of its content is in it."""
    return fingerprint([stream.tenant, key])[:8].hex()


def repeat_of(newest_first: Iterable[Recorded], content: bytes | None) -> Receipt:
    """Judge a repeated key, given the history back from the event that has it."""
    first, *earlier = _one_commit(iter(newest_first))
    commit = [*reversed(earlier), first]
    sealed = seal_fingerprint(content or b"", (event.salt for event in commit))
    if sealed != first.fingerprint and not any(event.erased for event in commit):
        raise KeyReused(
            f"{first.stream} already has this key, at version {first.version}, with other content. "
            "Retry with the same content, or use a new key."
        )
    return Receipt(first.version, duplicate=True)


def _one_commit(newest_first: Iterator[Recorded]) -> list[Recorded]:
    return [next(newest_first), *takewhile(lambda event: not event.ends_commit, newest_first)]


class KeyWindow:
    """The keyed events among at least the last `WINDOW` commits.

    `erased` has the version of each erased key, by its digest. `lost_in` has the streams that hold
    erased events of this history, and may say what their keys were only after it has left them.
    """

    def __init__(self) -> None:
        self._keyed: dict[str, Recorded] = {}
        self.erased: dict[str, int] = {}
        self.lost_in: dict[StreamId, int] = {}
        self.commits = 0

    def __len__(self) -> int:
        return len(self._keyed) + len(self.erased)

    def __copy__(self) -> "KeyWindow":
        twin = KeyWindow()
        twin._keyed, twin.commits = dict(self._keyed), self.commits
        twin.erased, twin.lost_in = dict(self.erased), dict(self.lost_in)
        return twin

    def get(self, key: str) -> Recorded | None:
        return self._keyed.get(key)

    def add(self, events: Iterable[Recorded]) -> None:
        for event in events:
            if event.ends_commit:
                self.commits += 1
            if event.erased or type(event.data) is ContentErased:
                self._note_erasure(event)
            if event.key is not None:
                self._keyed.pop(event.key, None)
                self._keyed[event.key] = msgspec.structs.replace(event, data=None)
                if len(self._keyed) > WINDOW:
                    del self._keyed[next(iter(self._keyed))]

    def add_older(self, newest_first: Iterable[Recorded]) -> None:
        older: dict[str, Recorded] = {}
        commits = self.commits
        for event in newest_first if commits < WINDOW else ():
            commits += event.ends_commit
            self._note_erasure(event)
            if event.key is not None and event.key not in self._keyed:
                older.setdefault(event.key, msgspec.structs.replace(event, data=None))
            if commits >= WINDOW:
                break
        self._keyed, self.commits = dict(reversed(older.items())) | self._keyed, commits

    def _note_erasure(self, event: Recorded) -> None:
        if isinstance(event.data, ContentErased):
            self.erased |= event.data.keys
        if event.erased:
            self.lost_in[event.stream] = max(event.version, self.lost_in.get(event.stream, 0))
