"""The conformance kit fails stores that are broken."""

import subprocess
import sys
import time
from contextlib import closing, nullcontext, suppress
from dataclasses import replace

import pytest
from eventsourcing.persistence import IntegrityError

from support.adapters import die
from turnledger.testing import StoreConformance
from turnledger_infrastructure.stores.jsonl import JsonlStore
from turnledger_infrastructure.stores.memory import MemoryStore
from turnledger_infrastructure.stores.sqlite.store import SqliteStore


class Sqlite(SqliteStore):
    def __init__(self, location):
        super().__init__(location / "ledger.db")


class Forgets(MemoryStore):
    def __init__(self, location):
        super().__init__()


class IgnoresTheHead(Sqlite):
    def insert_events(self, events, *, advance=None):
        advance = advance and advance._replace(expected=self.head(advance.stream))
        return super().insert_events(events, advance=advance)


class CommitsOneByOne(Sqlite):
    def insert_events(self, events, *, advance=None):
        positions = []
        for event in events[:-1]:
            positions += super().insert_events([event])
            time.sleep(0.003)
        return [*positions, *super().insert_events(events[-1:], advance=advance)]


class AcknowledgesEarly(Sqlite):
    held = None

    def insert_events(self, events, *, advance=None):
        if self.held:
            super().insert_events(self.held[0], advance=self.held[1])
        self.held = events, advance
        return []

    def head(self, stream):
        return self.held[1].head if self.held else super().head(stream)


class SwallowsConflicts(Sqlite):
    def insert_events(self, events, *, advance=None):
        with suppress(IntegrityError):
            return super().insert_events(events, advance=advance)
        return []


class FoldsCase(Sqlite):
    def read(self, stream, *arguments, **options):
        return super().read(stream.lower(), *arguments, **options)


class Truncates(Sqlite):
    def insert_events(self, events, *, advance=None):
        events = [replace(event, state=event.state[: 1 << 24]) for event in events]
        return super().insert_events(events, advance=advance)


class TrimsBytes(Sqlite):
    def insert_events(self, events, *, advance=None):
        events = [replace(event, state=event.state.strip()) for event in events]
        return super().insert_events(events, advance=advance)


class LeavesGaps(Sqlite):
    def select_notifications(self, *arguments, **options):
        return [n for n in super().select_notifications(*arguments, **options) if n.id != 50]


class OnlyPretendsToBlank(Sqlite):
    def blank(self, stream, versions):
        pass


class NeverScrubs(Sqlite):
    def scrub(self, streams):
        pass


class TakesNoLock(JsonlStore):
    def __init__(self, location):
        super().__init__(location)
        self._folder.lock.held = nullcontext
        # A disk in memory never makes a writer wait, so on one core none would be interrupted.
        extent = self._streams.extent
        self._streams.extent = lambda stream: (extent(stream), time.sleep(0.001))[0]


class RefusesForEver(Sqlite):
    def insert_events(self, events, *, advance=None):
        if advance.expected:
            raise IntegrityError
        return super().insert_events(events, advance=advance)


class Crashes(Sqlite):
    def insert_events(self, events, *, advance=None):
        if b"[2,3]" in events[0].state:
            die()
        return super().insert_events(events, advance=advance)


CAUGHT = [
    (Forgets, "a_reopened_log"),
    (IgnoresTheHead, "a_head_cannot_be_expected"),
    (CommitsOneByOne, "a_kill_loses_nothing"),
    (CommitsOneByOne, "a_tailing_reader"),
    (AcknowledgesEarly, "a_kill_loses_nothing"),
    (SwallowsConflicts, "of_threads"),
    (FoldsCase, "names_that_differ"),
    (Truncates, "a_large_record"),
    (TrimsBytes, "bytes_come_back"),
    (LeavesGaps, "a_tailing_reader"),
    (OnlyPretendsToBlank, "an_erased_message"),
    (NeverScrubs, "after_a_scrub"),
    (TakesNoLock, "processes_racing"),
]


def run_case(start, kind, location, lacks=None):
    members = {"open_store": lambda _, location: kind(location), "lacks": lacks or {}}
    kit = type("Kit", (StoreConformance,), members)()
    [case] = [getattr(kit, name) for name in dir(kit) if name.startswith(f"test_{start}")]
    wanted = case.__code__.co_varnames[1 : case.__code__.co_argcount]
    with closing(kind(location)) if "store" in wanted else nullcontext() as store:
        case(*({"store": store, "location": location}[name] for name in wanted))


@pytest.mark.parametrize(("kind", "case"), CAUGHT)
def test_a_broken_store_fails_the_case_for_its_fault(tmp_path, kind, case):
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run_case(case, kind, tmp_path)


def test_a_store_that_refuses_every_retry_fails_with_the_cause(tmp_path):
    with pytest.raises(AssertionError, match="A commit at the head was refused"):
        run_case("processes_racing", RefusesForEver, tmp_path)


def test_a_writer_that_dies_leaves_no_other_waiting_for_it(tmp_path):
    with pytest.raises(AssertionError) as failure:
        run_case("processes_racing", Crashes, tmp_path)
    assert "silent" not in str(failure.value)


def test_a_case_that_needs_what_a_store_lacks_skips_with_the_reason(tmp_path):
    with pytest.raises(pytest.skip.Exception, match="lacks persistence: it is a cache"):
        run_case("a_reopened_log", Forgets, tmp_path, {"persistence": "it is a cache"})


def test_an_unknown_lack_is_refused():
    with pytest.raises(TypeError, match="erasure"):
        type("Kit", (StoreConformance,), {"lacks": {"erasing": "a typo"}})


@pytest.mark.parametrize("module", ["pytest", "Crypto"])
def test_a_missing_extra_is_answered_with_its_install_command(module):
    program = f"import sys; sys.modules[{module!r}] = None\n"
    program += "from turnledger.testing import StoreConformance"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stderr.rstrip().endswith("pip install 'turnledger[testing]'")
