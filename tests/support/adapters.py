"""What the tests of every framework's adapter need."""

import asyncio
import functools
import os
import signal

import pytest

from turnledger.testing.workers import Worker

STORES = os.environ.get("TURNLEDGER_TEST_STORES", "sqlite,postgres").split(",")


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


def times_stored(ledger, text):
    return sum(repr(event.data).count(text) for event in ledger.events())


def bytes_on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.stem}*"))
