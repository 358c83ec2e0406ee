"""What follows from a change to the live context, whichever command made it."""

from collections.abc import Sequence
from itertools import zip_longest

from turnledger_domain.blocks import Reasoning
from turnledger_domain.exchange import Exchange
from turnledger_domain.session.state import SessionState


def made_stale(session: SessionState, live: Sequence[int]) -> list[int]:
    """The messages in `live` whose reasoning was made after a prefix that has now changed."""
    pairs = enumerate(zip_longest(session.live, live))
    changed = next((index for index, (old, new) in pairs if old != new), len(live))
    return sorted(
        version
        for version in live[changed:]
        if version in session.known
        and any(isinstance(block, Reasoning) for block in session.known[version].content)
    )


def exchange_after(session: SessionState, live: Sequence[int]) -> Exchange:
    """A call whose result has left the context is open again, as far along as it had got."""
    exchange = Exchange()
    for version in live:
        exchange.add(session.known[version], version)
    for slot in exchange.open:
        if progress := session.progress.get(slot.ref):
            exchange.set_waiting(slot.ref, progress.waiting)
    return exchange
