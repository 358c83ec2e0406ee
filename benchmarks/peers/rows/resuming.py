"""Connecting and reading a whole conversation, with only the operating system's cache warm."""

import gc
from contextlib import AsyncExitStack

from benchmarks.peers import lineup, report, workload
from benchmarks.peers.conversation import expect
from benchmarks.peers.run import Run
from benchmarks.peers.timing import medians, milliseconds

ROUNDS = 9


async def cold(run: Run) -> None:
    batches = workload.batches(run.scaled(100), 100)
    count = 100 * len(batches)
    files = {name: run.file(name) for name in lineup.SQLITE}
    for name, contender in lineup.SQLITE.items():
        async with contender(files[name], "chat") as conversation:
            for batch in batches:
                await conversation.append(batch)

    async def measure(name: str, _: int) -> float:
        gc.collect()  # Or this contender would pay to collect the last one's messages.
        async with AsyncExitStack() as stack:

            async def resume() -> None:
                opening = lineup.SQLITE[name](files[name], "chat")
                await expect(count, await stack.enter_async_context(opening))

            return await milliseconds(resume())

    times = await medians(files, ROUNDS, measure)
    report.figures(f"Cold resume of {count:,} live messages (median of {ROUNDS})", times)
    report.speed(0.85, times, ["SQLiteSession"])
    report.speed(1, times, lineup.SQLITE_PEERS.keys() - {"SQLiteSession"})
