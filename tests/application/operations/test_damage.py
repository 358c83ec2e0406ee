"""Damage is named and never served."""

import random
from contextlib import suppress
from datetime import timedelta

import pytest

from support.conversation import (
    assistant,
    calls,
    result,
    sql,
    texts,
    turns,
    user,
)
from turnledger import (
    InvalidArgument,
    Ledger,
    SessionHeld,
    SessionNotFound,
    SessionQuarantined,
    StoreError,
)

OF_S = "stream = 'default/session/s'"


def edit(column, old, new, version=4):
    return move(version, f"replace({column}, '{old}', '{new}')", column)


def move(version, to, column="version"):
    return f"UPDATE turnledger_events SET {column} = {to} WHERE {OF_S} AND version = {version}"


def delete(condition):
    return f"DELETE FROM turnledger_events WHERE {OF_S} AND {condition}"


SPOIL = move(4, "CAST(body || 'q9' AS BLOB)", "body")  # It changes an encrypted body too.
DAMAGE = {
    "changed text": ([SPOIL], 4),
    "changed time": ([edit("header", "2026", "2027")], 4),
    "changed last header": ([edit("header", "2026", "2027", 7)], 7),
    "changed first header": ([edit("header", "2026", "2027", 1)], 1),
    "changed link": ([edit("header", '"prev"', '"prev":"","x"')], 4),
    "unreadable header": ([edit("header", "{", "[")], 4),
    "blanked body": ([move(4, "NULL", "body")], 4),
    "missing event": ([delete("version = 4")], 4),
    "missing first event": ([delete("version = 1")], 1),
    "cut tail": ([delete("version >= 6")], 6),
    "every event gone": ([delete("1")], 1),
    "swapped events": ([move(4, 99), move(5, 4), move(99, 5)], 4),
    "version made text": ([move(4, "'four'")], 4),
    "head set back": ([f"UPDATE turnledger_heads SET version = 5 WHERE {OF_S}"], 6),
    "head removed": ([f"DELETE FROM turnledger_heads WHERE {OF_S}"], 7),
    "head changed": ([f"UPDATE turnledger_heads SET hash = x'00' WHERE {OF_S}"], 7),
}


@pytest.fixture
def ledger(on_disk):
    for id in ("s", "other"):
        session = on_disk.create(id)
        for message in turns(3):
            session.append(message)
    return on_disk


@pytest.mark.parametrize("views_are_warm", [False, True])
@pytest.mark.parametrize(("statements", "version"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_left_untouched_and_kept_from_other_sessions(
    ledger, path, statements, version, views_are_warm
):
    if views_are_warm:
        ledger.rebuild()
    for statement in statements:
        sql(path, statement)
    evidence = sql(path, "SELECT * FROM turnledger_events")

    for read in (ledger.resume, ledger.session):
        with pytest.raises(SessionQuarantined, match=f"version {version}") as error:
            read("s")
        assert (error.value.session_id, error.value.version) == ("s", version)
    with pytest.raises(SessionQuarantined):
        ledger.markdown("s")
    assert [(p.session_id, p.version) for p in ledger.verify().problems] == [("s", version)]
    assert ledger.verify(session_id="s").problems[0].version == version
    assert {s.id: s.status for s in ledger.sessions()} == {"s": "damaged", "other": "active"}
    assert {hit.session_id for hit in ledger.search("q0 q1 q2 q9")} == {"other"}
    assert "q9" not in str([event.data for event in ledger.events()])
    assert sql(path, "SELECT * FROM turnledger_events") == evidence
    assert ledger.resume("other").append(user("still fine")).version == 8


def test_a_hit_that_was_changed_after_it_was_indexed_is_not_served(ledger, path):
    assert len(ledger.search("q1")) == 2
    sql(path, SPOIL)
    assert [hit.session_id for hit in ledger.search("q1")] == ["other"]


def test_the_history_before_the_damage_still_replays(ledger, path):
    sql(path, delete("version = 4"))
    assert texts(ledger.replay("s", version=3).context()) == ["q0", "a0"]
    with pytest.raises(SessionQuarantined):
        ledger.replay("s", version=5)


def test_damage_to_what_a_compaction_keeps_stops_a_resume(ledger, path, url):
    ledger.resume("s").compact(keep_turns=2)
    sql(path, edit("header", "2026", "2027"))
    with Ledger(url) as another, pytest.raises(SessionQuarantined, match="version 4"):
        another.resume("s")


def test_a_fork_shares_the_damage_that_it_inherits_and_no_other(ledger, path):
    ledger.resume("s").fork("early", version=3)
    ledger.resume("s").fork("late", version=5)
    sql(path, SPOIL)
    assert [(p.session_id, p.version) for p in ledger.verify().problems] == [("late", 4), ("s", 4)]
    assert {s.id for s in ledger.sessions(status="damaged")} == {"s", "late"}
    assert texts(ledger.resume("early").context()) == ["q0", "a0"]
    with pytest.raises(SessionQuarantined, match="inherited from s"):
        ledger.resume("late")


def test_a_session_moved_under_another_name_is_not_served(ledger, path):
    for table in ("turnledger_events", "turnledger_heads"):
        sql(path, f"UPDATE {table} SET stream = 'default/session/stolen' WHERE {OF_S}")
    with pytest.raises(SessionQuarantined, match="another stream"):
        ledger.resume("stolen")


def test_a_session_removed_whole_leaves_a_gap_that_verify_reports(ledger, path):
    sql(path, delete("1"))
    sql(path, f"DELETE FROM turnledger_heads WHERE {OF_S}")
    gap, named = ledger.verify().problems
    assert "positions 1 to 7" in gap.reason and named.session_id == "s"


def test_events_swapped_in_the_global_order_are_reported(ledger, path):
    for statement in (move(4, 99, "position"), move(5, 4, "position"), move(4, 5, "position")):
        sql(path, statement)
    assert [(p.session_id, p.version) for p in ledger.verify().problems] == [("s", 4)]


def test_an_open_handle_does_not_write_over_a_log_that_was_set_back(ledger, path):
    session = ledger.resume("s")
    [(head,)] = sql(path, f"SELECT hash FROM turnledger_heads WHERE {OF_S}")
    session.append(user("acknowledged"))
    sql(path, delete("version = 8"))
    sql(path, f"UPDATE turnledger_heads SET version = 7, hash = ? WHERE {OF_S}", head)
    with pytest.raises(StoreError, match="restored from a backup"):
        session.append(assistant("reply"))


def test_a_repaired_session_is_listed_as_sound_again_after_verify(ledger, path):
    sql(path, SPOIL)
    assert ledger.info("s").status == "damaged"
    sql(path, move(4, "substr(body, 1, length(body) - 2)", "body"))
    assert ledger.verify().ok
    assert (ledger.info("s").status, ledger.info("s").messages) == ("active", 6)


@pytest.mark.long
def test_any_changed_byte_of_a_record_is_found_at_its_version(ledger, path):
    session = ledger.resume("s")
    session.append(user("go"), calls("a"), result("a"))
    session.compact(keep_turns=2)
    fork = session.fork("f")
    fork.append(assistant("end"))
    truth = {"s": session.context(), "f": fork.context()}
    rows = sql(path, "SELECT position, stream, version, header, body FROM turnledger_events")
    chance = random.Random(2026)
    for _ in range(300):
        position, stream, version, header, body = chance.choice(rows)
        column, whole = chance.choice([("header", header), ("body", body)])
        changed = bytearray(whole)
        changed[chance.randrange(len(changed))] ^= chance.randrange(1, 256)
        update = f"UPDATE turnledger_events SET {column} = ? WHERE position = {position}"
        sql(path, update, bytes(changed))
        id = stream.rpartition("/")[2]
        assert ledger.verify(session_id=id).problems[0].version == version
        for id, messages in truth.items():
            with suppress(SessionQuarantined):
                assert ledger.resume(id).context() == messages
        sql(path, update, whole)


@pytest.mark.parametrize(("statements", "version"), DAMAGE.values(), ids=DAMAGE)
def test_what_came_before_the_damage_is_salvaged_and_the_evidence_is_untouched(
    ledger, path, statements, version
):
    for statement in statements:
        sql(path, statement)
    evidence = f"SELECT * FROM turnledger_events WHERE {OF_S}"
    before, found = sql(path, evidence), ledger.recover("s")
    assert (found.problem.version, found.sound_until, found.salvaged) == (
        version,
        version - 1,
        None,
    )
    if version == 1:
        with pytest.raises(InvalidArgument, match="Restore a backup"):
            ledger.recover("s", salvage=True)
        return
    assert ledger.recover("s", salvage=True, new_id="saved").salvaged == "saved"
    saved = ledger.resume("saved")
    assert texts(saved.history()) == texts(turns(3))[: version - 2]
    assert saved.context() == ledger.replay("s", version=version - 1).context()
    saved.append(*turns(2))
    saved.compact(keep_turns=1)
    assert (ledger.resume("saved").parent, ledger.info("saved").status) == ("s", "active")
    assert len(ledger.transcript("saved")) == version + 3
    assert [problem.session_id for problem in ledger.verify().problems] == ["s"]
    assert sql(path, evidence) == before


def test_a_salvage_is_held_by_a_call_whose_result_was_lost(ledger, path, cli):
    session = ledger.resume("s")
    session.append(user("pay"), calls("a"))
    key = session.start_call("a").key
    session.append(result("a"))
    assert cli("recover", "s").out == "Session s is not damaged.\n"
    sql(path, delete("version = 11"))
    explained = cli("recover", "s")
    assert (explained.status, "Versions 1 to 10 are sound" in explained.out) == (4, True)
    salvaged = cli("recover", "s", "--salvage", "--json").json["salvaged"]
    with pytest.raises(SessionHeld) as held:
        ledger.resume(salvaged)
    assert [call.key for call in held.value.open_calls] == [key]


def test_a_time_before_the_damage_still_replays(on_disk, path, clock):
    start, session = clock(), on_disk.create("s")
    for message in turns(4):
        clock.advance(10)
        session.append(message)
    sql(path, move(5, "CAST(body || 'a9' AS BLOB)", "body"))
    assert on_disk.replay("s", at=start + timedelta(seconds=15)).version == 2
    with pytest.raises(SessionQuarantined):
        on_disk.replay("s", at=start + timedelta(seconds=45))


def test_a_row_refiled_behind_the_index_is_named_and_reaches_no_other_tenant(url, path):
    with Ledger(url) as ledger:
        for tenant in ("t1", "t2"):
            ledger.for_tenant(tenant).create("s").append(user(f"words of {tenant}"))
    whole = path.read_bytes()
    assert whole.count(b"t1/session/s\x02appended") == 1
    path.write_bytes(whole.replace(b"t1/session/s\x02appended", b"t2/session/s\x02appended"))
    with Ledger(url, tenant="t2") as ledger:
        answers = [ledger.events(), ledger.sessions(), ledger.search("words"), ledger.markdown("s")]
        assert "of t1" not in repr(answers)
        assert ledger.verify().ok
        assert [p.version for p in ledger.for_tenant("t1").verify().problems] == [2]


@pytest.mark.parametrize(
    "damage", ["UPDATE turnledger_events SET body = x'7b7d'", "DELETE FROM turnledger_heads"]
)
def test_damage_is_never_hidden_from_its_user_nor_described_to_another(on_disk, path, damage):
    on_disk.create("s", user="alice")
    sql(path, damage)
    assert not on_disk.for_user("alice").verify().ok
    bob = on_disk.for_user("bob")
    assert not [problem for problem in bob.verify().problems if problem.session_id]
    for read in (bob.resume, bob.recover, lambda id: bob.verify(session_id=id)):
        with pytest.raises(SessionNotFound):
            read("s")


def test_searching_one_damaged_session_says_that_it_is_damaged(ledger, path):
    sql(path, SPOIL)
    with pytest.raises(SessionQuarantined):
        ledger.search("q0", session_id="s")


def test_a_damaged_schema_is_a_clear_error_in_the_log_and_is_mended_in_the_views(ledger, url, path):
    ledger.rebuild()
    ledger.close()

    def harm(file):
        file.write_bytes(file.read_bytes().replace(b"CREATE TABLE", b"CREATE T\xe1BLE", 1))

    harm(path.with_name("ledger.db.views"))
    with Ledger(url) as reopened:
        assert len(reopened.sessions()) == 2
    harm(path)
    with pytest.raises(StoreError, match="malformed"):
        Ledger(url)


@pytest.mark.parametrize(
    ("version", "position"), [(1, 0), (1, -5), (4, -5), (7, 0), (4, 2**62 + 9)]
)
def test_an_event_moved_out_of_the_global_order_marks_its_session(ledger, path, version, position):
    sql(path, move(version, position, "position"))
    assert ledger.info("s").status == "damaged"
    assert (ledger.verify().problems[0].version, ledger.info("other").status) == (version, "active")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (SPOIL, "changed"),
        (move(4, "NULL", "body"), "changed"),
        (delete("version = 4"), "missing"),
        (move(4, 99, "position"), "moved"),
    ],
)
def test_a_problem_has_a_cause_and_a_fork_inherits_it(ledger, path, statement, cause):
    ledger.resume("s").fork("f")
    sql(path, statement)
    assert [(p.session_id, p.cause) for p in ledger.verify().problems] == [
        ("f", cause),
        ("s", cause),
    ]


@pytest.mark.parametrize("tenant", ["default", "bystander"])
@pytest.mark.parametrize("damage", [move(4, "NULL", "body"), delete("version = 4")])
def test_damage_to_one_session_does_not_hide_that_another_was_removed(ledger, path, damage, tenant):
    ledger.create("last")
    sql(path, damage)
    for table in ("turnledger_events", "turnledger_heads"):
        sql(path, f"DELETE FROM {table} WHERE stream = 'default/session/other'")
    assert "positions 8 to 14" in str(ledger.for_tenant(tenant).verify().problems)


def test_a_gap_is_no_concern_of_other_tenants_even_behind_earlier_damage(ledger, path):
    sql(path, SPOIL)
    sql(path, delete("version = 6"))
    assert ledger.for_tenant("bystander").verify().ok


def test_verify_finds_a_damaged_index_over_sound_rows(ledger, url, path):
    ledger.close()
    whole, entry = path.read_bytes(), b"default/session/other\x07\x0e"  # Version 7, position 14.
    assert whole.count(entry) == 1
    path.write_bytes(whole.replace(entry, b"default/session/other\x08\x0e"))
    with Ledger(url) as reopened:
        assert [problem.session_id for problem in reopened.verify().problems] == ["other"]
