"""A store that encrypts each body on its way into another store, and decrypts it on its way out.

Headers pass as they are, so the hashes are those of a plain store. docs/record.md has the form.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from eventsourcing.persistence import IntegrityError, Notification, StoredEvent

from turnledger_domain.erasure import Target
from turnledger_domain.errors import KeyringError, SessionErased
from turnledger_domain.runs import Runs, includes
from turnledger_domain.session.events import ContentErased
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure.encryption.ciphers import NONCE_BYTES, Key, ViewKeys
from turnledger_infrastructure.encryption.keys import NO_ERASURES, NO_LOG, Erased, Keys, Standing
from turnledger_infrastructure.record.encrypted import FORMS
from turnledger_infrastructure.record.erasures import ending_in, ending_of, finished_after, mark_of
from turnledger_infrastructure.record.layout import hash_of, header_or_none, join, split
from turnledger_infrastructure.stores.base import (
    FIRST,
    LAST,
    Advance,
    Head,
    Row,
    Store,
    TenantPage,
    as_notification,
    rows_of,
)
from turnledger_infrastructure.stores.views import Views

# The flags of a stored body's first byte.
_ENCRYPTED, _DEFLATED, _STORE_KEY = 1, 2, 4

_JOURNAL = ERASURES.name
_CIPHERTEXT = 1 + NONCE_BYTES
_FIRST_EVENTS = 8

_DAMAGED = os.urandom(16).hex().encode()
"""Stands for a body that does not decrypt. It fits no digest, so the reader names the damage."""


class EncryptedStore(Store):
    """The journal and each stream's end outlive every erasure, so they take the store's own key."""

    def __init__(self, inner: Store, keys: Keys, store_secret: bytes) -> None:
        self.inner, self.keys = inner, keys
        self.view_keys, self._store_key = ViewKeys(store_secret), Key(store_secret)
        self.schema_version, self.erases = inner.schema_version, inner.erases
        self._journal_head: Head | None = None
        self._destroyed: dict[str, Erased] = {}
        self.when_set_back: Callable[[], bool] = lambda: True
        """Has a log that was restored while open catch up. False if the caller is doing that."""

    def insert_events(
        self, stored_events: Sequence[StoredEvent], *, advance: Advance | None = None, **kwargs: Any
    ) -> Sequence[int]:
        key, encrypted = None, []
        if advance and advance.expected is None and not _only_ends(stored_events):
            key = self.keys.for_new(advance.stream, lambda: self._require_new(advance.stream))
        for event in stored_events:
            stream, version = str(event.originator_id), event.originator_version
            header, body = split(event.state)
            if body is not None:
                if stream == _JOURNAL or _is_ending(event.topic, header):
                    body = self._encrypt(self._store_key, _STORE_KEY, stream, version, body)
                else:
                    ours = key if advance and advance.stream == stream else None
                    ours = (
                        ours or self.keys.cached.get(stream) or self._key_to_write(stream, advance)
                    )
                    body = self._encrypt(ours, 0, stream, version, body)
            encrypted.append(StoredEvent(stream, version, event.topic, join(header, body)))
        return self.inner.insert_events(encrypted, advance=advance, **kwargs)

    def _encrypt(self, key: Key, form: int, stream: str, version: int, body: bytes) -> bytes:
        form |= _ENCRYPTED
        # A database cannot compress what is encrypted, so we do where it would have.
        if len(body) >= self.inner._compresses_from:
            deflated = zlib.compress(body, 1)
            if len(deflated) < len(body):
                form, body = form | _DEFLATED, deflated
        return b"%c%b" % (form, key.encrypt(body, _context(form, stream, version)))

    def _require_new(self, stream: str) -> None:
        """A second key for a stream that has lost its first would pass that off as damage."""
        if self.inner.read(stream, FIRST, LAST, 1):
            if self.inner.head(stream):
                raise IntegrityError("The stream has been started.")
            raise self._missing(stream)

    def _key_to_write(self, stream: str, advance: Advance | None) -> Key:
        if key := self.keys.load([stream]).get(stream):
            return key
        if advance and self.inner.head(stream) != advance.expected:
            raise IntegrityError("The head has moved.")
        if self._destruction_of(stream):
            raise SessionErased(
                f"{StreamId.parse(stream)} was erased, and the store has since been restored. "
                "Open the ledger again, to finish that erasure here."
            )
        if advance and advance.expected:
            raise self._missing(stream)
        return self.keys.for_new(stream, lambda: self._require_new(stream))

    def read(
        self, stream: str, first: int, last: int, limit: int | None = None, *, desc: bool = False
    ) -> Sequence[Row]:
        rows = self.inner.read(stream, first, last, limit, desc=desc)
        if len(rows) > 1 and stream not in self.keys.cached:
            self._decrypt(stream, rows[0][1], rows[0][3], rows[0][4])  # It fetches the key.
        if rows and (key := self.keys.cached.get(stream)):
            # A load reads many thousands, so the usual form is decrypted here with no further call.
            decrypt, context = key.gcm.decrypt, b"\1%%d %b" % stream.encode().replace(b"%", b"%%")
            try:
                return [
                    (
                        position,
                        version,
                        topic,
                        header,
                        decrypt(body[1:_CIPHERTEXT], body[_CIPHERTEXT:], context % version)
                        if body and body[0] == _ENCRYPTED
                        else self._decrypt(stream, version, header, body),
                    )
                    for position, version, topic, header, body in rows
                ]
            except key.refusals:
                pass
        return [(*row[:4], self._decrypt(stream, row[1], row[3], row[4])) for row in rows]

    def _decrypted(self, found: Sequence[Notification]) -> list[Notification]:
        parts = [(each, str(each.originator_id), *split(each.state)) for each in found]
        wanted = {
            stream
            for _, stream, _, body in parts
            if body and not body[0] & _STORE_KEY and stream not in self.keys.cached
        }
        if wanted := set(filter(StreamId.parse, wanted - {_JOURNAL})):
            self.keys.load(wanted)
        return [
            as_notification(
                each.id,
                stream,
                each.originator_version,
                each.topic,
                header,
                self._decrypt(stream, each.originator_version, header, body),
            )
            for each, stream, header, body in parts
        ]

    def _decrypt(
        self, stream: str, version: int, header: bytes, body: bytes | None
    ) -> bytes | None:
        """None if it has been erased, be it only by the destruction of its key."""
        if body is None or (version == 1 and stream == _JOURNAL):
            return body
        if not body or body[0] not in FORMS:
            return _DAMAGED
        if body[0] & _STORE_KEY:
            return _plain(self._store_key, stream, version, body) or _DAMAGED
        if (key := self.keys.cached.get(stream)) and (plain := _plain(key, stream, version, body)):
            return plain
        if stream in self._destroyed:
            return None
        own = header_or_none(header)
        if not own or own.stream != stream or stream == _JOURNAL or not StreamId.parse(stream):
            return _DAMAGED  # It may be filed under a name that never had a key.
        key = self.keys.load([stream]).get(stream)
        if key and (plain := _plain(key, stream, version, body)):
            return plain
        if self._destruction_of(stream):
            return None
        if key or ending_of(self.inner, StreamId.parse(stream) or ERASURES):
            return _DAMAGED
        raise self._missing(stream)

    def _missing(self, stream: str) -> KeyringError:
        return KeyringError(
            f"The keyring at {self.keys.database} has no key for {stream}, and no record of "
            "destroying it. Put the current keyring in its place. If the key is lost for good, "
            "run `turnledger keys write-off`."
        )

    def head(self, stream: str) -> Head | None:
        head = self.inner.head(stream)
        # Every handle and view looks at the journal's head before it trusts what it holds.
        if stream == _JOURNAL and head != self._journal_head:
            self._destroyed = {}
            self.keys.drop_destroyed()
            if (seen := self._journal_head) and not self._journal_has(seen):
                if not self.when_set_back():
                    return head
                head = self.inner.head(stream)
                self.keys.drop_destroyed()
            self._journal_head = head
        return head

    def _destruction_of(self, stream: str) -> Erased | None:
        if found := self._destroyed.get(stream):
            return found
        for erased in self.keys.erasures(stream):
            if erased.whole and self.versions_of(erased):
                return self._destroyed.setdefault(stream, erased)
        return None

    def _lost_ending(self, stream: StreamId) -> ContentErased | None:
        if (erased := self._destruction_of(stream.name)) is None:
            return None
        return ContentErased((), True, keys=dict.fromkeys(erased.keys, 0), retired=erased.retired)

    def versions_of(self, erased: Erased, *, held: bool = False) -> list[int]:
        """Those of the recorded events that this log has, or that it `held` the bodies of."""
        found, last = list[int](), max(erased.events, default=0)
        for _, version, _, header, body in rows_of(
            self.inner, erased.stream, min(erased.events, default=LAST)
        ):
            if version > last:
                break
            if erased.events.get(version) == mark_of(header) and not (held and body is None):
                found.append(version)
        return found

    def _destroy_keys(self, targets: Iterable[Target], *, quiet: bool = False) -> None:
        self._record([each for target in targets for each in self._as_erased(target, quiet)])

    def remind_keyring(self, *, of_all: bool = False) -> None:
        """A keyring that was restored has keys again that the log's later erasures destroyed."""
        after = 0 if of_all else self.keys.standing().mark.version
        self._record(
            [
                erased
                for begun in finished_after(self.inner, max(after, 0))
                for target in (() if begun.withheld else begun.targets)
                for erased in self._as_erased(target, begun.quiet)
            ]
        )

    def _record(self, erased: Sequence[Erased]) -> None:
        ended = [each.stream for each in erased if each.whole]
        if not erased:
            return
        self.inner.confirm()  # Nothing can bring a key back, so the erasure must be durable first.
        while True:
            # A key that is there after its stream's destruction is that of another use of the name.
            seen = self.keys.standing()
            destroyed = [stream for stream in ended if not self._destruction_of(stream)]
            mark = self.journal_head() if self.has_caught_up(seen) else NO_LOG
            if self.keys.record(seen, mark, erased, destroyed):
                break
        if ended:
            self.keys.drop_destroyed()
            self.keys.database.scrub()

    def _as_erased(self, target: Target, quiet: bool) -> Iterator[Erased]:
        name, stream = target.stream, StreamId.parse(target.stream)
        if ending := stream and ending_of(self.inner, stream):
            marks = self._first_marks(name)
            yield Erased(name, marks, True, False, tuple(ending.keys), ending.retired)
        if target.versions and (quiet or not ending):
            marks = {}
            for _, version, _, header, body in rows_of(self.inner, name, target.versions[0][0]):
                if version > target.versions[-1][1]:
                    break
                if body is None and includes(target.versions, version):
                    marks[version] = mark_of(header)
            if marks:
                yield Erased(name, marks, quiet=quiet)

    def write_off(self, *, dry_run: bool) -> list[str]:
        """Record as destroyed each key that is lost, and return its stream. `catch_up` erases."""
        # The log is read first, because a key is there before its stream is.
        names = set(self.inner.streams())
        lost = [
            name
            for name in sorted(names - self.keys.streams())
            if (stream := StreamId.parse(name)) and not ending_of(self.inner, stream)
        ]
        erased = [Erased(name, self._first_marks(name), whole=True) for name in lost]
        while (
            erased
            and not dry_run
            and not self.keys.record(self.keys.standing(), NO_LOG, erased, ())
        ):
            pass
        return lost

    def _first_marks(self, stream: str) -> dict[int, bytes]:
        rows = self.inner.read(stream, FIRST, LAST, _FIRST_EVENTS)
        return {row[1]: mark_of(row[3]) for row in rows}

    def journal_head(self) -> Head:
        return self.inner.head(_JOURNAL) or NO_ERASURES

    def has_caught_up(self, standing: Standing) -> bool:
        """False for a backup from before an erasure that the keyring has recorded."""
        return standing.mark == NO_ERASURES or self._journal_has(standing.mark)

    def _journal_has(self, event: Head) -> bool:
        rows = self.inner.read(_JOURNAL, event.version, event.version) if event.version > 0 else ()
        return any(hash_of(row[3]) == event.hash for row in rows)

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        return self._decrypted(
            self.inner.select_notifications(
                start, limit, stop, topics, inclusive_of_start=inclusive_of_start
            )
        )

    def events_of(
        self, tenant: str, after: int, limit: int, *, topics: Sequence[str] = ()
    ) -> TenantPage:
        page = self.inner.events_of(tenant, after, limit, topics=topics)
        return page._replace(events=self._decrypted(page.events))

    def close(self) -> None:
        self.inner.close()
        self.keys.close()

    # The rest touches no body.

    @property
    def log_id(self) -> str:
        return self.inner.log_id

    def _headers(self) -> Store:
        return self.inner

    def streams(self) -> Sequence[str]:
        return self.inner.streams()

    def tenants(self) -> Sequence[str]:
        return self.inner.tenants()

    def streams_of(self, tenant: str, kind: str | None = None) -> Sequence[str]:
        return self.inner.streams_of(tenant, kind)

    def last_position_of(self, tenant: str) -> int:
        return self.inner.last_position_of(tenant)

    def max_notification_id(self) -> int | None:
        return self.inner.max_notification_id()

    def placed_at(self, first: int, last: int) -> Sequence[tuple[str, int]]:
        return self.inner.placed_at(first, last)

    def removed_heads(self, tenant: str | None) -> Mapping[str, Head]:
        return self.inner.removed_heads(tenant)

    def blank(self, stream: str, versions: Runs) -> None:
        self.inner.blank(stream, versions)

    def scrub(self, streams: Sequence[str]) -> None:
        self.inner.scrub(streams)

    def reindex(self) -> None:
        self.inner.reindex()

    def confirm(self, seen: tuple[str, Head] | None = None) -> None:
        self.inner.confirm(seen)

    def _has_tenant_index(self) -> bool:
        return self.inner._has_tenant_index()

    def _has_lost(self, tenant: str) -> bool:
        return self.inner._has_lost(tenant)

    def _reading_ahead(self, stream: str, first: int = FIRST) -> AbstractContextManager[None]:
        return self.inner._reading_ahead(stream, first)

    def _file(self) -> Path | None:
        return self.inner._file()

    def _default_views(self) -> Views | None:
        return self.inner._default_views()


def _context(form: int, stream: str, version: int) -> bytes:
    """What binds a body to its place."""
    return b"%c%d %b" % (form, version, stream.encode())


def _plain(key: Key, stream: str, version: int, body: bytes) -> bytes | None:
    plain = key.decrypt(body[1:], _context(body[0], stream, version))
    return zlib.decompress(plain) if plain and body[0] & _DEFLATED else plain


def _is_ending(topic: str, header: bytes) -> bool:
    return topic == ContentErased.event_type and ending_in(header) is not None


def _only_ends(events: Sequence[StoredEvent]) -> bool:
    """A stream that starts with its end, as in a copy of an erased one, never needs a key."""
    return all(_is_ending(event.topic, split(event.state)[0]) for event in events[-1:])
