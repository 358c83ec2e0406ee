"""Reads the store's journal of erasures."""

from turnledger.wiring import Parts
from turnledger_domain.erasure import ErasureBegun
from turnledger_domain.errors import SessionQuarantined
from turnledger_domain.events import Recorded
from turnledger_domain.streams import ERASURES
from turnledger_infrastructure.stores.base import Head


def latest(parts: Parts) -> tuple[Head | None, Recorded | None]:
    """The head, and the last event if it begins an erasure. A damaged one is never acted on."""
    head = parts.store.head(ERASURES.name)
    try:
        last = head and next(parts.reader.backward(ERASURES, head, head.version))[1]
    except (SessionQuarantined, StopIteration):
        return head, None
    return head, last if last and isinstance(last.data, ErasureBegun) else None
