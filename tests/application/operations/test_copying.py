import json
from contextlib import suppress
from pathlib import Path

import pytest

from support.conversation import (
    assistant,
    sql,
    texts,
    turns,
    user,
)
from turnledger import (
    Copied,
    InvalidArgument,
    InvalidTranscript,
    Ledger,
)

SECRET = "xyzzyplugh"


@pytest.fixture
def other():
    with Ledger("memory://") as ledger:
        yield ledger


def fill(ledger):
    session = ledger.create("s", user="alice")
    session.append(user(SECRET), assistant("a\u2028\0b"), *turns(2), key="k")
    session.compact(keep_turns=1)
    session.fork("f")
    ledger.create("bobs", user="bob")
    ledger.for_tenant("other").create("s")
    return session


def hashes(ledger):
    return [(e.stream, e.hash, e.erased) for e in ledger.follow(all_tenants=True, timeout=0)]


def saved(lines, name="export.jsonl"):
    Path(name).write_bytes(b"".join(lines))
    return name


@pytest.mark.every_store
def test_a_log_keeps_its_hashes_into_and_out_of_every_store(ledger, other):
    fill(other)
    assert other.copy_to(ledger, all_tenants=True) == Copied(11, [], [])
    with Ledger("memory://") as back:
        assert ledger.copy_to(back, all_tenants=True).ok
        assert hashes(back) == hashes(ledger) == hashes(other)
    assert ledger.resume("f").context() == other.resume("f").context()
    assert ledger.sessions() == other.sessions()


def test_a_copy_keeps_to_its_tenant_or_user_unless_told(ledger, other):
    fill(ledger)
    assert (ledger.for_user("bob").copy_to(other).events, ledger.copy_to(other).events) == (1, 9)
    with pytest.raises(InvalidArgument):
        ledger.for_user("bob").copy_to(other, all_tenants=True)
    with pytest.raises(InvalidArgument, match="is a Ledger"):
        ledger.copy_to("memory://")


@pytest.mark.every_store
def test_a_copy_that_was_stopped_goes_on_and_later_ones_add_only_what_is_new(ledger, other):
    session = fill(other)

    def stop(done, total):
        assert (done, total) == (8, 11)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        other.copy_to(ledger, progress=stop)
    assert ledger.verify().ok
    session.append(user("more"))
    assert [other.copy_to(ledger).events for _ in range(2)] == [3, 0]
    assert ledger.resume("s").context() == session.context()


@pytest.mark.every_store
def test_a_session_with_another_history_there_is_reported_and_left(ledger, other):
    fill(other)
    ledger.create("s").append(user("theirs"))
    copied = other.copy_to(ledger)
    assert ([p.session_id for p in copied.conflicts], copied.events) == (["s", "f"], 1)
    assert texts(ledger.resume("s").context()) == ["theirs"]
    assert ledger.verify().ok


def test_damage_is_reported_and_not_copied(on_disk, path, other):
    fill(on_disk)
    sql(path, "DELETE FROM turnledger_events WHERE version = 3")
    assert [problem.session_id for problem in on_disk.copy_to(other).damaged] == ["f", "s"]
    assert [info.id for info in other.sessions()] == ["bobs"]


@pytest.mark.every_store
@pytest.mark.parametrize("selectors", [{"session_id": "s", "versions": [2]}, {"session_id": "s"}])
def test_a_copy_applies_the_erasures_that_it_meets(ledger, other, selectors):
    fill(other)
    other.copy_to(ledger)
    local = ledger.resume("f").fork("local")
    local.append(*turns(1))
    local.compact(keep_turns=1)
    assert ledger.search(SECRET)
    other.erase(**selectors)
    assert other.copy_to(ledger).ok
    assert SECRET not in repr(
        [ledger.events(), ledger.sessions(), ledger.search(SECRET), local.context()]
    )
    with Ledger("memory://") as fresh, Ledger("memory://") as restored:
        assert ledger.copy_to(fresh).ok
        assert hashes(fresh) == hashes(ledger)
        restored.import_file(saved(ledger.export(session_id="local")))
        assert restored.resume("local").context() == local.context()


def test_a_copy_brings_back_nothing_made_from_what_the_destination_erased(ledger, other):
    other.create("s").append(user(SECRET), assistant("ok"), *turns(1))
    other.copy_to(ledger)
    ledger.erase(session_id="s", versions=[2])
    other.resume("s").fork("f").compact(keep_turns=1)
    assert other.copy_to(ledger).ok
    assert SECRET not in repr(ledger.events())


@pytest.mark.every_store
def test_an_export_restores_a_fork_with_its_hashes_erasures_and_keys(ledger, other):
    fill(other)
    other.erase(session_id="s", versions=[4])
    file = saved(other.export(session_id="f"))
    assert [(s.id, s.format, s.new) for s in ledger.import_file(file)] == [
        ("s", "turnledger", True),
        ("f", "turnledger", True),
    ]
    assert ledger.resume("f").history() == other.resume("f").history()
    assert set(hashes(ledger)) < set(hashes(other))
    assert ledger.resume("s").append(user("x"), key="k").duplicate
    assert [session.new for session in ledger.import_file(file)] == [False, False]


def test_a_users_export_holds_all_that_erasing_them_removes(ledger, other):
    fill(ledger)
    ledger.resume("bobs").rewrite([ledger.resume("s").history()[0]])
    file = saved(ledger.export(user="alice"))
    exported = [json.loads(line)["header"] for line in Path(file).read_bytes().splitlines()[1:]]
    ledger.erase(user="alice")
    assert {(h["stream"], h["version"]) for h in exported} == {
        (e.stream.name, e.version) for e in ledger.events() if e.erased
    }
    restored = other.import_file(file)
    assert ([s.id for s in restored], "excerpt" in restored[0].warnings[0]) == (["s", "f"], True)


@pytest.mark.every_store
def test_a_session_with_a_reused_id_restores_by_itself(ledger, other):
    other.create("s")
    other.erase(session_id="s")
    other.create("s").append(user("second life"))
    ledger.import_file(saved(other.export(session_id="s")))
    assert texts(ledger.resume("s").context()) == ["second life"]
    assert ([info.id for info in ledger.sessions()], ledger.verify().ok) == (["s"], True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_survives_being_saved_on_windows(ledger, other, encoding):
    fill(other)
    text = b"".join(other.export(session_id="s")).decode().replace("\n", "\r\n\r\n")
    assert ledger.import_file(saved([text.encode(encoding)]))[0].messages == 7


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda lines: [line.replace(b'"q0"', b'"q9"') for line in lines], "version 4"),
        (lambda lines: lines[:-1], "version 8"),
        (lambda lines: lines[:3] + lines[2:], "line 4: The event is there twice"),
        (lambda lines: [*lines[:-1], lines[-1][:-9]], "line 9"),
        (
            lambda lines: [json.dumps(json.loads(line), indent=1).encode() for line in lines],
            "line 1",
        ),
    ],
)
def test_a_changed_export_is_refused_whole(ledger, other, harm, cause):
    fill(other)
    with pytest.raises(InvalidTranscript, match=cause):
        ledger.import_file(saved(harm(list(other.export(session_id="s")))))
    assert ledger.events() == []


def test_an_export_cannot_change_tenant_or_user_or_replace_a_session(ledger, other):
    fill(other)
    file = saved(other.export(session_id="f"))
    ledger.create("f")
    for importer, cause in (
        (ledger.for_tenant("acme"), "tenant default"),
        (ledger.for_user("bob"), "another user's"),
        (ledger, "Nothing was imported"),
    ):
        with pytest.raises(InvalidTranscript, match=cause):
            importer.import_file(file)
    assert len(hashes(ledger)) == 1


def test_the_commands_copy_export_and_import(cli, on_disk, url, durable_url):
    fill(on_disk)
    destination = "sqlite:///copy.db" if durable_url == url else durable_url
    assert cli("copy", url, destination).out == "Copied and verified 11 new events.\n"
    assert cli("export", "--user", "alice", "-o", "alice.jsonl", store=destination).status == 0
    restored = cli("import", "alice.jsonl", "--json", store="sqlite:///third.db").json
    assert [session["id"] for session in restored["sessions"]] == ["s", "f"]
    assert cli("copy", "sqlite:///absent.db", "sqlite:///never.db").status == 1
    assert not list(Path().glob("never*"))


def stopping_after(count):
    reports = []

    def progress(done, total):
        reports.append(done)
        if len(reports) == count:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("erased_in", ["source", "destination", "source, before any copy"])
def test_wherever_a_copy_stops_the_destination_verifies_and_holds_nothing_erased(
    ledger, other, erased_in, count
):
    other.create("s", title=SECRET).append(user(SECRET), assistant("ok"), *turns(1))
    if "before" not in erased_in:
        other.copy_to(ledger)
    other.resume("s").fork("f").compact(keep_turns=1)
    other.create("t")
    (ledger if erased_in == "destination" else other).erase(session_id="s", versions=[2])
    with suppress(KeyboardInterrupt):
        other.copy_to(ledger, progress=stopping_after(count))
    said = [event.data for event in ledger.events(type=["appended", "compacted"])]
    assert (SECRET in repr(said), ledger.verify().ok) == (False, True)
    other.resume("f").append(user("goes on"))
    assert other.copy_to(ledger).ok
    assert texts(ledger.replay("f").context()) == ["[erased]", "q0", "a0", "goes on"]


@pytest.mark.every_store
def test_an_erasure_during_a_copy_arrives_and_the_stores_stay_in_step(ledger, other):
    fill(other)
    pending = [{"session_id": "s", "versions": [2]}, {"user": "alice"}]
    assert other.copy_to(ledger, progress=lambda *_: pending and other.erase(**pending.pop(0))).ok
    assert set(hashes(ledger)) == {h for h in hashes(other) if h[0].tenant == "default"}
    assert ([info.id for info in ledger.sessions()], ledger.verify().ok) == (["bobs"], True)


def test_a_fork_that_only_the_destination_has_keeps_its_user(ledger, other):
    other.create("s", user="alice", title=SECRET)
    other.copy_to(ledger)
    ledger.resume("s").fork("f")
    other.erase(session_id="s")
    other.copy_to(ledger)
    assert [(info.id, info.title) for info in ledger.sessions(user="alice")] == [("f", "")]


def test_importing_an_erasure_does_not_part_a_fork_from_its_source(ledger, other):
    other.create("s").append(user(SECRET), assistant("ok"), *turns(1))
    other.resume("s").fork("f").compact(keep_turns=1)
    other.copy_to(ledger)
    other.erase(session_id="s", versions=[2])
    ledger.import_file(saved(other.export(session_id="s")))
    assert SECRET not in repr(ledger.events())
    assert other.copy_to(ledger) == Copied(1, [], [])


@pytest.mark.every_store
@pytest.mark.parametrize("obstacle", ["one user", "parted", "damaged"])
def test_a_whole_erasure_arrives_even_where_the_stream_cannot(ledger, obstacle):
    with Ledger("sqlite:///source.db") as source:
        fill(source)
        source.copy_to(ledger)
        if obstacle == "parted":
            ledger.resume("s").append(user(SECRET))
        if obstacle == "damaged":
            sql("source.db", "DELETE FROM turnledger_events WHERE version = 3")
        source.erase(user="alice")
        (source.for_user("alice") if obstacle == "one user" else source).copy_to(ledger)
    assert SECRET not in repr(ledger.events())
    assert ([info.id for info in ledger.sessions()], ledger.verify().ok) == (["bobs"], True)


def test_a_reused_id_that_was_imported_alone_is_no_conflict_later(ledger, other):
    other.create("s")
    other.erase(session_id="s")
    other.create("s")
    ledger.import_file(saved(other.export(session_id="s")))
    assert (other.copy_to(ledger).ok, ledger.copy_to(other).ok) == (True, True)


@pytest.mark.every_store
def test_an_export_that_an_erasure_overtakes_can_still_be_imported(ledger, other):
    fill(other)
    lines = other.export(session_id="s")
    other.erase(session_id="s", versions=[2])
    ledger.import_file(saved(lines))
    assert (ledger.resume("s").history()[0].erased, ledger.verify().ok) == (True, True)


def test_a_fork_moved_above_its_parent_is_refused_whole(ledger, other):
    fill(other)
    first, *parent, fork = other.export(session_id="f")
    with pytest.raises(InvalidTranscript, match="line 2"):
        ledger.import_file(saved([first, fork, *parent]))
    assert ledger.events() == []


def test_export_never_replaces_a_database(cli, on_disk, path):
    fill(on_disk)
    assert cli("export", "s", "--record", "-o", path, "--force").status == 1
    assert cli("verify").status == 0
