"""Damage that lies behind the views is marked by whoever meets it, for every process."""

import re
import sqlite3
from contextlib import closing, suppress

import psycopg
import pytest

from support.conversation import mend, spoil, turns, user
from turnledger import Ledger, SessionQuarantined

Q1 = "stream LIKE '%/s' AND version = 4"


def fill(ledger):
    ledger.create("s", user="alice").append(*turns(3))
    ledger.create("other", user="bob").append(*turns(3))
    ledger.session("s").fork("fork")
    ledger.project()
    return ledger


def damaged(ledger):
    return sorted(info.id for info in ledger.sessions(status="damaged"))


@pytest.fixture
def ledger(on_disk):
    return fill(on_disk)


READS = {
    "resume": lambda ledger: ledger.resume("s"),
    "resume of a fork": lambda ledger: ledger.resume("fork"),
    "replay": lambda ledger: ledger.replay("s", version=6),
    "event": lambda ledger: ledger.event("s", 4),
    "its events": lambda ledger: ledger.events(session_id="s"),
    "all events": lambda ledger: ledger.events(),
    "follow": lambda ledger: list(ledger.follow(timeout=0)),
    "calls": lambda ledger: ledger.calls("s"),
    "sizes": lambda ledger: ledger.context_sizes("s"),
    "transcript": lambda ledger: ledger.transcript("s"),
    "search": lambda ledger: ledger.search("q1"),
    "export": lambda ledger: list(ledger.export(session_id="s")),
    "copy": lambda ledger: ledger.copy_to(Ledger("memory://")),
    "another view's rebuild": lambda ledger: ledger.rebuild("transcript"),
    "verify": lambda ledger: ledger.verify(),
    "verify of a fork": lambda ledger: ledger.verify(session_id="fork"),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_any_read_that_meets_damage_marks_it_for_every_ledger(ledger, url, path, read):
    spoil(path, Q1)
    assert damaged(ledger) == []
    with Ledger(url) as reader, suppress(SessionQuarantined):
        read(reader)
    assert damaged(ledger) == ["fork", "s"]
    assert sorted(ledger.search("q0").damaged) == ["fork", "s"]


def test_a_search_names_only_the_damage_that_its_asker_may_see(ledger, path):
    spoil(path, Q1)
    hits = ledger.for_user("alice").search("q1")
    assert (hits, sorted(hits.damaged)) == ([], ["fork", "s"])
    for hits in (
        ledger.for_user("bob").search("q1"),
        ledger.search("q1", user="bob"),
        ledger.search("q1", session_id="other"),
        ledger.for_tenant("elsewhere").search("q1"),
    ):
        assert hits.damaged == []


def test_damage_found_before_a_view_reads_the_session_is_marked_in_it_too(ledger, path):
    ledger.create("late").append(user("needle"), user("q1"))
    spoil(path, "stream LIKE '%/late' AND version = 3")
    assert not ledger.verify().ok
    hits = ledger.search("needle")
    assert (hits, hits.damaged) == ([], ["late"])


def test_the_last_verification_outlasts_a_rebuild_and_follows_a_repair(ledger, url, path, clock):
    ledger.verify(session_id="s")
    ledger.for_user("bob").verify()
    assert ledger.last_verification() is None
    spoil(path, Q1)
    ledger.verify()
    ledger.rebuild()
    with Ledger(url) as other:
        last = other.last_verification()
        assert (last.time, last.problems, damaged(other)) == (clock(), 2, ["fork", "s"])
        assert other.for_user("bob").last_verification().problems is None
        assert other.for_tenant("elsewhere").last_verification() is None
    mend(path, Q1)
    clock.advance(60)
    ledger.for_tenant("elsewhere").verify(all_tenants=True)
    last = ledger.last_verification()
    assert (last.time, last.problems, damaged(ledger)) == (clock(), 0, [])
    assert ledger.search("q1").damaged == []


def test_a_verification_says_nothing_of_a_log_that_was_since_set_back(ledger, path):
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        ledger.create("later")
        ledger.verify()
        backup.backup(live)
    assert ledger.last_verification() is None


def test_a_reader_that_cannot_write_the_views_still_lists_what_it_found(postgres_url):
    def edit(changed):
        database, schema = re.split("[?&]schema=", postgres_url)
        with psycopg.connect(database) as connection:
            connection.execute(
                f"UPDATE {schema}.turnledger_events SET body = {changed}"
                " WHERE stream = 'default/session/other' AND version = 4"
            )

    read_only = f"{postgres_url}&options=-cdefault_transaction_read_only%3Don"
    with Ledger(postgres_url) as writer, Ledger(read_only, create=False) as reader:
        fill(writer)
        edit("body || ' '::bytea")
        hits = reader.search("q1")
        assert ({hit.session_id for hit in hits}, hits.damaged) == ({"s"}, ["other"])
        assert not reader.verify().ok and reader.last_verification() is None
        assert (damaged(reader), damaged(writer)) == (["other"], [])
        assert reader.info("other").status == "damaged"
        assert "other" not in [info.id for info in reader.sessions(status="active")]
        edit("substr(body, 1, length(body) - 1)")
        assert damaged(reader) == []
        writer.verify()
        assert reader.last_verification().problems == 0


def test_the_commands_say_what_was_left_out_and_when_the_store_was_verified(ledger, path, cli):
    spoil(path, Q1)
    assert "2 damaged sessions left out" in cli("search", "q1", "--json").err
    cli("verify")
    listed = cli("list")
    assert "damaged" in listed.out and "UTC: 2 problems." in listed.err
