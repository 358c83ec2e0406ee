"""Does a long history make appending or resuming slower? Ratios of medians, from one run."""

import argparse
import os
import platform
import sqlite3
from collections.abc import Callable
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from turnledger import Ledger, Message, SessionHandle

TEXT = ("The quick brown fox jumps over the lazy dog. " * 23)[:1000]
TURN = (Message.user(TEXT), Message.assistant(TEXT))


def grown(ledger: Ledger, id: str, messages: int) -> SessionHandle:
    session = ledger.create(id)
    for done in range(0, messages, 100):
        session.append(*(TURN * 50)[: messages - done])
    return session


def seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def report(title: str, pairs: list[tuple[float, float]]) -> None:
    small, large = (median(side) * 1000 for side in zip(*pairs, strict=True))
    print(f"{title}: {large:.3f} ms against {small:.3f} ms, ratio {large / small:.2f}")


def compare_appends(small_store: Ledger, large: SessionHandle, rounds: int) -> None:
    pairs = []
    for number in range(rounds):
        # A new session each round, in a store of its own, so that it really has 10 events.
        small = grown(small_store, f"small-{number}", 9)
        order = [small, large] if number % 2 else [large, small]
        took = {s.id: seconds(partial(s.append, TURN[0])) for s in order}
        pairs.append((took[small.id], took[large.id]))
    report(f"Append at {large.version - rounds:,} events against at 10", pairs)


def compare_resumes(small_url: str, large_url: str, rounds: int) -> None:
    def cold(url: str, id: str) -> float:
        with Ledger(url) as ledger:
            return seconds(lambda: ledger.resume(id).context())

    pairs = [(cold(small_url, "fresh"), cold(large_url, "large")) for _ in range(rounds)]
    report("Resume of that session, 200 messages live, against a new one of 200", pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=1000)
    options = parser.parse_args()
    print(
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"{platform.machine()}, {os.cpu_count()} cores"
    )
    with TemporaryDirectory() as folder:
        small_url, large_url = f"sqlite:///{folder}/small.db", f"sqlite:///{folder}/large.db"
        with Ledger(small_url) as small_store, Ledger(large_url) as large_store:
            large = grown(large_store, "large", options.events - 1)
            compare_appends(small_store, large, options.rounds)
            large.append(*TURN * 100)
            large.compact(keep_turns=100)
            grown(small_store, "fresh", 200)
        compare_resumes(small_url, large_url, max(options.rounds // 10, 1))


if __name__ == "__main__":
    main()
