"""Reading part of a history gives what reading all of it would have."""

import pytest

from support.conversation import turns
from support.guarding import Scripted
from turnledger import ContextGuard, InvalidArgument, Ledger
from turnledger.cli.demo.inquiry import run


@pytest.mark.every_store
def test_a_transcript_pages_back_from_any_version_and_across_a_fork(ledger):
    parent = ledger.create("parent")
    parent.append(*turns(3))
    fork = parent.fork("s", version=5)
    fork.append(*turns(2))
    fork.compact(keep_turns=1)
    whole = ledger.transcript("s")
    for before in (0, 2, 6, 9, 99):
        pages = [ledger.transcript("s", before=before, limit=3)]
        while pages[0].cursor:
            pages.insert(0, ledger.transcript("s", before=before, limit=3, cursor=pages[0].cursor))
        assert [e for page in pages for e in page] == [e for e in whole if e.version < before]
        assert ledger.transcript("s", start=4, before=before) == [
            entry for entry in whole if 3 < entry.version < before
        ]
    assert ledger.event("s", 2).session_id == "parent"
    with pytest.raises(InvalidArgument):
        ledger.event("s", 99)


@pytest.mark.every_store
def test_paging_back_from_the_newest_entry_is_undisturbed_by_new_ones(ledger):
    fork = ledger.create("parent", history=turns(3)).fork("s", version=5)
    assert ledger.transcript("s", last=2) == ledger.transcript("parent")[2:4]
    fork.append(*turns(2))
    fork.compact(keep_turns=1)
    whole, pages = ledger.transcript("s"), [ledger.transcript("s", last=2)]
    while pages[0].cursor:
        fork.append(*turns(1))
        pages.insert(0, ledger.transcript("s", last=2, cursor=pages[0].cursor))
    assert [len(page) for page in pages] == [1, 2, 2, 2, 2]
    assert [entry for page in pages for entry in page] == whole
    for bounds in ({"version": 8}, {"before": 8}, {"start": 4, "before": 6}):
        assert ledger.transcript("s", last=3, **bounds) == ledger.transcript("s", **bounds)[-3:]


@pytest.mark.parametrize("options", [{"last": 0}, {"last": "2"}, {"last": 2, "limit": 2}])
def test_a_bad_number_of_last_entries_is_refused(ledger, options):
    with pytest.raises(InvalidArgument, match="last"):
        ledger.transcript(ledger.create().id, **options)


@pytest.fixture(scope="module")
def inquiry():
    with Ledger("memory://") as ledger:
        yield ledger, run(ledger, "demo")[0]


def test_a_clipped_message_names_its_clip_from_then_on(inquiry):
    ledger, id = inquiry
    clips = {e.data.version: e.version for e in ledger.events(session_id=id, type="clipped")}
    assert clips == {e.version: e.clipped_by for e in ledger.transcript(id) if e.clipped_by}
    assert not any(e.clipped_by for e in ledger.transcript(id, version=min(clips.values()) - 1))


def test_calls_are_the_same_wherever_the_history_is_cut(inquiry):
    ledger, id = inquiry
    whole = ledger.calls(id)
    for cut in range(ledger.info(id).version + 2):
        assert ledger.calls(id, before=cut + 1) + ledger.calls(id, start=cut + 1) == whole
    assert [ledger.call(id, call.number) for call in whole] == whole
    assert {(call.window, call.threshold_tokens) for call in whole} == {(4000, 2800)}


def test_a_guard_that_never_compacts_records_no_threshold():
    with Ledger("memory://") as ledger:
        session = ledger.create("s", history=turns(1)[:1])
        guard = ContextGuard(window=4000, compaction="off")
        guard.call(session, Scripted(), format="anthropic", model="m", max_tokens=10)
        assert ledger.call("s", 1).threshold_tokens is None


def test_each_context_size_is_that_of_a_replay(inquiry):
    ledger, id = inquiry
    points = ledger.context_sizes(id)
    assert {point.change for point in points} == {None, "message", "clip", "compaction"}
    for point in points:
        assert point.messages == len(ledger.replay(id, version=point.version).context())
        assert ledger.context_sizes(id, start=point.version, before=point.version + 1) == [point]


def test_context_sizes_follow_messages_that_are_put_back():
    with Ledger("memory://") as ledger:
        session = ledger.create("s", history=turns(3))
        session.compact(keep_turns=0)
        session.commit(lambda batch: batch.place([2, 3]))
        assert ledger.context_sizes("s", start=8)[-1].tokens == ledger.context_sizes("s")[2].tokens
