"""A batch's steps for a host whose history is a tree."""

import random
import sqlite3
from contextlib import closing

import pytest

from turnledger import (
    CallConflict,
    InvalidArgument,
    InvalidMessage,
    Ledger,
    Message,
    SessionQuarantined,
    Text,
    ToolCall,
)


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


def test_a_message_may_be_placed_after_its_batch_has_emptied_the_context(ledger):
    session = ledger.create("s")
    session.append(Message.user("Old"))

    def build(batch):
        staged = batch.stage(Message.user("New"))
        batch.retract([2])
        batch.place([staged, 2])
        batch.retract([2])

    session.commit(build)
    assert versions(session) == versions(ledger.session("s")) == [3]


@pytest.mark.parametrize("answered", [True, False])
def test_a_started_call_is_unknown_unless_its_result_is_placed(ledger, answered):
    session = ledger.create("s")
    session.append(Message.assistant(tool_calls=[ToolCall("c1", "refund")]))
    session.start_call("c1")
    following = Message.tool_result("c1", "Done") if answered else Message.user("Never mind")
    session.commit(lambda batch: batch.place([2, batch.stage(following)]))
    for handle in (session, ledger.session("s")):
        assert [call.id for call in handle.unknown_calls] == ([] if answered else ["c1"])


@pytest.mark.parametrize("part", ["header", "body"])
def test_a_changed_message_is_not_placed_from_behind_a_resume_point(tmp_path, part):
    url = f"sqlite:///{tmp_path}/log.db"
    with Ledger(url) as ledger:
        session = ledger.create("s")
        session.append(Message.user("A user"), Message.assistant("Reply"))
        session.retract([2, 3])
        session.commit(lambda batch: batch.place([2, 3]))
    with closing(sqlite3.connect(tmp_path / "log.db")) as db, db:
        changed = {
            "header": "CAST(replace(CAST(header AS TEXT), 'user', 'tool') AS BLOB)",
            "body": "CAST(body || ' ' AS BLOB)",
        }[part]
        db.execute(f"UPDATE turnledger_events SET {part} = {changed} WHERE version = 2")
    with Ledger(url) as ledger, pytest.raises(SessionQuarantined, match="version 2"):
        ledger.session("s")


def test_a_clipped_call_of_unknown_outcome_is_placed_alike_by_a_handle_and_a_load(ledger):
    session, call = ledger.create("s"), ToolCall("c1", "refund")
    session.append(Message.assistant("A long reply", tool_calls=[call]))
    session._stream.commit(lambda state: state.clip({2: (Text("A"), call)}))
    session.start_call("c1")
    session.retract([2])
    session.commit(lambda batch: batch.place([2]))
    assert session.context() == ledger.session("s").context()


def test_a_staged_request_is_in_a_snapshot_once_it_has_been_placed(ledger):
    session = ledger.create("s")
    session.commit(lambda batch: [batch.stage(Message.user(t)) for t in ("Fix it", "Aside")])
    for wanted in ([2], [], [2]):
        session.commit(lambda batch, wanted=wanted: batch.place(wanted))
    session.bridge()
    assert [item.text for item in session.snapshots()[0].happened] == ["Fix it"]
