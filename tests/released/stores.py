"""Where a release keeps each store, and how to get a working copy of one."""

import json
import secrets
import shutil
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

import psycopg

from released.acme import Granted, Rated
from turnledger import Ledger
from turnledger.extend import split_record
from turnledger_infrastructure.stores.opening import open_store

HOME = Path(__file__).parent
KINDS = ("sqlite", "jsonl", "postgres")
CHECKSUMS = "SHA256SUMS"


class Clock:
    """It moves on by a second each time that it is read."""

    def __init__(self, year=2026):
        self._now = datetime(year, 3, 1, 14, 0, tzinfo=UTC)

    def __call__(self):
        self._now += timedelta(seconds=1)
        return self._now


def releases():
    return sorted(HOME.glob("format-*"))


def file_url(kind, folder):
    return f"{kind}:///{folder / kind / ('ledger.db' if kind == 'sqlite' else 'ledger')}"


def copy_files(release, kind, folder):
    shutil.copytree(release / kind, folder / kind)
    return file_url(kind, folder)


def restore_dump(release, server):
    """Into a new database, as plain SQL with no help from psql."""
    name = f"released_{secrets.token_hex(6)}"
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    url = f"{server.url.removesuffix('postgres')}{name}"
    with psycopg.connect(url) as connection:
        connection.execute((release / "postgres" / "dump.sql").read_bytes())
    return url


def open_later(url, **options):
    """As a team would a year on, with its own event at a newer schema."""
    return Ledger(url, tenant="acme", events=[Rated, Granted], clock=Clock(2027), **options)


def records_of(url):
    store = open_store(url, create=False)
    try:
        return store.select_notifications(1, 100_000)
    finally:
        store.close()


def parsed(record):
    header, body = split_record(record.state)
    return json.loads(header), body and json.loads(body)


def recorded(release, kind):
    """A store's answers by group and question: those that all three gave, and its own."""
    found = defaultdict(dict)
    for file in (release / "answers.jsonl", release / kind / "answers.jsonl"):
        for group, question, answer in map(json.loads, file.read_bytes().splitlines()):
            found[group][question] = answer
    return dict(found)


def checksums(release):
    """In the format of `sha256sum`."""
    files = (path for path in release.rglob("*") if path.is_file() and path.name != CHECKSUMS)
    names = sorted(path.relative_to(release).as_posix() for path in files)
    return "".join(f"{sha256((release / n).read_bytes()).hexdigest()}  {n}\n" for n in names)
