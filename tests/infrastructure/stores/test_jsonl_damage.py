"""Damage to what was acknowledged is named, and is never taken for a torn write."""

import sys

import pytest

from support import warm
from support.conversation import texts, user
from turnledger import Ledger, SessionQuarantined, StoreError
from turnledger.testing.support import head_at, record
from turnledger_infrastructure.stores.base import Advance
from turnledger_infrastructure.stores.jsonl import rebuild_order


def at(number, change):
    return lambda lines: [*lines[: number - 1], *change(lines[number - 1]), *lines[number:]]


def swap(number):
    return lambda ls: [*ls[: number - 1], ls[number], ls[number - 1], *ls[number + 1 :]]


CHANGES = {
    "text changed": lambda line: [line.replace(b'"salt":"', b'"salt":"A')],
    "header changed": lambda line: [line.replace(b"2026-03", b"2027-03")],
    "position changed": lambda line: [line.replace(b'"position":', b'"position":1')],
    "version changed": lambda line: [line.replace(b'"version":', b'"version":1', 1)],
    "cut in the header": lambda line: [line[:150] + b"\n"],
    "cut in the body": lambda line: [line[:-9] + b"\n"],
    "cut with its newline": lambda line: [line[:-9]],
    "split": lambda line: [line[:-9], b"\n", line[-9:]],
    "zeroed": lambda line: [b"\0" * len(line)],
    "deleted": lambda line: [],
    "doubled": lambda line: [line, line],
}

DAMAGE = {
    **{f"{how}, {v}": (at(v, change), v) for how, change in CHANGES.items() for v in (1, 4, 7)},
    **{f"swapped, {v}": (swap(v), v) for v in (1, 4, 6)},
    "junk put in": (at(4, lambda line: [b"junk\n", line]), 4),
    "emptied": (lambda lines: [], 1),
}

ORDER_DAMAGE = {
    **{
        f"{how}, {n}": at(n, CHANGES[how])
        for how in ("position changed", "cut with its newline", "zeroed", "deleted")
        for n in (5, 14)
    },
    "swapped": swap(13),
    "emptied": lambda lines: [],
}


def assert_only_s_is_damaged(ledger, files, version):
    evidence = files.streams()
    with pytest.raises(SessionQuarantined) as error:
        ledger.resume("s")
    assert (error.value.session_id, error.value.version) == ("s", version)
    assert [(p.session_id, p.version) for p in ledger.verify().problems] == [("s", version)]
    assert {hit.session_id for hit in ledger.search("q0 q1 q2")} == {"other"}
    assert (files.streams(), files.set_aside()) == (evidence, [])
    assert ledger.resume("other").append(user("still fine")).version == 8


@pytest.mark.parametrize(("change", "version"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_line_is_named_left_untouched_and_kept_from_other_sessions(
    jsonl, files, change, version
):
    files.edit(files.events("s"), change)
    assert_only_s_is_damaged(jsonl, files, version)


@pytest.mark.parametrize(("file", "version"), [("events", 1), ("head", 7)])
def test_a_removed_file_is_named(jsonl, files, file, version):
    getattr(files, file)("s").unlink()
    assert_only_s_is_damaged(jsonl, files, version)


def test_a_head_that_was_set_back_is_named(jsonl, files):
    old = files.head("s").read_bytes()
    jsonl.resume("s").append(user("acknowledged"))
    files.head("s").write_bytes(old)
    assert_only_s_is_damaged(jsonl, files, 8)


def test_a_session_removed_whole_is_named_from_the_order(jsonl, files):
    files.events("other").unlink()
    files.head("other").unlink()
    [problem] = jsonl.verify().problems
    assert (problem.session_id, problem.version) == ("other", 1)


def test_a_repaired_file_is_sound_again(jsonl, files):
    whole = files.events("s").read_bytes()
    files.edit(files.events("s"), swap(4))
    assert not jsonl.verify().ok
    files.events("s").write_bytes(whole)
    assert jsonl.verify().ok


@pytest.mark.parametrize("tip_is_lost", [False, True])
@pytest.mark.parametrize("change", ORDER_DAMAGE.values(), ids=ORDER_DAMAGE)
def test_a_damaged_order_is_an_error_that_loses_no_event_and_can_be_rebuilt(
    jsonl, files, change, tip_is_lost, first_position
):
    before = list(jsonl.events())
    files.edit(files.order, change)
    if tip_is_lost:
        files.tip.unlink()
    assert jsonl.resume("s").append(user("next")).version == 8
    with pytest.raises(StoreError, match=r"(?s)damaged at position.*rebuild --order"):
        jsonl.verify()
    assert files.set_aside() == []
    assert rebuild_order(files.root) == first_position + 14
    assert list(jsonl.events())[:14] == before
    assert (texts(jsonl.resume("s").context())[-2:], jsonl.verify().ok) == (["a2", "next"], True)


def test_with_no_order_file_the_store_refuses_to_open_and_names_a_command_that_mends_it(
    jsonl, files
):
    jsonl.resume("other").append(user("interleaved"))
    before = list(jsonl.events())
    files.order.unlink()
    for use in (lambda: jsonl.create("new"), lambda: Ledger(files.url)):
        with pytest.raises(StoreError, match=r"order file .* is missing") as error:
            use()
    command = str(error.value).splitlines()[-1].split()
    warm.run([sys.executable, "-m", *command], check=True)
    with Ledger(files.url) as ledger:
        assert (list(ledger.events()), ledger.verify().problems) == (before, [])


def test_a_rebuilt_order_does_not_hide_a_lost_event(jsonl, files, first_position):
    files.edit(files.events("s"), at(7, CHANGES["deleted"]))
    files.order.unlink()
    files.tip.unlink()
    assert rebuild_order(files.root) == first_position + 13
    assert_only_s_is_damaged(jsonl, files, 7)


@pytest.mark.parametrize(("change", "version"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_session_can_be_erased(files, clock, change, version):
    with Ledger(files.url, clock=clock) as ledger:
        ledger.create("s", title="swordfish").append(*[user("swordfish")] * 6)
        files.edit(files.events("s"), change)
        ledger.erase(session_id="s")
    assert files.holding("swordfish") == []


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("damaged", [3, 4])
def test_blanking_reaches_text_in_a_damaged_line_and_spares_sound_ones(jsonl, files, how, damaged):
    files.edit(files.events("s"), at(damaged, CHANGES[how]))
    jsonl._scope.log.store.blank("default/session/s", ((4, 4),))
    stored = files.events("s").read_bytes()
    assert [text for text in ("q0", "q1", "q2") if f'"{text}"'.encode() in stored] == ["q0", "q2"]


def test_an_append_to_a_stream_that_lost_its_head_hides_none_of_its_events(jsonl, files):
    store, name = jsonl._scope.log.store, "default/session/s"
    files.head("s").unlink()
    store.insert_events([record(name, 8)], advance=Advance(name, None, head_at(8)))
    assert [row[1] for row in store.read(name, 3, 4)] == [3, 4]


def test_a_scrub_removes_the_tails_and_drafts_of_those_streams_alone(jsonl, files):
    files.extend(files.events("other"), b"theirs")
    files.extend(files.events("s"), b"swordfish, set aside")
    assert jsonl.verify().ok
    files.extend(files.events("s"), b"swordfish, not yet set aside")
    files.events("s").with_suffix(".jsonl.tmp").write_text("swordfish")
    (files.root / "set-aside" / f"{files.events('never-began').name}.0").write_text("swordfish")
    jsonl._scope.log.store.scrub(["default/session/s"])
    assert (files.holding("swordfish"), files.set_aside()) == ([], [b"theirs"])


def test_an_erasure_keeps_the_files_permissions(jsonl, files):
    files.events("s").chmod(0o600)
    jsonl.erase(session_id="s", versions=[2])
    assert files.events("s").stat().st_mode & 0o777 == 0o600
