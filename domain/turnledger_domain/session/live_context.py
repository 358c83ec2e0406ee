"""What follows from a change to the live context, whichever command made it."""

from collections.abc import Iterable, Sequence
from itertools import dropwhile, zip_longest

from turnledger_domain.blocks import Reasoning
from turnledger_domain.exchange import Exchange
from turnledger_domain.session.state import SessionState


def made_stale(session: SessionState, live: Sequence[int]) -> list[int]:
    """The messages in `live` whose reasoning was made after a prefix that has now changed."""
    pairs = enumerate(zip_longest(session.live, live))
    changed = next((index for index, (old, new) in pairs if old != new), len(live))
    return with_reasoning(session, live[changed:])


def stale_now(session: SessionState) -> set[int]:
    """The live messages whose prefix has been changed since, by an edit or by an erasure."""
    after = dropwhile(lambda message: not message.erased, session.live.values())
    return session.stale.union(message.version for message in after)


def with_reasoning(session: SessionState, versions: Iterable[int]) -> list[int]:
    return sorted(
        version
        for version in versions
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
