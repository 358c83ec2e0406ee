"""Durable appends by one writer, to a conversation that is already open."""

from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack

from benchmarks.peers import lineup, report, workload
from benchmarks.peers.conversation import Contender, Place, expect
from benchmarks.peers.databases import postgres_database
from benchmarks.peers.run import Run
from benchmarks.peers.timing import medians, milliseconds


async def _times(
    contenders: Mapping[str, Contender], place: Callable[[str], Place], rounds: int, size: int
) -> dict[str, float]:
    batches = workload.batches(rounds, size)
    async with AsyncExitStack() as stack:
        opened = {
            name: await stack.enter_async_context(contender(place(name), f"chat-{number}"))
            for number, (name, contender) in enumerate(contenders.items())
        }
        times = await medians(
            opened, rounds, lambda name, number: milliseconds(opened[name].append(batches[number]))
        )
        for conversation in opened.values():
            await expect(rounds * size, conversation)
    return times


async def singly(run: Run) -> None:
    rounds = 4 * run.scaled(250)
    times = await _times(lineup.SQLITE, run.file, rounds, 1)
    report.figures(f"Durable append, SQLite (median of {rounds:,})", times)
    report.speed(1.5, times, ["SQLiteSession"])
    report.speed(1, times, lineup.SQLITE_PEERS.keys() - {"SQLiteSession"})
    report.at_most(2, "the floor's time", times["Turnledger"] / times["floor"])


async def in_batches(run: Run) -> None:
    rounds = run.scaled(100)
    times = await _times(lineup.SQLITE, run.file, rounds, 100)
    report.figures(f"Durable append of 100 messages, SQLite (median of {rounds:,})", times)
    report.speed(1, times, lineup.SQLITE_PEERS)


async def on_postgres(run: Run) -> None:
    rounds = 4 * run.scaled(250)
    with postgres_database() as url:
        times = await _times(lineup.POSTGRES, lambda _: url, rounds, 1)
    report.figures(f"Durable append, PostgreSQL (median of {rounds:,})", times)
    report.speed(2.5, times, lineup.POSTGRES_PEERS)
