import re
import secrets
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psycopg
import pytest

from support import warm
from support.encryption import MASTER
from support.postgres import with_options

MANUAL = Path(__file__).parents[3] / "docs" / "postgresql.md"
OPENING = "import sys\nfrom turnledger import Ledger, Message\n"
WITH_KEYRING = f"""
import functools, os, turnledger
keyring = turnledger.Keyring(os.environ["TURNLEDGER_KEYRING"], master={MASTER!r})
Ledger = functools.partial(Ledger, keyring=keyring)
"""


@pytest.fixture
def schema():
    return f"test_{secrets.token_hex(8)}"


@pytest.fixture
def url(postgres_server, schema):
    """Always on our own server, as these tests make roles, end sessions and read the catalogs."""
    return with_options(postgres_server.url, schema=schema)


@pytest.fixture
def admin(postgres_server, schema):
    """A way behind the ledger's back."""
    options = f"-c search_path={schema}"
    with psycopg.connect(postgres_server.url, autocommit=True, options=options) as connection:
        yield connection


@pytest.fixture
def restrict(url, schema, admin):
    """Makes a role with the grants that the manual gives, and returns its URL."""

    def make_role():
        admin.execute(f"CREATE ROLE {schema} LOGIN PASSWORD 'secret'")
        [grants] = re.findall(r"```sql\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
        admin.execute(re.sub(r"\b(turnledger|agents_app)\b", schema, grants))
        return with_options(url, user=schema, password="secret")

    return make_role


@pytest.fixture
def python(is_encrypted):
    """Starts a program, with `Ledger`, `Message` and `sys` imported, and kills it afterwards."""
    started, opening = [], OPENING + WITH_KEYRING * is_encrypted

    def start(program, *arguments):
        source = opening + textwrap.dedent(program)
        command = [sys.executable, "-u", "-c", source, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(warm.Popen(command, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait
