"""What was stored comes back exactly, under its own name and in order."""

import random
from itertools import product

from turnledger.testing.cases.base import Cases
from turnledger.testing.records import bodies_of, commit, head_at, header, record
from turnledger_infrastructure.record.layout import join
from turnledger_infrastructure.stores.base import FIRST, LAST, Store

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
