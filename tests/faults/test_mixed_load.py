"""All at once, while workers are killed and frozen, and the server restarts and fails over."""

import time
from collections import Counter
from itertools import count

import pytest

from faults.history import faults_in
from faults.mixed_load import MIX, TENANTS, Client, Load, operations_in
from support.postgres import HOST, PostgresServer, replicated, skip_unless_installed, with_options
from turnledger import Ledger
from turnledger.idempotency import KeyWindow
from turnledger_infrastructure.stores.postgres import functions
from turnledger_infrastructure.stores.sqlite.store import SqliteStore


@pytest.fixture
def suffer(tmp_path, chance, times, figures):
    def run(kind, url, *, repeated=(), halfway=()):
        faults = ["kill", "freeze", *repeated] * times(short=1, full=20)
        chance.shuffle(faults)
        faults[len(faults) // 2 : len(faults) // 2] = halfway
        answers = times(short=20, full=40)
        with Load(url, tmp_path, chance, workers=times(short=3, full=6)) as load:
            ours = {"kill": load.kill, "freeze": lambda: load.freeze(times(short=0.2, full=2.5))}
            for fault in faults:
                load.let_run(answers)
                ours.get(fault, fault)()
            load.let_run(answers)
        operations = operations_in(tmp_path)
        assert faults_in(url, operations) == {}
        answered = Counter(op["kind"] for op in operations if "answer" in op)
        assert len(answered) >= times(short=len(MIX) - 1, full=len(MIX))
        figures(
            f"{kind}: {answered.total()} of {len(operations)} mixed operations were acknowledged "
            f"through {len(faults)} faults, and their history broke no rule"
        )

    return run


@pytest.mark.long
def test_on_sqlite(suffer, url):
    suffer("sqlite", url)


@pytest.mark.long
def test_on_postgres(suffer):
    with skip_unless_installed():
        primary = PostgresServer()
    with primary, replicated(primary) as standby:
        running = [primary]

        def restart():
            running[0].restart(crash=True)

        def fail_over():
            """The restart shows commits that the standby lacks, and the failover loses them."""
            standby.stop()
            time.sleep(0.2)
            restart()
            time.sleep(0.7)
            primary.stop(crash=True)
            standby.start()
            assert standby.ask("SELECT pg_promote()") == [(True,)]
            running[0] = standby

        hosts = {"host": f"{HOST},{HOST}", "port": f"{primary.port},{standby.port}"}
        url = with_options(primary.url, **hosts, target_session_attrs="read-write", idle_timeout=1)
        suffer("postgres", url, repeated=[restart], halfway=[fail_over])


def now_and_then(patch, owner, name, wrong):
    right, calls = getattr(owner, name), count(1)

    def either(*arguments, **options):
        if next(calls) % 5:
            return right(*arguments, **options)
        return wrong(right, *arguments, **options)

    patch.setattr(owner, name, either)


def forgets_commits(patch):
    now_and_then(patch, SqliteStore, "insert_events", lambda *_, **__: [])


def keeps_erased_text(patch):
    patch.setattr(SqliteStore, "blank", lambda *_: None)


def passes_over_slow_commits(patch):
    """As a bare sequence does, when 8 is visible before 7."""
    right = SqliteStore.select_notifications

    def with_holes(*arguments, **options):
        page = right(*arguments, **options)
        return [found for found in page[:-1] if found.id % 7] + list(page[-1:])

    patch.setattr(SqliteStore, "select_notifications", with_holes)


def lists_late(patch):
    right = Ledger.sessions
    patch.setattr(Ledger, "sessions", lambda ledger: right(ledger)[1:])


def forgets_keys(patch):
    patch.setattr(KeyWindow, "get", lambda *_: None)


def mixes_tenants(patch):
    now_and_then(patch, Ledger, "for_tenant", lambda right, ledger, _: right(ledger, TENANTS[0]))


def numbers_its_queue_backwards(patch):
    broken = functions.DEFINITIONS.replace("ORDER BY ticket", "ORDER BY streams[1] DESC, ticket")
    patch.setattr(functions, "DEFINITIONS", broken.replace("AND pg_try", "AND NOT true AND pg_try"))


BREAKAGES = {
    forgets_commits: "lost",
    keeps_erased_text: "back after its erasure",
    passes_over_slow_commits: "followed wrongly",
    lists_late: "stale",
    forgets_keys: "doubled",
    mixes_tenants: "crossed",
    numbers_its_queue_backwards: "reordered",
}


@pytest.mark.long
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_checker_fails_on_a_store_that_is_broken(breakage, request, tmp_path):
    kind = "postgres" if breakage is numbers_its_queue_backwards else "sqlite"
    url = request.getfixturevalue(f"{kind}_url")
    with pytest.MonkeyPatch.context() as patch:
        breakage(patch)
        Client(url, "w", seed=1).run(tmp_path / "w.journal", range(60))
    assert BREAKAGES[breakage] in faults_in(url, operations_in(tmp_path))
