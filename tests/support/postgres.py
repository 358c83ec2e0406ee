"""Throwaway PostgreSQL and PgBouncer servers on loopback, and the fixtures that use them."""

import atexit
import hmac
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from base64 import b64encode
from contextlib import contextmanager
from hashlib import pbkdf2_hmac, sha256
from pathlib import Path
from urllib.parse import urlencode

import psycopg
import pytest
from psycopg import sql

from turnledger import Ledger

HOST = "127.0.0.1"
USER = "turnledger_test"


class NotInstalled(Exception):
    pass


def program(name):
    newest_first = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda bin: -float(bin.parent.name)
    )
    folders = [*map(str, newest_first), os.environ.get("PATH", ""), "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise NotInstalled(f"{name} is not installed")


def with_options(url, **options):
    """A later option outranks an earlier one of the same name."""
    return f"{url}{'&' if '?' in url else '?'}{urlencode(options)}"


def impatient(url, idle_timeout, **options):
    """The store is made first: unlike a view's batch, that is not tried again after a stall."""
    Ledger(url).close()
    return with_options(url, idle_timeout=idle_timeout, **options)


class _Server:
    """`with` starts it, and then stops it and removes its files. A restart keeps its port."""

    def __init__(self, password):
        self.password = password
        self.port = None
        self._process = self._watchdog = None
        self._creator = os.getpid()
        self.folder = Path(tempfile.mkdtemp(prefix="turnledger-server-"))
        self._as_user = {"cwd": self.folder}
        if os.geteuid() == 0:  # Neither server will run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        atexit.register(self.close)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception):
        self.close()

    @property
    def url(self):
        return f"postgresql://{USER}:{self.password}@{HOST}:{self.port}/postgres"

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def start(self):
        if self._process:
            return
        self.port = self.port or _free_port()
        command = self._command()
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._as_user
            )
        # If this process is killed, the pipe closes and the server goes too.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read _ || kill -TERM {self._process.pid}"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        deadline = time.monotonic() + 60
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{self.log}")
            time.sleep(0.02)

    def stop(self, *, crash=False):
        """With `crash`, nothing is flushed, and PostgreSQL recovers from its WAL when it starts."""
        if self._process:
            self._watchdog.communicate(b"\n")
            self._process.send_signal(self._signal(crash))
            self._process.wait()
            self._process = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def close(self):
        if os.getpid() == self._creator:
            self.stop(crash=True)
            shutil.rmtree(self.folder, ignore_errors=True)
            atexit.unregister(self.close)

    def _answers(self):
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    def _write(self, name, text):
        file = self.folder / name
        file.write_text(text)
        file.chmod(0o644)
        return file


class PostgresServer(_Server):
    """`settings` are the server's own. fsync is off, which only a loss of power would show."""

    def __init__(self, *, standby_of=None, **settings):
        self._initdb, self._postgres = program("initdb"), program("postgres")
        super().__init__(standby_of.password if standby_of else secrets.token_hex(12))
        self._primary = standby_of
        self._settings = {
            "listen_addresses": HOST,
            "unix_socket_directories": "",
            "fsync": "off",
            "shared_buffers": "32MB",
            "max_connections": 200,
            **settings,
        }

    def _command(self):
        data = self.folder / "data"
        if self._primary and not data.exists():
            options = ["--no-sync", "--checkpoint=fast", "--write-recovery-conf"]
            command = [program("pg_basebackup"), *options, "-d", self._primary.url, "-D", data]
            subprocess.run(command, check=True, capture_output=True, **self._as_user)
        elif not data.exists():
            secret = self._write("password", _scram_secret(self.password))
            options = ["--no-sync", "--encoding=UTF8", "--locale=C", "--auth=scram-sha-256"]
            options += [f"--username={USER}", f"--pwfile={secret}"]
            subprocess.run(
                [self._initdb, *options, data], check=True, capture_output=True, **self._as_user
            )
        settings = {**self._settings, "port": self.port}
        return [self._postgres, "-D", data, *(f"--{k}={v}" for k, v in settings.items())]

    def ask(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def _signal(self, crash):
        return signal.SIGQUIT if crash else signal.SIGINT


class PgBouncer(_Server):
    """Transaction mode, before a `PostgresServer`. `settings` are PgBouncer's own."""

    def __init__(self, server, **settings):
        self._pgbouncer = program("pgbouncer")
        super().__init__(server.password)
        self._server, self._settings = server, settings

    def _command(self):
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": self._write("users", f'"{USER}" "{self.password}"\n'),
            "pool_mode": "transaction",
            "max_client_conn": 500,
            "server_login_retry": 1,
            # So that whatever relies on staying with one server session fails soon.
            "server_round_robin": 1,
            **self._settings,
        }
        lines = ["[databases]", f"* = host={HOST} port={self._server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        return [self._pgbouncer, self._write("pgbouncer.ini", "\n".join(lines) + "\n")]

    def _signal(self, crash):
        return signal.SIGKILL


def _scram_secret(password):
    """Hashed once. The usual 4,096 rounds would be half of a client's cost of connecting."""
    salt = secrets.token_bytes(16)
    salted = pbkdf2_hmac("sha256", password.encode(), salt, 1)
    client, server = (hmac.digest(salted, key, "sha256") for key in (b"Client Key", b"Server Key"))
    parts = (b64encode(part).decode() for part in (salt, sha256(client).digest(), server))
    return "SCRAM-SHA-256$1:{}${}:{}".format(*parts)


def _free_port():
    """Below the ephemeral range, where no client will take it while its server restarts."""
    while True:
        port = 15_000 + secrets.randbelow(15_000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


@contextmanager
def replicated(primary):
    """A standby that every commit waits for. Once promoted, it waits for none of its own."""
    with PostgresServer(standby_of=primary, wal_retrieve_retry_interval="20ms") as standby:
        primary.ask("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.ask("SELECT pg_reload_conf()")
        deadline = time.monotonic() + 60
        while primary.ask("SELECT sync_state FROM pg_stat_replication") != [("sync",)]:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        yield standby


@contextmanager
def order_locked(connection):
    """As by a commit that is slow to flush, so that other commits get no positions."""
    with connection.transaction():
        lock = "SELECT pg_advisory_xact_lock(hashtextextended(log_id, 0)) FROM turnledger_log"
        connection.execute(lock)
        yield


@contextmanager
def skip_unless_installed():
    try:
        yield
    except NotInstalled as error:
        if os.environ.get("CI"):
            pytest.fail(f"{error}, and CI must run these tests.")
        pytest.skip(f"{error}. Install PostgreSQL and PgBouncer, or set TURNLEDGER_TEST_POSTGRES.")


@pytest.fixture(scope="session")
def postgres_server():
    """One for each worker, shared by its tests. A test that stops a server starts its own."""
    with skip_unless_installed():
        server = PostgresServer(autovacuum="off", wal_level="minimal", max_wal_senders=0)
    with server:
        yield server


@pytest.fixture
def postgres_url(request):
    """An empty store: a schema that does not exist yet."""
    given = os.environ.get("TURNLEDGER_TEST_POSTGRES")
    url = given or request.getfixturevalue("postgres_server").url
    schema = f"test_{secrets.token_hex(8)}"
    yield with_options(url, schema=schema)
    if given:
        with psycopg.connect(url.replace("+psycopg", "", 1), autocommit=True) as connection:
            drop = sql.SQL("DROP SCHEMA IF EXISTS {} CASCADE").format(sql.Identifier(schema))
            connection.execute(drop)
