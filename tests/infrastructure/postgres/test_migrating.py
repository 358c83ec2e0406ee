import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psycopg
import pytest
import typer
from sqlalchemy import Column, Integer, func, select
from typer.testing import CliRunner

from released.stores import HOME, copy_files, open_later, restore_dump
from support.conversation import user
from support.postgres import order_locked, program, with_options
from turnledger import InvalidArgument, Ledger, StoreError
from turnledger.cli.options import Target
from turnledger.cli.store import migrate
from turnledger.extend import Projection


class Seen(Projection):
    name = "seen"

    def __init__(self):
        self.rows = self.table("rows", Column("position", Integer))

    def apply(self, connection, events):
        for event in events:
            connection.execute(self.rows.insert(), {"position": event.position})

    def count(self, connection):
        return connection.scalar(select(func.count()).select_from(self.rows))


@pytest.fixture
def restricted_url(url, restrict):
    run_migrate(url)
    return restrict()


def run_migrate(url, *arguments, views=None):
    app = typer.Typer()
    app.command()(migrate)
    target = Target(url, "default", views, None, keyring_url=os.environ.get("TURNLEDGER_KEYRING"))
    ran = CliRunner().invoke(app, ["--json", *arguments], obj=target, catch_exceptions=False)
    return ran.exit_code, json.loads(ran.stdout)


def test_a_check_makes_nothing_and_fails_until_all_is_migrated(url, schema, admin):
    views = f"{url}_views"
    assert run_migrate(url, "--check") == (1, {"missing": ["the log"]})
    Ledger(url).close()
    missing = ["catalog", "transcript", "memory", "usage", "tool_calls", "knowledge"]
    assert run_migrate(url, "--check", views=views) == (1, {"missing": missing})
    assert admin.execute("SELECT to_regnamespace(%s)", [f"{schema}_views"]).fetchone() == (None,)
    assert run_migrate(url, views=views) == (0, {"created": missing})
    assert run_migrate(url, views=views) == (0, {"created": []})
    assert run_migrate(url, "--check", views=views) == (0, {"missing": []})


def test_any_store_can_be_migrated(path):
    created = ["the log", "catalog", "transcript", "memory", "usage", "tool_calls", "knowledge"]
    assert run_migrate(f"sqlite:///{path}") == (0, {"created": created})
    assert run_migrate(f"sqlite:///{path}", "--check") == (0, {"missing": []})


@pytest.mark.parametrize("name", ["absent:Thing", "json:absent", "json:loads", "not a name"])
def test_a_projection_that_cannot_be_loaded_is_named(name):
    with pytest.raises(InvalidArgument, match=name):
        run_migrate("memory://", "--projection", name)


def test_a_role_without_ddl_rights_runs_everything_once_migrated(
    url, restricted_url, first_position
):
    seen = Seen()
    with Ledger(restricted_url, projections=[seen]) as ledger:
        ledger.create("kept").append(user("zebra"))
        ledger.create("gone", user="alice").append(user("zebra"))
        with pytest.raises(StoreError, match="turnledger migrate"):
            ledger.query(seen, seen.count)
        assert run_migrate(url, "--projection", f"{__name__}:Seen") == (0, {"created": ["seen"]})
        assert ledger.query(seen, seen.count) == first_position + 3
        ledger.rebuild()
        assert ledger.query(seen, seen.count) == first_position + 3
        ledger.erase(user="alice")
        assert [info.id for info in ledger.sessions()] == ["kept"]
        assert [hit.session_id for hit in ledger.search("zebra")] == ["kept"]
        assert len(ledger.transcript("kept")) == 1
        assert ledger.verify().ok
    assert run_migrate(restricted_url, "--check") == (0, {"missing": []})


def test_a_dump_holds_no_trace_of_what_was_erased(url, restricted_url, postgres_server, schema):
    def traces():
        command = [program("pg_dump"), "--schema", schema, postgres_server.url]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        words = ("zorblax", "quuxan", "xyzzi", "plugh")
        return [word for word in words if word in dump or word.encode().hex() in dump]

    with Ledger(restricted_url) as ledger:
        session = ledger.create("s", user="quuxan", title="xyzzi", labels={"plugh": "plugh"})
        session.append(user("zorblax"))
        ledger.rebuild()
        assert len(traces()) == 4
        ledger.erase(user="quuxan")
        assert traces() == []
        ledger.rebuild()
        assert traces() == []


@pytest.fixture
def old(postgres_server):
    """A database as the first release left it, with a role that has that release's grants."""
    url = restore_dump(HOME / "format-1", postgres_server)
    role = url.rpartition("/")[2]
    with psycopg.connect(url, autocommit=True, options="-c search_path=turnledger") as admin:
        admin.execute(f"""
            CREATE ROLE {role} LOGIN PASSWORD 'secret';
            ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
            GRANT USAGE ON SCHEMA turnledger TO {role};
            GRANT SELECT ON turnledger_log TO {role};
            GRANT SELECT, INSERT, UPDATE ON turnledger_heads TO {role};
            GRANT SELECT, INSERT, UPDATE (body) ON turnledger_events TO {role}
        """)
        yield SimpleNamespace(
            url=url, admin=admin, restricted_url=with_options(url, user=role, password="secret")
        )


def cursors_in(admin):
    return admin.execute("""
        SELECT position || '.' || encode(sha256(header), 'hex') FROM turnledger_events
        WHERE stream <> '/erasure/journal' ORDER BY position
    """).fetchall()


def test_an_old_log_keeps_its_hashes_and_cursors_even_under_a_publication(old):
    saved = [cursor for (cursor,) in cursors_in(old.admin)]
    old.admin.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    for _ in range(2):
        assert run_migrate(old.url, "--check") == (1, {"missing": ["the log"]})
    assert run_migrate(old.url)[1]["created"][0] == "the log"
    with open_later(old.url) as ledger:
        followed = ledger.follow(after=saved[9], all_tenants=True, timeout=0)
        assert [event.cursor for event in followed] == saved[10:]
        assert ledger.verify(all_tenants=True).ok


def test_every_table_can_be_written_under_a_publication(old):
    old.admin.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    run_migrate(old.url, "--projection", f"{__name__}:Seen")
    with Ledger(old.url, tenant="new", projections=[Seen()]) as ledger:
        with order_locked(old.admin):
            ledger.create("s", user="alice").append(user("zebra"))
        assert len(ledger.search("zebra")) == 1
        assert ledger.erase(user="alice").events == 2
        ledger.rebuild()
        assert ledger.verify().ok
    tables = old.admin.execute("SELECT tablename FROM pg_publication_tables").fetchall()
    assert ("turnledger_log",) in tables
    for (table,) in tables:
        old.admin.execute(f"DELETE FROM {table} WHERE false")


def delete_by_hand(admin, stream, heads):
    for table in ("turnledger_events", heads):
        assert admin.execute(f"DELETE FROM {table} WHERE stream = %s", [stream]).rowcount


def test_a_tenant_finds_a_session_that_was_deleted_with_its_head(
    url, restricted_url, admin, first_position
):
    with Ledger(restricted_url) as ledger:
        others = ledger.for_tenant("other"), ledger.for_tenant("third")
        ledger.create("kept"), ledger.create("gone"), others[0].create(), others[1].create()
        delete_by_hand(admin, "default/session/gone", "turnledger_stream_heads")
        gap, named = ledger.verify().problems
        assert f"nothing stands at position {first_position + 1}" in gap.reason
        assert named.session_id == "gone"
        assert others[1].verify().ok


def test_a_gap_from_before_the_migration_is_still_found(old):
    [(stream,)] = old.admin.execute("SELECT stream FROM turnledger_events WHERE position = 1")
    delete_by_hand(old.admin, stream, "turnledger_heads")
    with Ledger(old.url, tenant="new", views="memory://") as ledger:
        assert not ledger.verify().ok


@pytest.mark.parametrize("kind", ["sqlite", "jsonl"])
def test_a_check_changes_no_file(kind, tmp_path, monkeypatch):
    def check():
        def files():
            return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

        before, (status, said) = files(), run_migrate(url, "--check")
        assert files() == before
        return status, said["missing"]

    monkeypatch.setattr("turnledger_infrastructure.stores.jsonl.tenants.STRETCH", 4)
    url = copy_files(HOME / "format-1", kind, tmp_path)
    assert check() == (1, ["the log"])
    assert run_migrate(url)[1]["created"][0] == "the log"
    with Ledger(url) as ledger, monkeypatch.context() as dying:
        dying.setattr(type(ledger._scope.log.store), "blank", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ledger.erase(session_id=ledger.create().id)
    assert check() == (0, [])
    [views] = tmp_path.rglob("*views*")
    views.write_bytes(b"damaged" * 1000)
    assert check()[0] == 1
    views.unlink()
    assert check()[0] == 1


def test_a_role_that_may_not_migrate_is_told_so_and_needs_no_new_grant(old):
    with pytest.raises(StoreError, match="turnledger migrate"):
        Ledger(old.restricted_url)
    Ledger(old.url).close()
    with Ledger(old.restricted_url, views="memory://", tenant="new") as ledger:
        with order_locked(old.admin):
            ledger.create("s").append(user("zebra"))
        assert [hit.text for hit in ledger.search("zebra")] == ["zebra"]


def test_a_migration_that_is_killed_changes_nothing(old, python, wait_until):
    before = cursors_in(old.admin)
    old.admin.execute("""
        CREATE FUNCTION stall() RETURNS event_trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM pg_advisory_xact_lock(7); END $$;
        CREATE EVENT TRIGGER stall ON ddl_command_end WHEN TAG IN ('CREATE VIEW')
            EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(7)
    """)
    migration = python("Ledger(sys.argv[1])", old.url)
    waiting = "SELECT true FROM pg_locks WHERE locktype = 'advisory' AND objid = 7 AND NOT granted"
    wait_until(lambda: old.admin.execute(waiting).fetchone())
    migration.kill(), migration.wait()
    old.admin.execute("SELECT pg_advisory_unlock(7)")
    assert old.admin.execute("SELECT schema_version FROM turnledger_log").fetchall() == [(1,)]
    assert old.admin.execute("SELECT FROM turnledger_heads").rowcount
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda url: Ledger(url).close(), [old.url] * 4))
    assert cursors_in(old.admin) == before


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT version, hash FROM turnledger_heads WHERE stream = 's'",
        f"SELECT turnledger_append_v1({', '.join(['NULL'] * 14)})",
    ],
    ids=["read", "append"],
)
def test_a_process_of_the_first_release_is_told_to_upgrade(old, statement):
    Ledger(old.url).close()
    with pytest.raises(psycopg.Error, match="Upgrade Turnledger, and restart"):
        old.admin.execute(statement)
