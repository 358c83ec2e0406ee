"""What the benchmark asks of a contender."""

from collections.abc import Awaitable, Callable, Sequence, Sized
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.workload import Said

Place = Path | str
"""A SQLite file, or the URL of a PostgreSQL database."""


@dataclass(frozen=True)
class Conversation:
    """Async for all, so that those that need an event loop do not pay to enter one each time."""

    append: Callable[[Sequence[Said]], Awaitable[None]]
    read: Callable[[], Awaitable[Sized]]


Contender = Callable[[Place, str], AbstractAsyncContextManager[Conversation]]
"""Connects, and opens the conversation of that name, which it makes if need be."""


async def expect(count: int, conversation: Conversation) -> None:
    """A contender that dropped messages would look fast."""
    if (found := len(await conversation.read())) != count:
        raise RuntimeError(f"A contender was given {count} messages and has {found}.")
