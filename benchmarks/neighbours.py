"""What a busy neighbour costs: another tenant's backlog, and searches that wait.

Run it alone: python -m benchmarks.neighbours [--events 200000]
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.peers.databases import Skipped, postgres_database
from turnledger import AsyncLedger, Ledger, Message

TARGET = 3
SEARCHES = 50
_WORDS = [f"w{number}" for number in range(5000)]
_SESSION, _LONGEST_SECONDS = 200, 35


def conversation(chance: random.Random, length: int) -> list[Message]:
    texts = (" ".join(chance.choices(_WORDS, k=12)) for _ in range(length))
    return [(Message.assistant if n % 2 else Message.user)(text) for n, text in enumerate(texts)]


def flood(url: str, events: int) -> None:
    history = conversation(random.Random(2), _SESSION - 1)
    with Ledger(url, tenant="busy") as ledger:
        for _ in range(events // _SESSION):
            ledger.create(history=history)


def p95(ledger: Ledger, going_on: Callable[[int], bool]) -> dict[str, float]:
    """Each query follows an append of the tenant's own, so it has to catch its view up."""
    session = ledger.create()
    queries: dict[str, Callable[[], object]] = {
        "list": lambda: ledger.sessions(limit=50),
        "search": lambda: ledger.search("w1 w2"),
    }
    times: dict[str, list[float]] = {name: [] for name in queries}
    while len(times["list"]) < 20 or going_on(len(times["list"])):
        session.retitle(f"Round {len(times['list'])}")
        for name, query in queries.items():
            began = time.perf_counter()
            query()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.quantiles(each, n=20)[-1] for name, each in times.items()}


def beside_a_backlog(store: str, url: str, events: int) -> None:
    chance = random.Random(1)
    with Ledger(url, tenant="small") as ledger:
        for _ in range(50):
            ledger.create(history=conversation(chance, 10))
        ledger.project()
        quiet = p95(ledger, lambda rounds: rounds < min(100, events // 100))
        before, deadline = ledger.health().head, time.monotonic() + _LONGEST_SECONDS
        writer = multiprocessing.get_context("spawn").Process(target=flood, args=(url, events))
        writer.start()
        while writer.is_alive() and "busy" not in ledger.tenants():
            time.sleep(0.05)
        busy = p95(ledger, lambda _: writer.is_alive() and time.monotonic() < deadline)
        writer.terminate()
        writer.join()
        added = ledger.health().head - before
    for name in quiet:
        report(f"{store}: {name}, p95, while the log grows by {added:,}", quiet[name], busy[name])


class Stalling:
    name = "stalling"

    def __init__(self) -> None:
        self.released = threading.Event()

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        if "stall" in texts:
            self.released.wait()
        return [[1.0, 2.0] for _ in texts]


async def beside_searches(store: str, url: str) -> None:
    embedder = Stalling()
    async with AsyncLedger(url, embedder=embedder) as ledger:
        session = await ledger.create()

        async def append() -> float:
            times = []
            for _ in range(200):
                began = time.perf_counter()
                await session.append(Message.user("hello"))
                times.append(time.perf_counter() - began)
            return statistics.median(times)

        alone = await append()
        await ledger.search("hello")
        await session.append(Message.user("stall"))
        searches = [asyncio.create_task(ledger.search("zebra")) for _ in range(SEARCHES)]
        try:
            await asyncio.sleep(1)
            beside = await asyncio.wait_for(append(), _LONGEST_SECONDS)
        finally:
            embedder.released.set()
        await asyncio.gather(*searches)
    report(f"{store}: async append, median, beside {SEARCHES} waiting searches", alone, beside)


def report(work: str, quiet: float, busy: float) -> None:
    ratio = busy / quiet
    verdict = "met" if ratio <= TARGET else "MISSED"
    cells = work, f"{quiet * 1000:.2f} ms", f"{busy * 1000:.2f} ms", f"{ratio:.2f}", verdict
    print(f"| {' | '.join(cells)} |", flush=True)


def measure(store: str, url: str, events: int) -> None:
    asyncio.run(beside_searches(store, url))
    beside_a_backlog(store, url, events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200_000)
    events = parser.parse_args().events
    print(f"| Work | Quiet | Busy | Ratio | At most {TARGET} |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        measure("SQLite", f"sqlite:///{Path(folder, 'ledger.db')}", events)
    try:
        with postgres_database() as url:
            measure("PostgreSQL", url, events)
    except Skipped as reason:
        print(f"PostgreSQL is skipped: {reason}.")


if __name__ == "__main__":
    main()
