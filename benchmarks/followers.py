"""What 1,000 async followers in one process cost an append, and how soon an event reaches them.

    PYTHONPATH=tests python -m support.with_postgres python -m benchmarks.followers

Each follower has a session of its `own`, as open tabs do, or `all` follow the tenant and get every
event. The writer appends 20 times a second, on the followers' event loop or in another process.
Rounds with and without followers alternate.
"""

import argparse
import asyncio
import multiprocessing
import os
import secrets
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product

from support.postgres import with_options
from turnledger import AsyncLedger, Message
from turnledger.extend import Appended

MOST_RATIO, MOST_MILLISECONDS, MOST_CPU = 1.5, 100, 0.05
_PAUSE, _WRITTEN_TO = 0.05, 10


async def write(ledger: AsyncLedger, appends: int, sessions: int) -> list[float]:
    """Each message says when its append began, by a clock that the machine's processes share."""
    handles, took = [await ledger.session(f"s{n}") for n in range(min(sessions, _WRITTEN_TO))], []
    for number in range(appends):
        await asyncio.sleep(_PAUSE)
        began = time.monotonic()
        await handles[number % len(handles)].append(Message.user(repr(began)))
        took.append(time.monotonic() - began)
    return took


def write_elsewhere(url: str, appends: int, sessions: int) -> list[float]:
    async def run() -> list[float]:
        async with AsyncLedger(url) as ledger:
            return await write(ledger, appends, sessions)

    return asyncio.run(run())


async def measure(
    url: str, shape: str, pool: ProcessPoolExecutor | None, size: argparse.Namespace
) -> tuple[float, float, float, float]:
    """Median appends without and with followers, the p95 of delivery, and idle CPU."""
    alone, followed, delays, idle = list[float](), list[float](), list[float](), list[float]()
    async with AsyncLedger(url) as ledger:
        sessions = [await ledger.session(f"s{n}", create=True) for n in range(size.followers)]
        members = ledger._sync()._scope.log.audience.watcher.members

        async def appends() -> list[float]:
            if pool is None:
                return await write(ledger, size.appends, size.followers)
            job = pool.submit(write_elsewhere, url, size.appends, size.followers)
            return await asyncio.wrap_future(job)

        async def tab(number: int) -> None:
            source = sessions[number] if shape == "own" else ledger
            async for event in source.follow(after="now"):
                assert isinstance(event.data, Appended)
                delays.append(time.monotonic() - float(event.data.message.text))

        for _ in range(size.rounds):
            alone += await appends()
            due = len(delays) + size.appends * (1 if shape == "own" else size.followers)
            tabs = [asyncio.create_task(tab(number)) for number in range(size.followers)]
            async with asyncio.timeout(300):
                while sum(members.copy().values()) < size.followers:
                    await asyncio.sleep(0.1)
                cpu, began = time.process_time(), time.monotonic()
                await asyncio.sleep(size.idle)
                idle.append((time.process_time() - cpu) / (time.monotonic() - began))
                followed += await appends()
                while len(delays) < due:
                    await asyncio.sleep(0.1)
            for each in tabs:
                each.cancel()
            await asyncio.wait(tabs)
    p95 = statistics.quantiles(delays, n=20, method="inclusive")[-1]
    return statistics.median(alone), statistics.median(followed), p95, statistics.mean(idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("followers", 1000), ("appends", 40), ("rounds", 2), ("idle", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()
    print(
        f"| Store | Followers | Writer | Append alone | Followed | Ratio (target {MOST_RATIO}) "
        f"| p95 delivery (target {MOST_MILLISECONDS} ms) | Idle CPU (target {MOST_CPU:.0%}) |"
    )
    print("|---" * 8 + "|")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
        urls = {"SQLite": f"sqlite:///{folder}/ledger.db"}
        if server := os.environ.get("TURNLEDGER_BENCH_POSTGRES"):
            urls["PostgreSQL"] = with_options(server, schema=f"bench_{secrets.token_hex(8)}")
        else:
            print("Skipped PostgreSQL: TURNLEDGER_BENCH_POSTGRES is not set.", file=sys.stderr)
        for store, shape, writer in product(urls, ("own", "all"), ("same process", "another")):
            elsewhere = pool if writer == "another" else None
            alone, followed, p95, cpu = asyncio.run(measure(urls[store], shape, elsewhere, size))
            ratio = followed / alone
            print(
                f"| {store} | {shape} | {writer} | {alone * 1000:.2f} ms "
                f"| {followed * 1000:.2f} ms | {ratio:.2f} | {p95 * 1000:.0f} ms | {cpu:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
