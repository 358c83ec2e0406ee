"""Processes race, tail the log and are killed."""

import random
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from eventsourcing.persistence import IntegrityError

from turnledger.testing.support import Cases, bodies_of, commit, head_at, version_of
from turnledger.testing.workers import PATIENCE_SECONDS, Meet, Report, Worker, team

_WRITERS, _COMMITS, _SIZE, _KILLS, _TRIES = 4, 15, 3, 12, 200
_EVENTS = _WRITERS * _COMMITS * _SIZE


class ProcessCases(Cases):
    def _needs_processes(self) -> None:
        self._needs("persistence", "processes")

    def _write(self, report: Report, meet: Meet, location: Path, stream: str, writer: int) -> None:
        """Writers meet before each step. Otherwise one may finish before the next has started."""
        meet()
        with self._opened(location) as store:
            for number in range(_COMMITS):
                meet()
                body = b"[%d,%d]" % (writer, number)
                for _ in range(_TRIES):
                    after = version_of(store, stream)
                    with suppress(IntegrityError):
                        report((after, body, commit(store, stream, after, [body] * _SIZE)))
                        break
                else:
                    raise AssertionError(f"A commit at the head was refused {_TRIES} times.")

    def test_processes_racing_from_first_start_never_share_a_version(self, location: Path) -> None:
        self._needs_processes()
        with team(self._write, [(location, "a", n) for n in range(_WRITERS)]) as writers:
            commits = sorted(report for writer in writers for report in writer.reports())
        assert [after for after, _, _ in commits] == list(range(0, _EVENTS, _SIZE))
        for after, _, positions in commits:  # One that is numbered after it commits has none yet.
            assert list(positions) in ([], list(range(after + 1, after + 1 + _SIZE)))
        with self._opened(location) as store:
            in_order = store.select_notifications(1, _EVENTS + 1)
            numbered = [(each.id, each.originator_version) for each in in_order]
            assert numbered == [(number, number) for number in range(1, _EVENTS + 1)]
            assert bodies_of(store, "a") == [body for _, body, _ in commits for _ in range(_SIZE)]
            assert store.head("a") == head_at(_EVENTS)

    def test_a_tailing_reader_misses_nothing_and_sees_whole_commits(self, location: Path) -> None:
        self._needs_processes()
        self.open_store(location).close()
        seen: list[int] = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        with (
            team(self._write, [(location, f"s{n}", n) for n in range(_WRITERS)]) as writers,
            self._opened(location) as store,
        ):
            while len(seen) < _EVENTS and any(not writer.has_ended for writer in writers):
                assert time.monotonic() < deadline, "The writers did not finish."
                page = store.select_notifications(len(seen) + 1, _EVENTS)
                seen += [each.id for each in page]
                assert seen == list(range(1, len(seen) + 1))
                assert len(seen) % _SIZE == 0
                for each in page[-1:]:
                    assert version_of(store, str(each.originator_id)) >= each.originator_version
            assert sum(1 for writer in writers for _ in writer.reports()) == _WRITERS * _COMMITS
            seen += [each.id for each in store.select_notifications(len(seen) + 1, _EVENTS)]
        assert seen == list(range(1, _EVENTS + 1))

    def _write_until_killed(self, report: Report, location: Path) -> None:
        with self._opened(location) as store:
            for number in count():
                after = version_of(store, "a")
                # The last victim's commit may still be on its way to a server.
                with suppress(IntegrityError):
                    commit(store, "a", after, [b'"%b"' % (b"x" * 3000 * (number % 4))] * _SIZE)
                    report(after + _SIZE)

    def test_a_kill_loses_nothing_acknowledged_and_leaves_no_half_commit(
        self, location: Path
    ) -> None:
        self._needs_processes()
        chance = random.Random(0)
        for _ in range(_KILLS):
            with Worker(self._write_until_killed, location) as writer:
                first = writer.next_report()
                time.sleep(chance.uniform(0, 0.01))
                writer.kill()
                acknowledged = max([first, *writer.reports()])
            with self._opened(location) as store:
                # A commit may land between any two of these reads, so each is judged alone.
                possible = (acknowledged, acknowledged + _SIZE)
                assert version_of(store, "a") in possible
                assert len(bodies_of(store, "a")) in possible
                positions = [each.id for each in store.select_notifications(1, possible[1] + 1)]
                assert positions in [list(range(1, last + 1)) for last in possible]
