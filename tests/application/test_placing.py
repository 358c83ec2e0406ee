"""A batch's steps for a host whose history is a tree."""

import random

import pytest

from turnledger import CallConflict, InvalidArgument, InvalidMessage, Message, ToolCall


def versions(session):
    return [message.version for message in session.context()]


def test_any_placement_is_seen_alike_by_every_handle_replay_and_view(ledger):
    choose, session = random.Random(0), ledger.create("s")
    watcher, stored, seen = ledger.session("s"), [], {}
    for number in range(25):
        said = Message.user(f"Message {number}")
        session.commit(lambda batch, said=said: stored.append(batch.stage(said)))
        wanted = [stored[-1], *choose.sample(stored[:-1], choose.randint(0, min(number, 4)))]
        kept = choose.randint(1, len(wanted))

        def build(batch, wanted=wanted, kept=kept):
            batch.place(wanted)
            batch.place(wanted[:kept])

        session.commit(build)
        watcher.refresh()
        seen[session.version] = wanted[:kept]
        assert versions(session) == versions(watcher) == wanted[:kept]
    assert {v: versions(ledger.replay("s", version=v)) for v in seen} == seen
    entries = [entry for entry in ledger.transcript("s") if entry.message]
    assert len(entries) == 25
    assert {entry.version for entry in entries if not entry.replaced_by} == set(versions(session))
    assert ledger.verify().ok


def test_only_messages_are_placed_and_each_once(ledger):
    session = ledger.create()
    session.append(Message.user("Hello"))
    session.inject("Held")
    for wrong in (1, 3, 4):
        with pytest.raises(InvalidArgument):
            session.commit(lambda batch, wrong=wrong: batch.place([wrong]))
    with pytest.raises(InvalidMessage, match="twice"):
        session.commit(lambda batch: batch.place([2, 2]))
    with pytest.raises(InvalidMessage, match="only compaction"):
        session.commit(lambda batch: batch.stage(Message("summary")))


def test_a_call_whose_wait_has_ended_is_held_undecided_and_may_wait_again(ledger):
    session = ledger.create("s")
    session.append(Message.assistant(tool_calls=[ToolCall("c1", "refund")]))
    session.request_approval("c1")
    session.commit(lambda batch: batch.end_wait("c1"))
    [call] = ledger.session("s").open_calls
    assert (ledger.info("s").status, call.state, call.approved) == ("held", "requested", None)
    session.request_approval("c1")
    with pytest.raises(CallConflict, match="waiting"):
        session.start_call("c1")
