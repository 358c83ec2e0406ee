"""Fills a store with many short sessions, interleaved with each other and with one very long."""

from collections.abc import Iterator
from itertools import count, cycle

from benchmarks.peers.contenders.ledger import message
from benchmarks.peers.workload import batches
from turnledger import Ledger, Message

AT_ONCE, USERS, TURNS = 50, 1000, 2
TURN, DISTINCT_TURNS = 4, 5000


def fill(url: str, events: int) -> None:
    """A turn is one commit. The long session takes a quarter of them, and is never compacted."""
    turns = cycle([list(map(message, turn)) for turn in batches(min(events, DISTINCT_TURNS), TURN)])
    with Ledger(url) as ledger:
        written, commits = 0, _commits(ledger, turns)
        while written < events:
            written += next(commits)


def _commits(ledger: Ledger, turns: Iterator[list[Message]]) -> Iterator[int]:
    """Make a commit at each step, and give its number of events."""
    long, short_turns = ledger.create("long", user="regular"), count(1)
    yield 1
    for first in count(0, AT_ONCE):
        sessions = []
        for number in range(first, first + AT_ONCE):
            labels = {"channel": ("web", "app")[number % 2], "ticket": str(number)}
            user = f"user-{number % USERS}"
            sessions.append(ledger.create(f"chat-{number}", user=user, labels=labels))
            yield 1
        for session in sessions * TURNS:
            session.append(*next(turns))
            yield TURN
            if next(short_turns) % 3 == 0:
                long.append(*next(turns))
                yield TURN
