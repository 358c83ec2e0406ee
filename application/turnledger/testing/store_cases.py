"""What every store must do within one process: commit, read, erase and serve a ledger."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from threading import Barrier
from unittest import TestCase
from uuid import uuid4

import pytest
from eventsourcing.persistence import IntegrityError
from eventsourcing.tests import persistence as library

from turnledger import Conflict, Ledger, Message, SessionNotFound
from turnledger.testing.support import (
    Cases,
    bodies_of,
    commit,
    head_at,
    header,
    new_location,
    record,
    version_of,
)
from turnledger_domain.errors import StoreError, Unsupported
from turnledger_infrastructure.record.layout import join
from turnledger_infrastructure.stores.base import FIRST, LAST, Advance, Head, Store

_REFUSED = {
    "no head expected": ([2], None),
    "another hash expected": ([2], Head(1, b"other")),
    "another version expected": ([2], Head(0, head_at(1).hash)),
    "a version taken": ([2, 1], head_at(1)),
    "a version twice": ([2, 2], head_at(1)),
}


class CommitCases(Cases):
    def test_a_commit_moves_the_head_and_takes_the_next_positions(self, store: Store) -> None:
        assert (store.head("a"), list(store.streams())) == (None, [])
        assert commit(store, "a", 0, [b"1", b"2"]) == [1, 2]
        assert commit(store, "b", 0, [b"3"]) == [3]
        assert commit(store, "a", 2, [b"4"]) == [4]
        assert (store.head("a"), store.head("b")) == (head_at(3), head_at(1))
        assert (sorted(store.streams()), store.max_notification_id()) == (["a", "b"], 4)

    @pytest.mark.parametrize("why", _REFUSED)
    def test_a_refused_commit_leaves_no_record_and_no_gap(self, store: Store, why: str) -> None:
        versions, expected = _REFUSED[why]
        commit(store, "a", 0, [b"1"])
        records = [record("a", version, b'"private"') for version in versions]
        with pytest.raises(IntegrityError) as refusal:
            store.insert_events(records, advance=Advance("a", expected, head_at(2)))
        assert "private" not in str(refusal.value)
        assert (store.head("a"), bodies_of(store, "a")) == (head_at(1), [b"1"])
        assert commit(store, "a", 1, [b"2"]) == [2]

    def test_a_head_cannot_be_expected_of_a_stream_that_has_none(self, store: Store) -> None:
        with pytest.raises(IntegrityError):
            commit(store, "a", 1, [b"2"])
        assert (store.head("a"), store.max_notification_id()) == (None, None)

    def test_a_stream_may_start_at_any_version_as_a_fork_does(self, store: Store) -> None:
        store.insert_events([record("fork", 6)], advance=Advance("fork", None, head_at(6)))
        with pytest.raises(IntegrityError):
            commit(store, "fork", 0, [b"1"])
        assert (store.head("fork"), [row[1] for row in store.read("fork", 1, 9)]) == (
            head_at(6),
            [6],
        )

    def test_a_head_is_kept_apart_from_the_events(self, store: Store) -> None:
        self._needs("heads")
        head = Head(1, bytes(range(32)))
        store.insert_events([record("a", 1)], advance=Advance("a", None, head))
        store.insert_events([record("a", 2)])
        assert store.head("a") == head

    def test_of_threads_that_expect_the_same_head_one_wins(self, store: Store) -> None:
        threads, rounds = 4, 10
        start = Barrier(threads, timeout=120)

        def race(name: int) -> dict[int, bytes]:
            won = {}
            try:
                for version in range(rounds):
                    start.wait()
                    with suppress(IntegrityError):
                        commit(store, "a", version, [b"%d" % name])
                        won[version] = b"%d" % name
            except BaseException:
                start.abort()
                raise
            return won

        with ThreadPoolExecutor(threads) as pool:
            wins = sorted(win for won in pool.map(race, range(threads)) for win in won.items())
        assert wins == list(enumerate(bodies_of(store, "a")))
        assert version_of(store, "a") == len(wins) == rounds

    def test_a_reopened_log_is_the_same_log(self, location: Path) -> None:
        self._needs("persistence")
        with self._opened(location) as store:
            commit(store, "a", 0, [b"1", b"2"])
            log_id = store.log_id
        with self._opened(location) as store:
            assert (store.log_id, list(store.streams())) == (log_id, ["a"])
            assert (store.head("a"), bodies_of(store, "a")) == (head_at(2), [b"1", b"2"])
            assert commit(store, "a", 2, [b"3"]) == [3]

    def test_two_stores_on_one_log_see_each_others_commits(self, location: Path) -> None:
        self._needs("persistence", "processes")
        with self._opened(location) as one, self._opened(location) as other:
            for version, (writer, reader) in enumerate([(one, other), (other, one)] * 2, 1):
                commit(writer, "a", version - 1, [b"0"])
                assert (reader.head("a"), list(reader.streams())) == (head_at(version), ["a"])
                assert len(bodies_of(reader, "a")) == reader.max_notification_id() == version

    def test_each_log_has_its_own_id(self, store: Store, tmp_path: Path) -> None:
        self._needs("log_id")
        with self._opened(new_location(tmp_path)) as other:
            assert store.log_id != other.log_id

    def test_a_closed_store_says_so_and_can_be_closed_again(self, store: Store) -> None:
        store.close()
        store.close()
        with pytest.raises(StoreError):
            commit(store, "a", 0, [b"1"])
        with pytest.raises(StoreError):
            store.head("a")


_NAMES = [
    *("t/s/chat", "t/s/Chat", "t/s/CHAT", "t/s/chat ", "t/s/chat.", "t/s/ch_t", "t/s/ch%"),
    *("t/s/caf\u00e9", "t/s/cafe\u0301", "t/s/cafe", "t/s/\U0001f600", "t/s/\U0001f601"),
    *("t/s/..", "../../up", "t/s/a\\b", "t/s/con", "t/s/'\";--", "t/s/a\u2028b"),
    *(f"{'t' * 256}/s/{'x' * 255}{last}" for last in "ab"),
]

_BODIES = [
    None,
    b"",
    b"null",
    b' { "spaced" : 1.0e0 , "a":"\\u0041" } ',
    '{"separators":"\u2028\u2029\u0085"}'.encode(),
    b'{"a":\n1}\r\n',
    b'"\\u0000 \\ud800"',
    b'"\xff"',
    bytes(range(256)),
]


class ReadCases(Cases):
    def test_a_stream_reads_by_range_in_either_direction(self, store: Store) -> None:
        for version in range(0, 12, 2):
            for stream in "ab":
                commit(store, stream, version, [b"1", b"2"])
        bounds = (FIRST, 0, 1, 5, 12, 13, LAST)
        for first, last, limit, desc in product(bounds, bounds, (None, 1, 3), (False, True)):
            versions = sorted((v for v in range(1, 13) if first <= v <= last), reverse=desc)
            rows = store.read("a", first, last, limit, desc=desc)
            expected = [(version, "t", header(version)) for version in versions[:limit]]
            assert [tuple(row[1:4]) for row in rows] == expected, (first, last, limit, desc)
        assert list(store.read("absent", FIRST, LAST)) == []

    def test_events_are_selected_as_they_were_inserted(self, store: Store) -> None:
        commit(store, "a", 0, [b"{}"] * 5)
        assert list(store.select_events("a", gt=1, lte=3)) == [record("a", 2), record("a", 3)]
        assert list(store.select_events("a", lte=4, desc=True, limit=1)) == [record("a", 4)]

    def test_a_row_carries_its_position(self, store: Store) -> None:
        self._needs("positions")
        for version, stream in product(range(2), "ab"):
            commit(store, stream, version, [b"0"])
        assert [row[0] for row in store.read("b", FIRST, LAST)] == [2, 4]

    def test_the_order_reads_the_same_in_pages_of_any_size(self, store: Store) -> None:
        expected = []
        for version, stream in product((0, 3, 6), "abc"):
            commit(store, stream, version, [b"0"] * 3)
            expected += [(stream, version + step) for step in (1, 2, 3)]
        for start, limit in product(range(1, 30), (1, 4, 50)):
            page = store.select_notifications(start, limit)
            found = [(each.id, (each.originator_id, each.originator_version)) for each in page]
            assert found == list(enumerate(expected, 1))[start - 1 :][:limit]

    def test_bytes_come_back_exactly(self, store: Store) -> None:
        commit(store, "a", 0, _BODIES)
        assert bodies_of(store, "a") == _BODIES
        states = [join(header(version), body) for version, body in enumerate(_BODIES, 1)]
        assert [each.state for each in store.select_notifications(1, 99)] == states

    def test_a_large_record_comes_back_whole(self, store: Store) -> None:
        large = b'"%b"' % random.Random(0).randbytes(10 << 20).hex().encode()
        commit(store, "a", 0, [b"1", large, b"3"])
        commit(store, "a", 3, [b"4"])
        # Compared apart from the assertion, which would otherwise print twenty megabytes.
        is_whole = bodies_of(store, "a") == [b"1", large, b"3", b"4"]
        assert is_whole
        assert [row[4] for row in store.read("a", 3, 3)] == [b"3"]

    def test_names_that_differ_at_all_even_by_case_are_different_streams(
        self, store: Store
    ) -> None:
        for number, name in enumerate(_NAMES):
            commit(store, name, 0, [b"%d" % number] * (number + 1))
        for number, name in enumerate(_NAMES):
            assert (store.head(name), bodies_of(store, name)) == (
                head_at(number + 1),
                [b"%d" % number] * (number + 1),
            )
        assert sorted(store.streams()) == sorted(_NAMES)
        listed = (each.originator_id for each in store.select_notifications(1, 999))
        assert list(dict.fromkeys(listed)) == _NAMES


_SECRET = "swordfish"


class ErasureCases(Cases):
    def test_a_store_says_truly_whether_it_erases(self, store: Store) -> None:
        assert store.erases == ("erasure" not in self.lacks)
        if not store.erases:
            with pytest.raises(Unsupported):
                store.blank("a", ((1, 1),))

    def test_blanking_removes_those_bodies_and_changes_nothing_else(self, store: Store) -> None:
        self._needs("erasure")
        for stream in "ab":
            commit(store, stream, 0, [b"1", b"2", b"3", b"4", b"5"])
        before = [tuple(row[:4]) for row in store.read("a", FIRST, LAST)]
        store.blank("a", ((2, 3), (5, 5)))
        assert bodies_of(store, "a") == [b"1", None, None, b"4", None]
        assert bodies_of(store, "b") == [b"1", b"2", b"3", b"4", b"5"]
        assert [tuple(row[:4]) for row in store.read("a", FIRST, LAST)] == before
        assert [(n.id, n.state) for n in store.select_notifications(2, 1)] == [(2, header(2))]
        assert store.head("a") == head_at(5)
        assert commit(store, "a", 5, [b"6"]) == [11]

    def test_blanking_what_is_missing_or_already_blank_is_no_error(self, store: Store) -> None:
        self._needs("erasure")
        commit(store, "a", 0, [b"1", b"2"])
        for versions in [(), ((FIRST, 1),), ((1, 1),), ((7, LAST),)]:
            store.blank("a", versions)
            store.blank("absent", versions)
        store.scrub(["a", "absent"])
        assert (bodies_of(store, "a"), list(store.streams())) == ([None, b"2"], ["a"])

    def test_another_store_on_the_log_sees_a_blanking_at_once(self, location: Path) -> None:
        self._needs("erasure", "persistence", "processes")
        with self._opened(location) as eraser, self._opened(location) as other:
            commit(other, "a", 0, [b'"a long body"', b"2"])
            assert bodies_of(other, "a") == [b'"a long body"', b"2"]
            eraser.blank("a", ((1, 1),))
            assert [row[4] for row in other.read("a", 2, 2)] == [b"2"]
            commit(other, "a", 2, [b"3"])
            assert bodies_of(other, "a") == bodies_of(eraser, "a") == [None, b"2", b"3"]

    def test_after_a_scrub_no_file_holds_what_was_blanked(
        self, store: Store, location: Path
    ) -> None:
        self._needs("erasure")
        commit(store, "a", 0, [b"1", f'"{_SECRET * 2000}"'.encode(), b"3"])
        store.blank("a", ((2, 2),))
        store.scrub(["a"])
        assert (_traces(location), bodies_of(store, "a")) == ([], [b"1", None, b"3"])

    def test_an_erased_message_is_gone_and_the_log_still_verifies(self, location: Path) -> None:
        self._needs("erasure")
        with Ledger(self.open_store(location)) as ledger:
            ledger.create("s").append(Message.user(_SECRET), Message.assistant("kept"))
            assert len(ledger.search(_SECRET)) == 1
            ledger.erase(session_id="s", versions=[2])
            said = [message.text for message in ledger.resume("s").history()]
            assert (_SECRET in said, "kept" in said) == (False, True)
            assert (ledger.search(_SECRET), ledger.verify().problems) == ([], [])
        assert _traces(location) == []


def _traces(location: Path) -> list[Path]:
    files = filter(Path.is_file, location.rglob("*"))
    return [file for file in files if _SECRET.encode() in file.read_bytes()]


class LedgerCases(Cases):
    def test_a_ledger_appends_compacts_forks_searches_and_verifies(self, location: Path) -> None:
        with Ledger(self.open_store(location)) as ledger:
            session, stale = ledger.create("s"), ledger.resume("s")
            for text in ("first \0 turn", "second turn"):
                session.append(Message.user(text), Message.assistant("noted"))
            with pytest.raises(Conflict):
                stale.append(Message.user("too late"))
            session.compact(keep_turns=1)
            session.fork("f", version=3).append(Message.user("branch"))

            assert ledger.resume("s").context() == session.context()
            said = [message.text for message in ledger.resume("f").context()]
            assert said == ["first \0 turn", "noted", "branch"]
            assert [hit.session_id for hit in ledger.search("branch")] == ["f"]
            assert sorted(info.id for info in ledger.sessions()) == ["f", "s"]
            assert ledger.verify().problems == []
            with pytest.raises(SessionNotFound):
                ledger.for_tenant("other").resume("s")

    def test_a_copy_through_the_store_keeps_every_hash(self, location: Path) -> None:
        with Ledger("memory://") as source, Ledger(self.open_store(location)) as copy:
            source.create("s").append(Message.user("hello"), Message.assistant("hi"))
            source.copy_to(copy)
            assert [e.hash for e in copy.events()] == [e.hash for e in source.events()]


_CASES = {
    f"{case.__name__}.{name}": (case, name)
    for case in (
        library.ApplicationRecorderTestCase,
        library.NonInterleavingNotificationIDsBaseCase,
    )
    for name in dir(case)
    # The performance case only prints timings.
    if name.startswith("test") and name != "test_performance"
}


class RecorderCases(Cases):
    @pytest.mark.parametrize("case", _CASES)
    def test_it_is_an_eventsourcing_recorder(self, store: Store, case: str) -> None:
        base, name = _CASES[case]
        supplied = {"create_recorder": lambda _: store, "new_originator_id": lambda _: uuid4().hex}
        bound: TestCase = type(base.__name__, (base,), supplied)(name)
        bound.debug()
