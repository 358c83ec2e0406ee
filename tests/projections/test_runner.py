import logging
import shutil
from pathlib import Path

import pytest
from sqlalchemy import Column, Integer, func, select

from support.conversation import (
    sql,
    turns,
    user,
)
from turnledger import (
    InvalidArgument,
    Ledger,
    ProjectionFailed,
    StoreError,
)
from turnledger.extend import Projection
from turnledger_projections.search.memory_index import MemoryIndex

MEMORY = f"turnledger_view_memory_v{MemoryIndex.version}_"

pytestmark = pytest.mark.every_store


class Positions(Projection):
    name = "positions"
    fail_at = None

    def __init__(self):
        self.seen = self.table("seen", Column("position", Integer))

    def apply(self, connection, events):
        for event in events:
            connection.execute(self.seen.insert(), {"position": event.position})
            if event.position == self.fail_at:
                raise ValueError("private words")

    def count(self, connection):
        return connection.scalar(select(func.count()).select_from(self.seen))


def answers(ledger):
    return ledger.sessions(), ledger.transcript("s"), ledger.search("q1")


@pytest.fixture
def expected(url):
    with Ledger(url) as ledger:
        ledger.create("s").append(*turns(3))
        return answers(ledger)


@pytest.fixture
def views(path):
    return Path(f"{path}.views")


def test_an_append_writes_only_the_log(on_disk, views):
    on_disk.create("s").append(user("q"))
    on_disk.resume("s")
    assert not views.exists()


def test_a_query_reads_its_own_writes_unless_told_not_to(ledger):
    ledger.create("first")
    assert len(ledger.sessions(catch_up=False)) == 1
    ledger.create("second")
    assert len(ledger.sessions(catch_up=False)) == 1
    assert [(v.name, v.position, v.lag) for v in ledger.views()] == [
        ("catalog", 1, 1),
        ("transcript", 0, 2),
        ("memory", 0, 2),
        ("usage", 0, 2),
        ("tool_calls", 0, 2),
        ("knowledge", 0, 2),
    ]
    assert len(ledger.sessions()) == 2


def overwrite(file, offset):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(b"\xff" * (file.stat().st_size - offset))


@pytest.mark.parametrize(
    "harm",
    [
        lambda views: views.unlink(),
        lambda views: views.write_bytes(b""),
        lambda views: views.write_bytes(b"not a database" * 999),
        lambda views: views.write_bytes(views.read_bytes()[:20_000]),
        lambda views: overwrite(views, 8192 * 6),
        lambda views: sql(views, "DROP TABLE turnledger_view_catalog_v5_sessions"),
        lambda views: sql(views, f"DROP TABLE {MEMORY}terms"),
        lambda views: sql(views, f"DROP TABLE {MEMORY}terms_data"),
        lambda views: sql(views, "DROP TABLE turnledger_view_runner_v1_positions"),
        lambda views: sql(views, "DELETE FROM turnledger_view_runner_v1_positions"),
        lambda views: sql(views, "UPDATE turnledger_view_catalog_v5_sessions SET entry = x'00'"),
        lambda views: sql(views, "UPDATE turnledger_view_transcript_v4_lines SET hash = x'00'"),
        lambda views: sql(views, f"UPDATE {MEMORY}passages SET version = version + 1"),
    ],
)
@pytest.mark.usefixtures("as_if_many")
def test_a_missing_or_damaged_view_is_rebuilt(url, views, expected, harm):
    harm(views)
    with Ledger(url) as ledger:
        assert answers(ledger) == expected


def test_views_that_are_ahead_of_the_log_are_reported_and_then_rebuilt(
    url, path, expected, caplog, first_position
):
    shutil.copy(path, "backup")
    with Ledger(url) as ledger:
        ledger.create("lost")
        ledger.rebuild()
    shutil.copy("backup", path)
    with Ledger(url) as ledger, caplog.at_level(logging.WARNING):
        ledger.create("took its place")
        assert [info.id for info in ledger.sessions()] == ["took its place", "s"]
        assert "view_disagrees_with_log" in caplog.text
        assert answers(ledger)[1:] == expected[1:]
        [warning] = ledger.verify().warnings
        assert f"position {first_position + 7}" in warning
        ledger.rebuild()
        assert ledger.verify().warnings == []


def test_views_from_another_log_are_reported_and_then_rebuilt(url, path, expected):
    path.unlink()
    with Ledger(url) as ledger:
        assert ledger.sessions() == []
        assert "another log" in ledger.verify().warnings[0]


def test_views_go_where_they_are_told_and_never_in_the_log(url, views, expected):
    views.unlink()
    Path("mine.txt").write_text("not a database" * 999)
    with Ledger(url, views="sqlite:///mine.txt") as ledger:
        assert answers(ledger) == expected
    assert Path("mine.txt.damaged").read_text() == "not a database" * 999
    assert not views.exists()
    with pytest.raises(InvalidArgument, match="apart from the log"):
        Ledger(url, views=url)


def test_views_that_cannot_be_opened_stop_no_commit_and_no_verify(url, views):
    views.mkdir()
    with Ledger(url) as ledger:
        ledger.create("s").append(user("q"))
        assert ledger.verify().ok
        with pytest.raises(StoreError, match="log is unharmed"):
            ledger.sessions()


def test_a_failing_projection_holds_up_nothing_and_goes_on_once_fixed(url, first_position):
    projection = Positions()
    projection.fail_at = 600
    with Ledger(url, projections=[projection]) as ledger:
        ledger.create("s").append(*turns(400))
        for attempt in (lambda: ledger.query(projection, projection.count), ledger.rebuild):
            with pytest.raises(ProjectionFailed, match="ValueError"):
                attempt()
        *built_in, failed = ledger.views()
        assert [view.lag for view in built_in] == [0] * 6
        assert (failed.position, failed.error) == (500, "ValueError after position 500")
        projection.fail_at = None
        assert ledger.query(projection, projection.count, catch_up=False) == first_position + 800
        assert ledger.views()[-1].error is None


def test_two_versions_of_a_projection_run_side_by_side(url, first_position):
    class Newer(Positions):
        version = 2

    old, new = Positions(), Newer()
    with Ledger(url, projections=[old]) as first, Ledger(url, projections=[new]) as second:
        first.create("s")
        assert first.query(old, old.count) == first_position
        first.create("t")
        second.rebuild("positions")
        assert second.query(new, new.count) == first_position + 1
        assert first.query(old, old.count, catch_up=False) == first_position


def test_a_projection_needs_a_name_of_its_own(ledger):
    with pytest.raises(InvalidArgument, match="Two projections"):
        Ledger("memory://", projections=[Positions(), Positions()])
    with pytest.raises(InvalidArgument, match="an instance of Projection"):
        Ledger("memory://", projections=[object()])
    with pytest.raises(InvalidArgument, match=r"an instance .* as in \[Positions\(\)\]"):
        Ledger("memory://", projections=[Positions])
    with pytest.raises(InvalidArgument, match="no view 'positions'"):
        ledger.query(Positions(), print)


def test_a_batch_read_before_a_purge_is_not_applied_after_it(durable_url, monkeypatch):
    with Ledger(durable_url) as ledger, Ledger(durable_url) as other:
        ledger.create("s")
        ledger.rebuild()
        feed, reads = ledger._scope.log.feed, []
        read = feed.read

        def read_and_be_overtaken(after, *more):
            reads.append(after)
            batch = read(after, *more)
            if len(reads) == 1:
                runner, catalog = other._scope.runner, other._scope.runner.named("catalog")
                runner.purge()
                runner._builder._reset(catalog, None, even_if_moved=True)
            return batch

        monkeypatch.setattr(feed, "read", read_and_be_overtaken)
        ledger.rebuild("catalog")
        assert reads == [0, 0]
