"""Works out the charges of events of format 1, whose headers have none."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec.structs import force_setattr

from turnledger_domain.errors import SessionQuarantined
from turnledger_domain.events import Event, Recorded
from turnledger_domain.session import billing
from turnledger_domain.session.billing import Earlier
from turnledger_domain.session.events import Appended
from turnledger_infrastructure.record.reader import Reader
from turnledger_infrastructure.stores.base import Head

_LOOK_BACK = 48


def with_charges(reader: Reader, events: Iterable[Recorded]) -> Iterator[Recorded]:
    """`events` are consecutive in one history. What precedes them is read only if it matters."""
    seen = deque[Recorded](maxlen=_LOOK_BACK)
    is_filled = False

    def earlier(event: Recorded) -> Iterator[Earlier]:
        nonlocal is_filled
        yield from map(Earlier.of, reversed(seen))
        if not is_filled:
            is_filled, room = True, _LOOK_BACK - len(seen)
            before = _before(reader, seen[0] if seen else event, room) if room else []
            seen.extendleft(before)
            yield from map(Earlier.of, before)

    for event in events:
        data = event.data
        if event._verdict is None and data and not event.erased and billing.is_judged(data):
            found = billing.verdict(data, earlier(event), imports=_is_imported(data))
            force_setattr(event, "_inferred", found)
        seen.append(event)
        yield event


def _is_imported(event: Event) -> bool:
    """An import is marked only after its messages, but no other parsed reply has its own time."""
    return isinstance(event, Appended) and bool(event.message.origin and event.message.sent_at)


def _before(reader: Reader, event: Recorded, count: int) -> list[Recorded]:
    before = list[Recorded]()
    with suppress(SessionQuarantined):  # Whoever reads that far is told of the damage.
        found = reader.backward(event.stream, Head(event.version, event.hash), page=count + 1)
        before.extend(earlier for _, earlier in islice(found, 1, count + 1))
    return before
