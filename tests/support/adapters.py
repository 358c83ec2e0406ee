"""What the tests of every framework's adapter need."""

import asyncio
import functools
import os
import signal
import sqlite3
from contextlib import closing, contextmanager
from unittest.mock import patch

import pytest

from turnledger import Ledger
from turnledger.testing.workers import Worker

STORES = os.environ.get("TURNLEDGER_TEST_STORES", "sqlite,postgres").split(",")
SEEDS = range(3 if os.environ.get("TURNLEDGER_TEST_FAULTS") == "full" else 1)


def awaiting(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


@pytest.fixture(params=[kind for kind in STORES if kind in ("sqlite", "postgres")])
def database_url(request):
    return request.getfixturevalue(f"{request.param}_url")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def in_another_process(*scenarios):
    """Run async functions, each in a process of its own, until they end or die."""
    workers = [Worker(lambda report, s=s: asyncio.run(s())) for s in scenarios]
    for worker in workers:
        with worker:
            assert list(worker.reports()) == []


@contextmanager
def erasure_failing(id):
    """What runs within is cut short as it comes to erase from that session."""
    erase = Ledger.erase

    def failing(ledger, **options):
        if options["session_id"] == id and not options.get("dry_run"):
            raise ConnectionError
        return erase(ledger, **options)

    with patch.object(Ledger, "erase", failing), pytest.raises(ConnectionError):
        yield


def damage_last_event(path):
    last = "SELECT max(position) FROM turnledger_events"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"UPDATE turnledger_events SET body = x'00' WHERE position = ({last})")


def times_stored(ledger, text):
    return sum(repr(event.data).count(text) for event in ledger.events())


def bytes_on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.stem}*"))
