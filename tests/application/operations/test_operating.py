"""Anchors, the feed, workers and health."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path
from threading import Thread

import pytest

from support import warm
from support.conversation import (
    turns,
    user,
)
from turnledger import (
    InvalidArgument,
    Ledger,
    LogRewound,
    NewerFormat,
)


@pytest.mark.every_store
def test_an_anchor_allows_growth_and_erasure(ledger):
    for id in "ab":
        ledger.create(id).append(*turns(1))
    assert ledger.verify(save_anchor="anchor.json").ok
    ledger.resume("a").append(user("more"))
    ledger.erase(session_id="b")
    assert ledger.verify(anchor="anchor.json", save_anchor="anchor.json").ok
    assert json.loads(Path("anchor.json").read_text())["heads"]["default/session/a"][0] == 4


@pytest.mark.every_store
def test_an_anchor_catches_a_log_rewritten_with_fresh_hashes(ledger):
    with Ledger("memory://") as honest:
        for id in ("cut", "kept"):
            honest.create(id).append(user("q"))
        honest.copy_to(ledger)
        honest.resume("cut").append(*turns(1))
        honest.create("removed")
        honest.create("rewritten").append(user("pay 10"))
        honest.verify(save_anchor="anchor.json")
    ledger.create("rewritten").append(user("pay 1000"))
    assert ledger.verify().ok
    report = ledger.verify(anchor="anchor.json", save_anchor="next.json")
    assert [(p.session_id, p.version) for p in report.problems] == [
        ("cut", 3),
        ("removed", 1),
        ("rewritten", 2),
    ]
    assert not Path("next.json").exists()


def test_a_bad_anchor_is_an_error_and_no_other_file_is_overwritten(cli, on_disk):
    on_disk.for_tenant("other").verify(save_anchor="theirs.json")
    Path("notes.txt").write_text("mine")
    for option, file, cause in (
        ("--anchor", "absent.json", "No such file"),
        ("--anchor", "notes.txt", "cannot be read as an anchor"),
        ("--anchor", "theirs.json", "anchors tenant other"),
        ("--save-anchor", "notes.txt", "cannot be read as an anchor"),
        ("--save-anchor", "no/folder.json", "cannot be written"),
    ):
        ran = cli("verify", option, file)
        assert (ran.status, cause in ran.err) == (1, True)
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize("heads", [{}, ["laid out anew"]])
def test_a_later_releases_anchor_or_export_is_not_taken_for_damage(on_disk, heads):
    for kind in ("anchor", "export"):
        later = {f"turnledger_{kind}": 3, "tenant": "default", "heads": heads}
        Path(kind).write_text(json.dumps(later))
    with pytest.raises(NewerFormat, match="Upgrade"):
        on_disk.verify(anchor="anchor")
    with pytest.raises(NewerFormat, match="Upgrade"):
        on_disk.import_file("export")


@pytest.mark.every_store
def test_the_feed_gives_one_tenant_or_all_and_goes_on_from_a_cursor(ledger):
    ledger.create("a").append(user("q"))
    ledger.for_tenant("other").create("b")
    ledger.erase(session_id="a", versions=[2])
    first, *rest = ledger.follow(timeout=0)
    assert [(e.type, e.erased) for e in rest] == [("appended", True), ("erased", False)]
    assert list(ledger.follow(after=first.cursor, timeout=0)) == rest
    assert [e.tenant for e in ledger.follow(after=rest[0].cursor, all_tenants=True, timeout=0)] == [
        "other",
        "default",
    ]
    with pytest.raises(InvalidArgument, match="not a cursor"):
        ledger.follow(after="7")


@pytest.mark.every_store
def test_the_feed_waits_for_new_events_and_misses_none(ledger, first_position):
    def write(id):
        session = ledger.create(id)
        for message in turns(10):
            session.append(message)

    feed, writers = ledger.follow(timeout=60), [Thread(target=write, args=[id]) for id in "abc"]
    for writer in writers:
        writer.start()
    assert [event.position - first_position for event in islice(feed, 63)] == list(range(63))
    for writer in writers:
        writer.join()


@pytest.mark.parametrize("regrown", [0, 3])
def test_the_feed_raises_if_the_log_was_restored_to_an_earlier_point(url, path, regrown):
    with Ledger(url) as ledger:
        ledger.create("s")
    shutil.copy(path, "backup")
    with Ledger(url) as ledger:
        ledger.resume("s").append(user("lost"))
        cursor = ledger.events()[-1].cursor
    shutil.copy("backup", path)
    with Ledger(url) as ledger, pytest.raises(LogRewound):
        ledger.resume("s").append(*turns(regrown))
        next(ledger.follow(after=cursor))


def test_health_reports_without_catching_up(cli, durable_url):
    cli("new", "s", store=durable_url)
    cli("list", store=durable_url)
    health = cli("health", "--json", store=durable_url).json
    assert (health["ok"], health["head"], health["unfinished_erasures"]) == (True, 1, 0)
    assert health["schema_version"] == (2 if durable_url.startswith("postgres") else 1)
    assert [(view["lag"], view["error"]) for view in health["views"]] == [
        (0, None),
        *[(1, None)] * 5,
    ]
    assert [view["lag"] for view in cli("project", "--json", store=durable_url).json] == [0] * 6


def test_two_workers_keep_the_views_warm_and_no_reader_sees_them_half_built(durable_url):
    command = [
        sys.executable,
        "-m",
        "turnledger",
        "--store",
        durable_url,
        "project",
        "--follow",
        "--json",
        "--interval=0.01",
    ]
    with Ledger(durable_url) as ledger:
        ledger.create("s").append(*turns(600))
        workers = [
            warm.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)
        ]
        try:
            assert all(worker.stdout.readline() for worker in workers)
            rebuilding = Thread(target=ledger.rebuild)
            rebuilding.start()
            while rebuilding.is_alive():
                assert ledger.sessions(catch_up=False)[0].messages == 1200
            ledger.create("new").append(user("zebra"))
            for worker in workers:
                views = map(json.loads, worker.stdout)
                last = next(v for v in views if v["name"] == "memory" and v["position"] >= 1203)
                assert (last["position"], last["lag"], last["error"]) == (1203, 0, None)
            assert len(ledger.search("zebra", catch_up=False)) == 1
        finally:
            for worker in workers:
                worker.send_signal(signal.SIGINT)
        assert [(worker.communicate()[1], worker.returncode) for worker in workers] == [
            (b"", 0)
        ] * 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_that_is_told_to_stop_first_finishes_its_pass(cli, monkeypatch, stop):
    def interrupted(ledger, project=Ledger.project):
        signal.raise_signal(stop)
        return project(ledger)

    cli("new", "s")
    monkeypatch.setattr(Ledger, "project", interrupted)
    before, ran = signal.getsignal(stop), cli("project", "--follow", "--interval=86400")
    assert (ran.status, ran.err, signal.getsignal(stop)) == (0, "", before)
    assert "catalog: position 1, lag 0" in ran.out


def test_the_command_that_a_lost_order_file_suggests_puts_it_back(cli, tmp_path):
    url = "jsonl:///my logs"
    cli("new", "s", store=url)
    (tmp_path / "my logs" / "order.jsonl").unlink()
    suggested = shlex.split(cli("list", store=url).err.partition("turnledger ")[2])
    assert cli(*suggested, store=None).status == 0
    assert [session["id"] for session in cli("list", "--json", store=url).json] == ["s"]


@pytest.mark.parametrize("gone", ["first", "last"])
def test_a_jsonl_session_removed_by_hand_is_named_and_erasure_clears_it_from_the_views(
    tmp_path, gone
):
    with Ledger("jsonl:///log") as ledger:
        for id in ("first", "last"):
            ledger.create(id, user=id).append(user(f"xyzzy{id}"))
        ledger.project()
    for file in tmp_path.glob(f"log/*/*{gone}*"):
        file.unlink()
    with Ledger("jsonl:///log") as ledger:
        assert [(p.session_id, p.version) for p in ledger.verify().problems] == [(gone, 1)]
        ledger.erase(user=gone)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert not [file for file in files if f"xyzzy{gone}".encode() in file.read_bytes()]


def test_the_demo_runs_on_every_store_and_shows_no_password(cli, durable_url):
    ran = cli("demo", store=durable_url)
    assert (ran.status, "0 problems" in ran.out) == (0, True)
    assert "postgresql" not in ran.out + ran.err


@pytest.mark.parametrize("tail", ["&password=HUNTER2", "?sslmode=disable?password=HUNTER2"])
def test_a_mistyped_url_is_refused_without_its_password(tail):
    with pytest.raises(InvalidArgument, match="inside another part") as error:
        Ledger(f"postgresql://127.0.0.1:1/db{tail}")
    assert "HUNTER2" not in str(error.value)
