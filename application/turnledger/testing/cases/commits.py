"""A commit is whole or absent, and only one writer moves a head."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Barrier

import pytest
from eventsourcing.persistence import IntegrityError

from turnledger.testing.cases.base import Cases, new_location
from turnledger.testing.records import bodies_of, commit, head_at, record, version_of
from turnledger_domain.errors import StoreError
from turnledger_infrastructure.stores.base import Advance, Head, Store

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
