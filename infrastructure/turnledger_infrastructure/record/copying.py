"""Copies records byte for byte, so hashes survive and no event type need be known."""

from collections.abc import Callable, Iterator

from eventsourcing.persistence import IntegrityError, Notification

from turnledger_domain.errors import Conflict
from turnledger_domain.streams import StreamId
from turnledger_infrastructure.record.layout import decode_header, hash_of, split
from turnledger_infrastructure.stores.base import Advance, Head, Store

_PAGE = 500


def copy_records(source: Store, target: Store, wanted: Callable[[StreamId], bool]) -> int:
    """Copy, a commit at a time, what the target lacks of a verified source. Count the events."""
    copied = 0
    for stream, commit in _commits(source, wanted):
        name = stream.name
        first = decode_header(split(commit[0].state)[0])
        head = Head(commit[-1].originator_version, hash_of(split(commit[-1].state)[0]))
        there = target.read(name, head.version, head.version)
        if there and hash_of(there[0][3]) == head.hash:
            continue
        opens = first.version == 1 or first.parent
        advance = Advance(name, None if opens else Head(first.version - 1, first.prev), head)
        try:
            target.insert_events(commit, advance=advance)
        except IntegrityError:
            raise Conflict(
                f"{stream} has a different history in the destination, so the copy stopped there. "
                "Copy into an empty store, or one that holds an earlier copy."
            ) from None
        copied += len(commit)
    return copied


def _commits(
    store: Store, wanted: Callable[[StreamId], bool]
) -> Iterator[tuple[StreamId, list[Notification]]]:
    position, commit = 0, []
    while page := store.select_notifications(position + 1, _PAGE):
        for notification in page:
            stream = StreamId.parse(str(notification.originator_id))
            if stream and wanted(stream):
                commit.append(notification)
                if not decode_header(split(notification.state)[0]).more:
                    yield stream, commit
                    commit = []
        position = page[-1].id
