import json
import re
import subprocess
from pathlib import Path

import pytest
import typer
from sqlalchemy import Column, Integer, func, select
from typer.testing import CliRunner

from support.conversation import user
from support.postgres import program, with_options
from turnledger import InvalidArgument, Ledger, StoreError
from turnledger.cli.options import Target
from turnledger.cli.store import migrate
from turnledger.extend import Projection

MANUAL = Path(__file__).parents[3] / "docs" / "postgresql.md"


class Seen(Projection):
    name = "seen"

    def __init__(self):
        self.rows = self.table("rows", Column("position", Integer))

    def apply(self, connection, events):
        for event in events:
            connection.execute(self.rows.insert(), {"position": event.position})

    def count(self, connection):
        return connection.scalar(select(func.count()).select_from(self.rows))


def run_migrate(url, *arguments, views=None):
    app = typer.Typer()
    app.command()(migrate)
    target = Target(url, "default", views, None)
    ran = CliRunner().invoke(app, ["--json", *arguments], obj=target, catch_exceptions=False)
    return ran.exit_code, json.loads(ran.stdout)


@pytest.fixture
def restricted_url(url, schema, admin):
    """A role with the grants that the manual gives, on a migrated store."""
    run_migrate(url)
    admin.execute(f"CREATE ROLE {schema} LOGIN PASSWORD 'secret'")
    [grants] = re.findall(r"```sql\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    admin.execute(re.sub(r"\b(turnledger|agents_app)\b", schema, grants))
    return with_options(url, user=schema, password="secret")


def test_a_check_makes_nothing_and_fails_until_all_is_migrated(url, schema, admin):
    views = f"{url}_views"
    assert run_migrate(url, "--check") == (1, {"missing": ["the log"]})
    Ledger(url).close()
    missing = ["catalog", "transcript", "memory", "knowledge"]
    assert run_migrate(url, "--check", views=views) == (1, {"missing": missing})
    assert admin.execute("SELECT to_regnamespace(%s)", [f"{schema}_views"]).fetchone() == (None,)
    assert run_migrate(url, views=views) == (0, {"created": missing})
    assert run_migrate(url, views=views) == (0, {"created": []})
    assert run_migrate(url, "--check", views=views) == (0, {"missing": []})


def test_any_store_can_be_migrated(path):
    created = ["the log", "catalog", "transcript", "memory", "knowledge"]
    assert run_migrate(f"sqlite:///{path}") == (0, {"created": created})
    assert run_migrate(f"sqlite:///{path}", "--check") == (0, {"missing": []})


@pytest.mark.parametrize("name", ["absent:Thing", "json:absent", "json:loads", "not a name"])
def test_a_projection_that_cannot_be_loaded_is_named(name):
    with pytest.raises(InvalidArgument, match=name):
        run_migrate("memory://", "--projection", name)


def test_a_role_without_ddl_rights_runs_everything_once_migrated(url, restricted_url):
    seen = Seen()
    with Ledger(restricted_url, projections=[seen]) as ledger:
        ledger.create("kept").append(user("zebra"))
        ledger.create("gone", user="alice").append(user("zebra"))
        with pytest.raises(StoreError, match="turnledger migrate"):
            ledger.query(seen, seen.count)
        assert run_migrate(url, "--projection", f"{__name__}:Seen") == (0, {"created": ["seen"]})
        assert ledger.query(seen, seen.count) == 4
        ledger.rebuild()
        assert ledger.query(seen, seen.count) == 4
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
