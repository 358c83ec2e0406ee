"""Keeps the latest sessions open, for hosts that name a conversation anew with each call."""

from collections import OrderedDict

from turnledger import Ledger
from turnledger.extend import ForkSafeLock
from turnledger.integrations._link import Link, checked_ledger

_MOST_OPEN = 128


class Links:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = checked_ledger(ledger)
        self._open, self._lock = OrderedDict[str, Link](), ForkSafeLock()

    def to(self, id: str) -> Link:
        with self._lock:
            link = self._open[id] = self._open.get(id) or Link(self.ledger, id)
            self._open.move_to_end(id)
            if len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)
            return link

    def forget(self, id: str) -> None:
        with self._lock:
            self._open.pop(id, None)
