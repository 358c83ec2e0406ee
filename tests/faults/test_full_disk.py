"""A disk that is really full: a small tmpfs.

Mounting one takes root. A limit on file size stands in for it everywhere, for SQLite and JSONL:
the kernel still cuts writes short and refuses them, though with another error number.
"""

import os
import random
import resource
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest
from psycopg.sql import SQL, Identifier

from support.conversation import texts, user
from turnledger import Ledger, StoreError
from turnledger.testing.workers import Worker


@pytest.fixture
def disk():
    # Not under tmp_path, which a database server's user cannot enter.
    folder = Path(tempfile.mkdtemp(prefix="turnledger-disk-"))
    try:
        command = ["mount", "-t", "tmpfs", "-o", "size=24m,mode=755", "tmpfs", folder]
        if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("A tmpfs cannot be mounted here, so only the file size limit is tested.")
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
    finally:
        folder.rmdir()


@pytest.fixture
def url_on_disk(request, kind, disk):
    if kind != "postgres":
        yield f"{kind}:///{disk}/ledger"
        return
    # The tables fill up and the WAL does not. With no room for that, the server would stop.
    server, name = request.getfixturevalue("postgres_server"), f"disk_{secrets.token_hex(4)}"
    space, owner = disk / "space", server.folder.stat()
    space.mkdir(0o700)
    os.chown(space, owner.st_uid, owner.st_gid)

    def run(*statements):
        with psycopg.connect(server.url, autocommit=True) as connection:
            for statement in statements:
                connection.execute(SQL(statement).format(name=Identifier(name), at=str(space)))

    run("CREATE TABLESPACE {name} LOCATION {at}", "CREATE DATABASE {name} TABLESPACE {name}")
    yield f"{server.url.rpartition('/')[0]}/{name}"
    run("DROP DATABASE {name} WITH (FORCE)", "DROP TABLESPACE {name}")


@contextmanager
def filled(disk, room):
    ballast = disk / "ballast"
    # A server may write meanwhile, so the free space cannot be known in advance.
    with suppress(OSError):
        ballast.write_bytes(bytes(shutil.disk_usage(disk).total))
    os.truncate(ballast, ballast.stat().st_size - room)
    yield
    ballast.unlink()


@contextmanager
def limited(folder, room):
    _, hard = before = resource.getrlimit(resource.RLIMIT_FSIZE)
    largest = max(file.stat().st_size for file in folder.rglob("*"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest + room, hard))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run_out_of_space(report, url, shortage, folder, rounds, seed):
    chance, said = random.Random(seed), []
    with Ledger(url) as ledger:
        session = ledger.create("s")
        for round in range(rounds):
            with shortage(folder, 4096 * chance.randrange(12) if round else 0):
                with pytest.raises(StoreError) as error:
                    for _ in range(2000):
                        new = [f"private {chance.randbytes(4000).hex()}" for _ in range(3)]
                        session.append(*map(user, new))
                        said += new
                assert "private" not in str(error.value)
                assert texts(ledger.resume("s").context()) == said
                with suppress(StoreError):
                    ledger.create(f"new-{round}")
            said.append("space is back")
            assert session.append(user(said[-1])).version == len(said) + 1
            assert ledger.session(f"new-{round}", create=True).version == 1
            report(error.value)
    with Ledger(url) as ledger:
        assert texts(ledger.resume("s").context()) == said
        assert ledger.verify().problems == []


def test_on_a_full_disk_an_append_fails_cleanly_and_the_next_one_works(
    kind, url_on_disk, disk, times, chance, figures
):
    rounds = times(short=2, full=20)
    with Worker(run_out_of_space, url_on_disk, filled, disk, rounds, chance.random()) as worker:
        errors = list(worker.reports())
    assert [error.retryable for error in errors] == [True] * rounds
    figures(f"{kind}: a tmpfs filled {rounds} times, and the next append worked each time")


@pytest.mark.parametrize("kind", ["sqlite", "jsonl"])
def test_at_a_file_size_limit_an_append_fails_cleanly_and_the_next_one_works(
    store_url, tmp_path, times, chance
):
    rounds = times(short=2, full=10)
    with Worker(run_out_of_space, store_url, limited, tmp_path, rounds, chance.random()) as worker:
        assert len(list(worker.reports())) == rounds
