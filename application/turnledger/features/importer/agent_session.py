"""Imports one recording: finds its session, adds what is new, and says what happened."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from turnledger.core import owners
from turnledger.core.commit import Stream
from turnledger.core.scope import Scope
from turnledger.features.importer.arrangement import Batches, Overtaken, Progress
from turnledger.features.importer.mirror import Mirror, is_new
from turnledger.idempotency import fingerprint
from turnledger.operations.export import Imported
from turnledger_domain.errors import InvalidTranscript, SessionNotFound
from turnledger_domain.exchange import pair
from turnledger_domain.importer.events import FileRead
from turnledger_domain.session import events as ev
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.state import SessionState
from turnledger_domain.streams import SESSION, StreamId
from turnledger_domain.values import MAX_ID_LENGTH, clean_text
from turnledger_infrastructure.importers.agent_content import Recording
from turnledger_infrastructure.record.layout import facts_of, header_or_none
from turnledger_infrastructure.record.ownership import owner_of
from turnledger_infrastructure.stores.base import rows_of

ERASED = "This conversation was erased, so it was not imported again."
_WITHHELD = "The agent's summary may repeat what was erased here, so excerpts stand in for it."
_MOST_BREAKS = 20


class Importer(NamedTuple):
    """Who imports, and from which agent. With no `user`, any user's session may be added to.

    With one, a session that was imported with none is claimed.
    """

    scope: Scope
    user: str | None
    format: str

    def streams(self, id: str, first_key: str = "") -> Iterator[StreamId]:
        """Where a recording may be, in order of preference.

        The second is for an id that something else has, and the third for two files with one id.
        """
        id = clean_text(id)
        if 0 < len(id) <= MAX_ID_LENGTH:
            yield self.scope.stream(id)
        for apart in dict.fromkeys(["", first_key]):
            digest = fingerprint([id, self.user, self.format, apart]).hex()[:8]
            yield self.scope.stream(f"{id[:200]}-{digest}")

    def last_read(self, stream: StreamId) -> FileRead | None:
        """How the last import into this stream ended, if it is one that this importer adds to."""
        parts = self.scope.log
        if not (self.owns(stream) or self._may_claim(stream)):
            return None
        head = parts.reader.head(stream)
        for _, event in parts.reader.backward(stream, head, page=1) if head else ():
            if event.stream == stream and isinstance(event.data, FileRead):
                return event.data if event.data.format == self.format else None
        return None

    def owns(self, stream: StreamId) -> bool:
        return self.user is None or owner_of(self.scope.log.store, stream)[0] == self.user

    def _may_claim(self, stream: StreamId) -> bool:
        free = self.scope.user is None and owner_of(self.scope.log.store, stream) == (None, True)
        return free and self.user is not None and owners.may_claim(self.scope, stream, self.user)

    def parent_id(self, id: str) -> str:
        """The id that a session has here, or will have once it is imported."""
        streams = list(self.streams(id))
        started = [stream for stream in streams if self.scope.last_version(stream)]
        own = (stream for stream in started if self.last_read(stream))
        free = (stream for stream in streams if stream not in started)
        return (next(own, None) or next(free, streams[0])).id


class Origin(NamedTuple):
    """The file that a recording is in. `remarks` gives the warnings about it so far."""

    name: str
    records: int
    digest: str | None = None
    children: tuple[str, ...] = ()
    remarks: Callable[[], list[str]] = list


class Target(NamedTuple):
    """A recording's session. It has no `progress` if it was erased."""

    stream: Stream[Session]
    progress: Progress | None


def import_recording(importer: Importer, recording: Recording, origin: Origin) -> Imported:
    while True:
        with suppress(Overtaken, SessionNotFound):  # It was erased, or claimed by another.
            return _import(importer, recording, origin, _locate(importer, recording))


def _locate(importer: Importer, recording: Recording) -> Target:
    scope, reader = importer.scope, importer.scope.log.reader
    streams = list(importer.streams(recording.id, next(_keys(recording), "")))
    free = []
    for id in streams:
        if (head := reader.head(id)) is None:
            free.append(id)
        elif importer.last_read(id):
            stream = Stream(scope, id, Session, head)
            progress = Progress(reader.forward(id, 1, head))
            if any(key in progress.versions for key in _keys(recording)):
                return Target(stream, progress)
    if erased := [id for id in streams if id.generation > 1]:
        return Target(Stream(scope, erased[0], Session, None), None)
    if erased_as := _erased_for_another(importer, recording):
        return Target(Stream(scope, erased_as, Session, None), None)
    if not free:
        raise InvalidTranscript(f"Session {streams[0].id} and each id made from it are taken.")
    return Target(Stream(scope, free[0], Session, None), Progress(()))


def _erased_for_another(importer: Importer, recording: Recording) -> StreamId | None:
    """Another user's import of it that has lost a message, or a parent that has gone whole."""
    scope, id = importer.scope, clean_text(recording.id)
    if recording.parent:
        parents = list(importer.streams(recording.parent))
        if any(s.generation > 1 for s in parents) and not any(map(importer.last_read, parents)):
            return next(importer.streams(id))
    # Whoever came first has the plain id, so without that there is no other.
    if len(id) <= MAX_ID_LENGTH and not (
        id and scope.last_version(StreamId(scope.tenant, SESSION, id))
    ):
        return None
    keys, named = set(_keys(recording)), re.compile(re.escape(id[:200]) + "-[0-9a-f]{8}")
    for stream in scope.streams(SESSION):
        if stream.id == id or named.fullmatch(stream.id):
            rows = list(rows_of(scope.log.store, stream.name))
            gone = {row[1] for row in rows if row[4] is None}
            reads = (
                header_or_none(row[3]) for row in rows if gone and row[2] == FileRead.event_type
            )
            stored = (facts_of(read).get("stored", {}) for read in reads if read)
            if any(v in gone and key in keys for each in stored for key, v in each.items()):
                return scope.stream(stream.id)
    return None


def _import(importer: Importer, recording: Recording, origin: Origin, target: Target) -> Imported:
    (stream, progress), format = target, importer.format
    if progress is None:
        return Imported(stream.id.id, format, 0, [ERASED], False)
    if (user := importer.user) and stream.version and stream.state.user != user:
        owners.claim(stream, user)
        raise Overtaken  # The claim may have taken in other writers' events.
    if obstacle := _obstacle(stream.state, progress):
        grew = any(is_new(moment, progress.versions) for moment in recording.moments())
        warnings = [*origin.remarks(), *([obstacle] if grew else [])]
        return Imported(stream.id.id, format, _count(progress), warnings, False)

    last = progress.last
    instructions = None if last else recording.instructions
    batches = Batches(stream, progress.versions, FileRead(format, instructions=instructions))
    for event in _details(importer, recording, origin, progress):
        batches.add(event)
    mirror = Mirror(batches, progress, format)
    mirror.follow(recording.moments())
    warnings = [*origin.remarks(), *_breaks(batches.state), *[_WITHHELD] * mirror.withheld]
    # A file that grew by bookkeeping alone is noted too, or it would be read whole every time.
    is_longer = not (last and last.finished) or (origin.digest and origin.records > last.records)
    if mirror.changed or not batches.is_empty or is_longer:
        batches.commit(
            finished=True,
            digest=origin.digest if recording.whole else None,
            records=origin.records,
            children=origin.children,
            messages=_count(progress),
            warnings=tuple(warnings),
        )
    return Imported(stream.id.id, format, _count(progress), warnings, mirror.changed)


def _obstacle(session: SessionState, progress: Progress) -> str | None:
    if not session.is_archived and not progress.continued_at:
        return None
    why = (
        "archived" if session.is_archived else f"continued here at version {progress.continued_at}"
    )
    return (
        f"The file has grown, but the session was {why}, so nothing was added. "
        "To have the whole file as a session, import it into another tenant or store."
    )


def _details(
    importer: Importer, recording: Recording, origin: Origin, progress: Progress
) -> Iterator[ev.Created | ev.Retitled | ev.Labelled]:
    """What the host has set, removed or erased stays so."""
    labels = {"source": origin.name, "imported_from": importer.format, **recording.labels}
    if recording.parent and "parent" not in progress.labels:
        labels["parent"] = importer.parent_id(recording.parent)
    title = recording.title and clean_text(recording.title)
    if progress.last is None:
        yield ev.Created(importer.user, title, labels)
        return
    if title and title not in progress.titles and progress.may_retitle:
        yield ev.Retitled(title)
    added = {name: value for name, value in labels.items() if name not in progress.labels}
    if added and progress.may_label:
        yield ev.Labelled(added)


def _breaks(session: SessionState) -> list[str]:
    """These are kept, so they name no tool: erasing a message would not reach its name here."""
    messages = list(session.live.values())
    pairing, breaks = pair(messages), []
    for message in (messages[index] for index in pairing.strays):
        if message.result and message.result.outcome != "late":
            breaks.append(f"Version {message.version} answers no open call. It is sent as text.")
    for index, number in pairing.unanswered:
        version, id = messages[index].version, messages[index].tool_calls[number].id
        breaks.append(f"Version {version} makes a call ({id[:80]}) that has no result.")
    return breaks[-_MOST_BREAKS:]


def _keys(recording: Recording) -> Iterator[str]:
    return (key for moment in recording.moments() for entry in moment.entries for key in entry.keys)


def _count(progress: Progress) -> int:
    return len(set(progress.versions.values()) - {0})
