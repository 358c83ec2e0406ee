"""Erasure removes the bodies that it names, everywhere, and nothing else."""

from pathlib import Path

import pytest

from turnledger import Ledger, Message
from turnledger.testing.cases.base import Cases
from turnledger.testing.records import bodies_of, commit, head_at, header
from turnledger_domain.errors import Unsupported
from turnledger_infrastructure.stores.base import FIRST, LAST, Store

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
