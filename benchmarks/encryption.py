"""What a keyring costs: the same work on a plain store and an encrypted one, in turns.

It starts its own server:  PYTHONPATH=tests python -m benchmarks.encryption [MESSAGES]
"""

import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter

from benchmarks.search.corpus import ONE_USER, visits
from support.postgres import PostgresServer, with_options
from turnledger import Keyring, Ledger, Message

TIME_TARGET, SIZE_TARGET = 1.25, 1.1
MESSAGES, ROUNDS = 10_000, 60
LENGTHS = (20, 1000)

Operation = Callable[[Ledger, int], object]


class Hashed:
    """Vectors of MiniLM's size at almost no cost. A real model would add the same to both sides."""

    name = "hashed"

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        vectors = [[0.0] * 384 for _ in texts]
        for text, vector in zip(texts, vectors, strict=True):
            for word in text.split():
                vector[zlib.crc32(word.encode()) % len(vector)] += 1
        return vectors


def exchange(texts: list[str]) -> list[Message]:
    return [(Message.user, Message.assistant)[n % 2](text) for n, text in enumerate(texts)]


def fill(ledger: Ledger, messages: int) -> list[str]:
    texts = list[str]()
    for visit in visits(messages):
        session = ledger.session(visit.session_id, create=True, user=visit.user)
        session.append(*exchange(visit.texts))
        texts += visit.texts
    for length in LENGTHS:
        ledger.create(f"of-{length}").append(*exchange((texts * length)[:length]))
    return texts


def operations(
    ledgers: list[Ledger], hybrids: list[Ledger], texts: list[str]
) -> Iterator[tuple[str, Operation, bool]]:
    """Each with its name, and whether it has a target."""
    hybrid = dict(zip(map(id, ledgers), hybrids, strict=True))
    handles = {id(ledger): ledger.create("appended") for ledger in ledgers}

    def said(number: int) -> Message:
        return Message.user(texts[number * 7 % len(texts)])

    def words(number: int) -> str:
        return " ".join(said(number).text.split()[:5])

    def resume(length: int, *, key_too: bool) -> Operation:
        def cold(ledger: Ledger, _: int) -> object:
            log = ledger._scope.log
            log.cache.clear()
            if key_too and (keys := getattr(log.store, "keys", None)):
                keys.cached.pop(f"default/session/of-{length}", None)
            return ledger.resume(f"of-{length}").context()

        return cold

    def append_and_search(ledger: Ledger, number: int) -> object:
        handles[id(ledger)].append(said(number))
        return ledger.search(words(number), user=ONE_USER)

    def by_meaning(user: str | None) -> Operation:
        return lambda ledger, n: hybrid[id(ledger)].search(words(n), user=user)

    yield "Search a tenant", lambda ledger, n: ledger.search(words(n)), True
    yield "Search one user", lambda ledger, n: ledger.search(words(n), user=ONE_USER), True
    yield "Search a tenant, with vectors", by_meaning(None), True
    yield "Search one user, with vectors", by_meaning(ONE_USER), True
    yield "Append, index it and search", append_and_search, True
    yield "List 50 sessions", lambda ledger, _: ledger.sessions(), False
    for length in LENGTHS:
        yield f"Resume {length} messages, from the log", resume(length, key_too=False), True
        yield f"Resume {length} messages, and fetch the key", resume(length, key_too=True), True
    yield "Resume again", lambda ledger, _: ledger.resume(f"of-{LENGTHS[-1]}").context(), True
    yield "Append", lambda ledger, n: handles[id(ledger)].append(said(n)), True
    yield "Append on a new handle", lambda ledger, n: ledger.session("of-20").append(said(n)), True
    yield "Create a session", lambda ledger, n: ledger.create(f"new-{n}"), False


def timed(ledgers: list[Ledger], operation: Operation, rounds: int) -> list[float]:
    samples, random = [list[float]() for _ in ledgers], Random(0)
    for number in range(rounds):
        for index in random.sample(range(len(ledgers)), len(ledgers)):
            started = perf_counter()
            operation(ledgers[index], number)
            samples[index].append((perf_counter() - started) * 1000)
    return list(map(median, samples))


def report(store: str, name: str, figures: list[float], target: float | None) -> None:
    ratio = figures[1] / figures[0]
    verdict = "" if target is None else " met" if ratio <= target else " MISSED"
    print(f"| {store} | {name} | {figures[0]:.2f} | {figures[1]:.2f} | {ratio:.2f}{verdict} |")


def compare(
    store: str, urls: list[str], keys: str, size: Callable[[int], int], messages: int
) -> None:
    with ExitStack() as stack:
        keyrings = None, Keyring(keys, master=os.urandom(32))
        for url, keyring in zip(urls, keyrings, strict=True):
            with Ledger(url, keyring=keyring) as ledger:
                texts = fill(ledger, messages)
        report(store, "The log, in MB", [size(index) / 1e6 for index in (0, 1)], SIZE_TARGET)
        ledgers, hybrids = (
            [
                stack.enter_context(Ledger(url, keyring=keyring, embedder=embedder))
                for url, keyring in zip(urls, keyrings, strict=True)
            ]
            for embedder in (None, Hashed())
        )
        building = timed(ledgers, lambda ledger, _: ledger.search("anything"), 1)
        report(store, "Build the search index, once, in ms", building, None)
        for ledger in hybrids:
            ledger.search("build the vectors")
        for name, operation, has_target in operations(ledgers, hybrids, texts):
            figures = timed(ledgers, operation, min(ROUNDS, messages // 20))
            report(store, f"{name}, in ms", figures, TIME_TARGET if has_target else None)


def main(messages: int) -> None:
    print(f"| Store | {messages:,} messages | Plain | Encrypted | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("plain.db", "encrypted.db", "keys.db")]
        *urls, keys = (f"sqlite:///{file}" for file in files)
        compare("SQLite", urls, keys, lambda index: files[index].stat().st_size, messages)
    with PostgresServer(fsync="on") as server:
        schemas = "plain", "encrypted", "keys"
        *urls, keys = (with_options(server.url, schema=schema) for schema in schemas)

        def size(index: int) -> int:
            table = f"{schemas[index]}.turnledger_events"
            return int(server.ask(f"SELECT pg_total_relation_size('{table}')")[0][0])

        compare("PostgreSQL", urls, keys, size, messages)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else MESSAGES)
