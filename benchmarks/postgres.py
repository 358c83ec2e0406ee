"""How commits scale with writers on PostgreSQL, and the round trips of a request.

It starts its own server:  PYTHONPATH=tests python -m benchmarks.postgres [SECONDS_A_SAMPLE]
"""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

import psycopg

from support.postgres import NotInstalled, PostgresServer, with_options
from support.round_trips import TARGETS, requests_by_work
from turnledger import Ledger, Message

Act = Callable[[], object]

WRITERS, ROUNDS = 32, 3
TEXT = "Where is my order? " * 10
# Each flush waits 10 ms first, as if for a distant standby.
SLOW_COMMITS = {"fsync": "on", "commit_delay": 10_000, "commit_siblings": 0}


def rate(writes: Sequence[Act], seconds: float, finish: Act) -> float:
    """Commits a second, with a thread for each writer. The time includes `finish`."""

    def repeat(write: Act) -> int:
        count = 0
        while time.perf_counter() < started + seconds:
            write()
            count += 1
        return count

    started = time.perf_counter()
    with ThreadPoolExecutor(len(writes)) as pool:
        commits = sum(pool.map(repeat, writes))
    finish()
    return commits / (time.perf_counter() - started)


def writer_rates(server: PostgresServer, seconds: float) -> dict[str, float]:
    """The contenders take turns, so that a slow moment falls on them all."""
    server.ask("CREATE TABLE plain (id bigserial PRIMARY KEY, body text)")
    with ExitStack() as stack:
        ledger = stack.enter_context(Ledger(with_options(server.url, pool_size=WRITERS + 1)))
        connect = partial(psycopg.connect, server.url, autocommit=True)
        ours = [
            partial(ledger.for_tenant(f"t{number}").create().append, Message.user(TEXT))
            for number in range(WRITERS)
        ]
        plain = [
            partial(connection.execute, "INSERT INTO plain (body) VALUES (%s)", [TEXT])
            for connection in (stack.enter_context(connect()) for _ in range(WRITERS))
        ]
        # A commit is not counted as done until it has its position.
        numbered = ledger._scope.log.store.max_notification_id
        samples: dict[str, tuple[Sequence[Act], Act]] = {
            "one": (ours[:1], numbered),
            "many": (ours, numbered),
            "one plain": (plain[:1], tuple),
            "many plain": (plain, tuple),
        }
        rate(ours, seconds / 2, numbered)
        rounds = [
            {name: rate(writes, seconds, finish) for name, (writes, finish) in samples.items()}
            for _ in range(ROUNDS)
        ]
    return {name: median(each[name] for each in rounds) for name in samples}


def report(work: str, figure: object, target: str, is_met: bool) -> None:
    print(f"| {work} | {figure} | {target} | {'met' if is_met else 'MISSED'} |")


def main(seconds: float = 2) -> None:
    with PostgresServer(shared_buffers="128MB", **SLOW_COMMITS) as server:
        rates = writer_rates(server, seconds)
        requests = requests_by_work(server, "round_trips")
    print("| Work | Measured | Target | |\n|---|---|---|---|")
    for work, other, target in (
        (f"{WRITERS} writers against 1", "one", 12),
        (f"{WRITERS} writers against as many plain inserts", "many plain", 0.5),
    ):
        ratio = rates["many"] / rates[other]
        figure = f"{ratio:.2f}x ({rates['many']:,.0f} and {rates[other]:,.0f} a second)"
        report(work, figure, f"at least {target}x", ratio >= target)
    for work, most in TARGETS.items():
        count = len(requests[work])
        report(f"Round trips: {work}", count, f"at most {most}", count <= most)
    print(f"\nOne plain insert took {1000 / rates['one plain']:.1f} ms.")


if __name__ == "__main__":
    try:
        main(*map(float, sys.argv[1:]))
    except NotInstalled as error:
        print(f"Skipped: {error}.")
