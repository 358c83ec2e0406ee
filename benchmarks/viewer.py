"""Does a long session open more slowly in the viewer? Medians from one run, over loopback."""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread
from time import perf_counter

from turnledger import Ledger, Message, create_viewer
from turnledger.web import app

TEXT = ("The **quick** brown fox jumps over the lazy dog. " * 21)[:1000]
HUNDRED = (Message.user(TEXT), Message.assistant(TEXT)) * 50


def grow(ledger: Ledger, id: str, events: int, *, compacting: bool = False) -> None:
    session = ledger.create(id)
    while session.version < events:
        if compacting and len(session.context()) > 500 and session.version < events - 100:
            session.compact(lambda request: TEXT)
        session.append(*HUNDRED[: events - session.version])


@contextmanager
def served(ledger: Ledger) -> Iterator[HTTPConnection]:
    with app.listen("127.0.0.1", 0) as listener:
        running = app.Server(create_viewer(ledger, hosts=["127.0.0.1"]))
        thread = Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            with closing(HTTPConnection(*listener.getsockname())) as connection:
                yield connection
        finally:
            running.should_exit = True
            thread.join()


def milliseconds(connection: HTTPConnection, path: str) -> float:
    started = perf_counter()
    connection.request("GET", f"/sessions/{path}")
    response = connection.getresponse()
    assert response.read() and response.status == 200
    return (perf_counter() - started) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    events, middle = options.events, options.events // 2
    openings = {
        "100 events, with its chart and verification": "short",
        "1,000 events": "medium",
        f"{events:,} events, compacted every 500": "compacted",
        f"{events:,} events, all live": "live",
        f"{events:,} events, all live, at a search hit": f"live?around={middle}",
    }
    later = {
        "Chart, compacted": "compacted/calls?part=1",
        "Time travel, compacted": f"compacted/at/{middle}",
        "Verification": "compacted/integrity?part=1",
        "Chart, all live": "live/calls?part=1",
        "Time travel, all live": f"live/at/{events}",
    }
    with TemporaryDirectory() as folder, Ledger(f"sqlite:///{folder}/ledger.db") as ledger:
        grow(ledger, "short", 100)
        grow(ledger, "medium", 1000)
        grow(ledger, "compacted", events, compacting=True)
        grow(ledger, "live", events)
        ledger.sessions(), ledger.transcript("short")  # The views are built once, not for a page.
        with served(ledger) as connection:
            rounds = [
                [milliseconds(connection, path) for path in openings.values()]
                for _ in range(options.rounds)
            ]
            medians = [median(times) for times in zip(*rounds, strict=True)]
            for title, took in zip(openings, medians, strict=True):
                print(f"Open {title}: {took:.1f} ms, ratio {took / medians[0]:.2f}")
            for title, path in later.items():
                print(f"{title}, once: {milliseconds(connection, path):,.0f} ms")


if __name__ == "__main__":
    main()
