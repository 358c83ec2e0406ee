"""A write that was never acknowledged does no harm, wherever it stopped."""

import errno
import logging
import os
from contextlib import closing
from itertools import count

import pytest

from support.conversation import assistant, texts, user
from turnledger import Ledger, StoreError
from turnledger.testing.support import bodies_of, commit, head_at, record
from turnledger.testing.workers import Worker
from turnledger_infrastructure.stores.base import Advance
from turnledger_infrastructure.stores.jsonl import JsonlStore

TAILS = {
    "half a record": lambda last: last[: len(last) // 2],
    "a record with no newline": lambda last: last[:-1],
    "zeros": lambda last: b"\0" * 4096,
    "a fragment and a newline": lambda last: b'{"position":15,"ver\n',
}


def interrupt(patch, step, happen):
    """Make something happen at one system call. An append that it strikes is half done."""
    calls = count()

    def wrap(name, real):
        def call(descriptor, *arguments):
            if next(calls) == step:
                if name == "pwrite" and arguments[1]:
                    real(descriptor, arguments[0][: len(arguments[0]) // 2], arguments[1])
                happen()
            return real(descriptor, *arguments)

        return call

    for name in ("pwrite", "fdatasync", "fsync"):
        patch.setattr(os, name, wrap(name, getattr(os, name)))


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("resumes_first", [True, False])
@pytest.mark.parametrize("torn", TAILS.values(), ids=TAILS)
def test_a_torn_tail_is_set_aside_and_never_fuses_with_the_next_record(
    jsonl, files, caplog, torn, resumes_first
):
    session, whole = jsonl.resume("s"), files.events("s").read_bytes()
    tail = torn(whole.splitlines(keepends=True)[-1])
    files.extend(files.events("s"), tail)
    with caplog.at_level(logging.WARNING):
        if resumes_first:
            session = jsonl.resume("s")
            assert files.events("s").read_bytes() == whole
        session.append(user("next"))
    assert texts(jsonl.resume("s").context())[-2:] == ["a2", "next"]
    assert (jsonl.verify().problems, files.set_aside()) == ([], [tail])
    [warning] = caplog.records
    assert f"{len(tail)} bytes of a write that was never acknowledged" in warning.detail
    assert "digest" not in warning.getMessage()


@pytest.mark.parametrize("torn", TAILS.values(), ids=TAILS)
def test_a_torn_line_of_the_order_file_never_fuses_with_the_next(jsonl, files, torn):
    files.extend(files.order, torn(files.order.read_bytes().splitlines(keepends=True)[-1]))
    jsonl.resume("s").append(user("next"))
    assert [event.position for event in jsonl.events()] == list(range(1, 16))


def test_a_last_line_that_lost_only_its_newline_is_kept_and_sealed(jsonl, files):
    files.events("s").write_bytes(files.events("s").read_bytes()[:-1])
    assert jsonl.resume("s").append(user("next")).version == 8
    assert (jsonl.verify().problems, files.set_aside()) == ([], [])


@pytest.mark.parametrize("step", range(6))
def test_a_failed_write_is_undone_and_reaches_the_caller_and_the_next_one_works(jsonl, files, step):
    session, before = jsonl.resume("s"), (files.streams(), files.order.read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        interrupt(patch, step, no_space)
        with pytest.raises(StoreError, match="full") as error:
            session.append(user("private"), assistant("private"))
    assert error.value.retryable
    assert "private" not in str(error.value)
    assert (files.streams(), files.order.read_bytes()) == before
    assert session.append(user("next")).version == 8
    assert jsonl.verify().ok


@pytest.mark.parametrize("step", range(8))
def test_a_session_that_could_not_be_created_leaves_nothing_behind(jsonl, files, step):
    with pytest.MonkeyPatch.context() as patch:
        interrupt(patch, step, no_space)
        with pytest.raises(StoreError):
            jsonl.create("new")
    assert not files.events("new").exists()
    assert not files.head("new").exists()
    assert (jsonl.create("new").version, jsonl.verify().problems) == (1, [])


@pytest.mark.parametrize("tip_is_lost", [False, True])
@pytest.mark.parametrize("step", range(13))
def test_a_crash_at_any_step_leaves_a_commit_to_two_streams_whole_or_absent(
    files, step, tip_is_lost
):
    def crash(report):
        with closing(JsonlStore(files.root)) as store:
            commit(store, "old", 0, [b"{}"])
            interrupt(pytest.MonkeyPatch(), step, lambda: os._exit(1))
            records = [record("old", 2), record("new", 1), record("old", 3)]
            report(store.insert_events(records, advance=Advance("old", head_at(1), head_at(3))))

    with Worker(crash) as worker:
        assert list(worker.reports()) == []
    if tip_is_lost:
        files.tip.unlink()
    with closing(JsonlStore(files.root)) as store:
        old, new = len(bodies_of(store, "old")), len(bodies_of(store, "new"))
        assert (old, new) == ((3, 1) if step > 7 else (1, 0))
        assert store.head("old") == head_at(old)
        assert commit(store, "old", old, [b"{}"]) == [old + new + 1]
        assert [each.id for each in store.select_notifications(1, 9)] == [*range(1, old + new + 2)]


def test_a_tip_that_a_power_cut_left_behind_loses_nothing(jsonl, files):
    old = files.tip.read_bytes()
    for id in ("s", "other"):
        jsonl.resume(id).append(user("acknowledged"))
    files.tip.write_bytes(old)
    with Ledger(files.url) as ledger:
        assert (len(ledger.events()), ledger.verify().problems, files.set_aside()) == (16, [], [])
