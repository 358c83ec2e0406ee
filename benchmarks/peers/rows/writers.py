"""Eight processes appending to PostgreSQL at once, each to a conversation of its own."""

from __future__ import annotations

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from threading import Barrier, Lock
from time import monotonic

from benchmarks.peers import report, workload
from benchmarks.peers.contenders import floor, ledger, stock_eventsourcing
from benchmarks.peers.conversation import Contender, expect
from benchmarks.peers.databases import postgres_database
from benchmarks.peers.run import Run
from benchmarks.peers.timing import medians

WRITERS, ROUNDS = 8, 5
# Not taken from the line-up, or every writer would import every framework.
PEERS: dict[str, Contender] = {
    "eventsourcing": stock_eventsourcing.stock,
    "eventsourcing, with functions": stock_eventsourcing.with_functions,
}
CONTENDERS: dict[str, Contender] = {"Turnledger": ledger.handle, **PEERS, "floor": floor.postgres}


def _write(
    name: str, url: str, chat: str, count: int, opening: Lock, ready: Barrier
) -> tuple[float, float]:
    """When this writer began and ended, by a clock that all processes share."""

    async def write() -> tuple[float, float]:
        batches = workload.batches(count, 1)
        async with AsyncExitStack() as stack:
            with opening:  # Not every contender can set up its tables in a race.
                conversation = await stack.enter_async_context(CONTENDERS[name](url, chat))
            ready.wait()
            began = monotonic()
            for batch in batches:
                await conversation.append(batch)
            ended = monotonic()
            ready.wait()  # So that checking and closing do not slow those still writing.
            await expect(count, conversation)
        return began, ended

    try:
        return asyncio.run(write())
    except Exception:
        ready.abort()  # Or the others would wait for this one for ever.
        raise


async def together(run: Run) -> None:
    count, spawn = 4 * run.scaled(50), multiprocessing.get_context("spawn")
    with (
        postgres_database() as url,
        spawn.Manager() as manager,
        ProcessPoolExecutor(WRITERS, spawn) as pool,
    ):
        opening, ready = manager.Lock(), manager.Barrier(WRITERS)

        async def measure(name: str, number: int) -> float:
            prefix = f"chat-{list(CONTENDERS).index(name)}-{number}"
            writers = [
                pool.submit(_write, name, url, f"{prefix}-{writer}", count, opening, ready)
                for writer in range(WRITERS)
            ]
            began, ended = zip(*(writer.result() for writer in writers), strict=True)
            return float(max(ended) - min(began)) * 1000 / (WRITERS * count)

        times = await medians(CONTENDERS, ROUNDS, measure)
    title = f"{WRITERS} writers, PostgreSQL: elapsed time over {WRITERS * count:,} appends"
    report.figures(f"{title} (median of {ROUNDS})", times)
    report.speed(1, times, PEERS)
