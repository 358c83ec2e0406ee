"""What follows from a change to the live context, whichever command made it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, zip_longest
from typing import NamedTuple

from turnledger_domain.blocks import Reasoning
from turnledger_domain.exchange import Exchange, pair, window_start
from turnledger_domain.messages import Message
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


class Cut(NamedTuple):
    """The first `at` live messages go, except those protected and the `spared` versions."""

    at: int
    spared: frozenset[int] = frozenset()


def keeping(session: SessionState, turns: int) -> Cut | None:
    """None if there are fewer turns than that. A turn that lacks its reply is always kept."""
    starts = _turn_starts(list(session.live.values()))
    if session.exchange.unreplied or session.exchange.open:
        turns = max(turns, 1)
    if turns > len(starts):
        return None
    return Cut(starts[-turns] if turns else len(session.live))


def ever_deeper(session: SessionState, most: int) -> Iterator[Cut]:
    """Keep `most` turns, then fewer; then the last request with ever fewer of its exchanges.

    The final cut keeps the request alone.
    """
    messages = list(session.live.values())
    starts = _turn_starts(messages)
    yield from map(Cut, starts[-max(most, 1) :])
    start = starts[-1] if starts else 0
    asked = next((i + 1 for i in range(start, len(messages)) if messages[i].role == "user"), 0)
    while 0 < asked < len(messages) and messages[asked].role == "system":
        asked += 1  # An instruction for this turn may also follow its request.
    request = frozenset(message.version for message in messages[start:asked])
    steps = [members[0] for members in pair(messages).exchanges if members[0] >= asked]
    for index in steps[-max(most, 1) :]:
        # A host may store a response item by item, with its reasoning ahead of its calls.
        while index > asked and messages[index - 1].role == "assistant":
            index -= 1
        yield Cut(index, request)
    yield Cut(len(messages), request)


def is_standing(message: Message) -> bool:
    """Whether this is an instruction that outlasts its turn."""
    return message.role == "system" and not message.turn_only


def protected(session: SessionState) -> set[int]:
    """Pins, with their exchange or context; open calls; the last copy of each system message."""
    messages = list(session.live.values())
    versions = session.pinned | {slot.ref[0] for slot in session.exchange.open}
    for members in pair(messages).exchanges:
        exchange = {messages[index].version for index in members}
        if not exchange.isdisjoint(versions):
            versions |= exchange
    for index, message in enumerate(messages):
        if message.role == "context" and message.version in session.pinned:
            while messages[index].role == "context" and index + 1 < len(messages):
                index += 1
            if messages[index].role == "user":
                versions.add(messages[index].version)
    for index in range(len(messages) - 1, 0, -1):
        before, message = messages[index - 1 : index + 1]
        in_turn = before.role == "context" and message.role in ("user", "context")
        if in_turn and message.version in versions:
            versions.add(before.version)
    return versions | _instructions(messages)


def window(messages: Sequence[Message], last: int) -> list[Message]:
    """The last so many messages, after the system messages that a compaction would keep."""
    start, kept = window_start(messages, last), _instructions(messages)
    return [m for index, m in enumerate(messages) if index >= start or m.version in kept]


def _instructions(messages: Sequence[Message]) -> set[int]:
    return set({m.text: m.version for m in messages if is_standing(m)}.values())


def _turn_starts(messages: list[Message]) -> list[int]:
    """A turn starts at its user message, or at the system and context messages just before it."""
    starts = []
    for index, message in enumerate(messages):
        if message.role == "user":
            while index and messages[index - 1].role in ("system", "context"):
                index -= 1
            starts.append(index)
    return starts
