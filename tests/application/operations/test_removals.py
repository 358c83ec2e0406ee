"""With no anchor, `verify` still names a session that was deleted from the end of the log."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psycopg
import pytest

from released.stores import HOME, copy_files, open_later, restore_dump
from support.conversation import turns, user
from support.postgres import order_locked, program, with_options
from turnledger import Ledger

LAST = "acme/session/last"


def connect(url):
    base, _, query = url.partition("?")
    schema = parse_qs(query).get("schema", ["turnledger"])[0]
    return psycopg.connect(base, autocommit=True, options=f"-c search_path={schema}")


def by_hand(url, *statements):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(";".join(statements).replace("_stream_heads", "_heads"))
    else:
        with connect(url) as connection:
            connection.execute(";".join(statements))


def remove(url, tables=("events", "stream_heads")):
    if url.startswith("jsonl"):
        for file in Path(url.removeprefix("jsonl:///")).glob("*/acme-session-last-*"):
            file.unlink()
    else:
        by_hand(url, *(f"DELETE FROM turnledger_{t} WHERE stream = '{LAST}'" for t in tables))


def fill(url):
    with Ledger(url, tenant="acme") as ledger:
        ledger.for_tenant("other").create("kept").append(*turns(1))
        ledger.create("first", user="bob").append(*turns(1))
        ledger.create("last", user="alice").append(*turns(1))
    return url


def named(url, **options):
    with Ledger(url, tenant="acme", views="memory://") as ledger:
        return [(p.session_id, p.cause) for p in ledger.verify(**options).problems]


@pytest.fixture(params=["sqlite", "postgres"])
def sql_url(request):
    return fill(request.getfixturevalue(f"{request.param}_url"))


def test_the_last_session_is_missed_even_after_new_commits_take_its_place(durable_url):
    remove(fill(durable_url))
    assert named(durable_url) == named(durable_url, all_tenants=True) == [("last", "missing")]
    with Ledger(durable_url, tenant="acme") as ledger:
        ledger.resume("first").append(*turns(3))
        ledger.rebuild()
        assert named(durable_url) == named(durable_url, all_tenants=True) == [("last", "missing")]
        assert ledger.for_tenant("other").verify().ok
        assert ledger.verify(save_anchor=True).anchor is None
        ledger.create("last", user="alice").append(*turns(2))
    assert [id for id, _ in named(durable_url)] == ["last"]


def test_a_user_is_told_of_a_removal_but_not_whose_it_was(sql_url):
    remove(sql_url, ("stream_heads", "events"))
    assert named(sql_url) == [("last", "missing")]
    with Ledger(sql_url, tenant="acme") as ledger:
        [problem] = ledger.for_user("bob").verify().problems
        assert "last" not in str(problem)
        assert ledger.verify(session_id="first").ok


@pytest.mark.parametrize("order", [1, -1])
def test_a_session_set_back_along_with_its_head_is_missed(sql_url, order):
    by_hand(sql_url, "CREATE TABLE old AS SELECT * FROM turnledger_stream_heads")
    with Ledger(sql_url, tenant="acme") as ledger:
        ledger.resume("last").append(user("Pay 10"))
    cut = f"DELETE FROM turnledger_events WHERE stream = '{LAST}' AND version = 4"
    back = (
        "DELETE FROM turnledger_stream_heads; INSERT INTO turnledger_stream_heads SELECT * FROM old"
    )
    by_hand(sql_url, *[cut, back][::order])
    assert named(sql_url) == named(sql_url, session_id="last") == [("last", "missing")]


def test_putting_back_a_backups_rows_ends_the_alarm(sql_url):
    by_hand(
        sql_url,
        f"CREATE TABLE backup AS SELECT * FROM turnledger_events WHERE stream = '{LAST}'",
        f"CREATE TABLE head AS SELECT * FROM turnledger_stream_heads WHERE stream = '{LAST}'",
        f"UPDATE turnledger_events SET header = body WHERE stream = '{LAST}'",
    )
    remove(sql_url)
    assert named(sql_url) == [("last", "missing")]
    by_hand(
        sql_url,
        "INSERT INTO turnledger_events SELECT * FROM backup",
        "INSERT INTO turnledger_stream_heads SELECT * FROM head",
    )
    assert named(sql_url, all_tenants=True) == []


def test_a_loss_is_accepted_by_deleting_its_note(sql_url):
    remove(sql_url)
    by_hand(sql_url, f"DELETE FROM turnledger_removed_heads WHERE stream = '{LAST}'")
    assert named(sql_url) == named(sql_url, all_tenants=True) == []


def test_a_copy_says_what_its_source_has_lost(durable_url):
    remove(fill(durable_url))
    with Ledger(durable_url, tenant="acme") as ledger, Ledger("memory://", tenant="acme") as copy:
        assert [problem.session_id for problem in ledger.copy_to(copy).damaged] == ["last"]
        assert copy.verify().ok and copy.exists("first")


def test_a_truncated_log_is_missed(postgres_url):
    by_hand(fill(postgres_url), "TRUNCATE turnledger_stream_heads, turnledger_events")
    assert named(postgres_url) == [("first", "missing"), ("last", "missing")]


def test_a_commit_with_no_position_yet_is_no_alarm_until_it_is_deleted(postgres_url):
    with Ledger(postgres_url, tenant="acme", views="memory://") as ledger:
        with connect(postgres_url) as admin, order_locked(admin):
            ledger.create("first"), ledger.create("last")
            remove(postgres_url)
        assert named(postgres_url) == [("last", "missing")]


def restored(url, server, name):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            by_hand(f"sqlite:///{name}", "\n".join(connection.iterdump()))
        return f"sqlite:///{name}"
    [schema] = parse_qs(urlsplit(url).query)["schema"]
    server.ask(f"CREATE DATABASE {schema}_{name}")
    there = with_options(server.url, dbname=f"{schema}_{name}")
    dump = [program("pg_dump"), "-Fc", "-n", schema, url.partition("?")[0]]
    archive = subprocess.run(dump, check=True, capture_output=True).stdout
    subprocess.run([program("pg_restore"), "-d", there], input=archive, check=True)
    return f"{server.url.removesuffix('postgres')}{schema}_{name}?schema={schema}"


def test_a_dump_and_restore_raises_no_alarm_and_loses_none(sql_url, postgres_server):
    once = restored(sql_url, postgres_server, "once")
    assert named(once, all_tenants=True) == []
    remove(once)
    assert named(restored(once, postgres_server, "twice")) == [("last", "missing")]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_store_of_the_first_release_is_watched_once_it_is_opened(kind, request, tmp_path):
    release = HOME / "format-1"
    if kind == "sqlite":
        url = copy_files(release, kind, tmp_path)
    else:
        url = restore_dump(release, request.getfixturevalue("postgres_server"))
    with open_later(url) as ledger:
        assert ledger.verify(anchor=release / kind / "anchor.json").ok
        ledger.create("last")
    remove(url)
    assert named(url) == [("last", "missing")]
