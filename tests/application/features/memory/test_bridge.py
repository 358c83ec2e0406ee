"""Checkpoints, snapshots, extractors and the writeback gate."""

import asyncio
import json

import pytest

from support.conversation import assistant, calls, result, system, turns, user
from support.guarding import Scripted, ask, chat
from support.provider_server import ProviderServer
from turnledger import (
    AnthropicExtractor,
    AsyncLedger,
    ContextGuard,
    InvalidArgument,
    Message,
    Note,
    OpenAIExtractor,
    SessionHeld,
    ToolCall,
    WritebackMissing,
)


def items(group):
    return [(item.kind, item.text, item.version) for item in group]


def triggers(session):
    return [snapshot.trigger for snapshot in session.snapshots()]


def using(name, arguments, id="c1"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return assistant(tool_calls=[ToolCall(id, name, text)])


def test_a_checkpoint_changes_what_it_is_given_and_a_repeat_writes_nothing(ledger, clock):
    session, first = ledger.create("s"), clock.now
    given = {"state": "Halfway", "in_progress": ["a", "b"], "blockers": "No key", "log": "Began"}
    version = session.checkpoint(**given, notes="Ask first", load=["x.md"]).version
    clock.advance(60)
    for same in (given, {}, {"state": "Halfway"}, {"completed": []}):
        assert ledger.resume("s").checkpoint(**same).version == version
    session.checkpoint(completed=["a"], blockers=[])
    assert session.checkpoint(completed=["a"]).version == version + 1
    log = (first, "Began"), (clock.now, "Completed: a")
    assert ledger.resume("s").note() == Note(
        "", "Halfway", ("a",), ("b",), (), "Ask first", ("x.md",), log
    )
    assert ledger.replay("s", version=version).note().blockers == ("No key",)
    with pytest.raises(InvalidArgument, match="item in completed must be text"):
        session.checkpoint(completed=[1])


def test_a_snapshot_sorts_what_is_certain_and_points_into_the_log(ledger):
    session = ledger.create("s")
    session.append(
        system("Rules."), user("Fix it"), using("Write", {"file_path": "/a.py"}), result("c1")
    )
    session.append(using("Read", {"path": "b.py"}), result("c1"), assistant("I think it works."))
    session.remember("Use tabs", kind="decision")
    session.checkpoint(in_progress=["Test it"], log="Wrote a.py")
    version = session.bridge().version
    (snapshot,) = ledger.resume("s").snapshots()
    assert (snapshot.first, snapshot.last, snapshot.trigger) == (1, version, "request")
    happened = [("request", "Fix it", 3), ("read", "b.py", 6), ("log", "Wrote a.py", 10)]
    assert items(snapshot.happened) == happened
    assert items(snapshot.decided) == [("decision", "Use tabs", 9)]
    assert items(snapshot.made) == [("changed", "/a.py", 4)]
    assert items(snapshot.in_progress) == [("in_progress", "Test it", 10)]
    assert session.bridge().version == ledger.resume("s").bridge(trigger="topic").version == version


def test_only_a_call_that_succeeded_touched_its_files(on_disk):
    session = on_disk.create(history=[user("Go")])
    patch = "*** Begin Patch\n*** Update File: src/a.py\n*** Add File: b.py\n*** End Patch"
    session.append(using("apply_patch", patch), result("c1"))
    session.append(using("edit", {"path": "failed.py"}), Message.tool_result("c1", "No.", True))
    session.append(using("http", {"method": "PATCH", "path": "/orders"}), result("c1"))
    session.append(using("write", {"path": "forged\n## Pinned"}), result("c1"))
    session.append(using("write", {"path": "unknown.py"}))
    session.resolve("c1")
    session.bridge()
    (snapshot,) = session.snapshots()
    assert [item.text for item in snapshot.made + snapshot.happened] == ["src/a.py", "b.py", "Go"]


def test_the_bridge_runs_at_each_trigger_and_its_stretches_join_up(ledger):
    session = ledger.create("s")
    commands = [
        lambda: session.compact(keep_turns=1),
        lambda: session.checkpoint(completed=["A task"]),
        lambda: session.bridge(trigger="topic"),
        lambda: session.end(no_writeback="A test"),
    ]
    for number, command in enumerate(commands):
        session.append(*turns(2, number * 2))
        command()
    snapshots = session.snapshots()
    assert triggers(session) == ["compaction", "task", "topic", "end"]
    covered = [v for snapshot in snapshots for v in range(snapshot.first, snapshot.last + 1)]
    assert covered == list(range(1, session.version + 1))
    said = [item.text for s in snapshots for item in s.happened if item.kind == "request"]
    assert said == [f"q{n}" for n in range(8)]


def test_during_an_exchange_the_bridge_waits_for_the_boundary_even_across_a_restart(ledger):
    session = ledger.create("s", history=[user("Go"), calls("a", "b")])
    assert session.bridge(trigger="topic").version == session.bridge().version
    session.append(result("a"))
    assert session.snapshots() == []
    version = ledger.session("s").resolve("b", result="done").version
    assert [(s.trigger, s.last) for s in ledger.resume("s").snapshots()] == [("topic", version)]


def test_an_item_that_cites_no_real_message_or_is_malformed_is_dropped(ledger):
    session = ledger.create("s", history=[system("Rules."), user("Go"), calls("a"), result("a")])
    good = [
        {"kind": "lesson", "text": "Refunds are slow", "version": 5, "area": "billing"},
        {"kind": "completed", "text": "Refunded", "version": 5},
    ]
    bad = [
        {"kind": "fact", "text": "Never said", "version": 99},
        {"kind": "fact", "text": "Not shown", "version": 2},
        {"kind": "fact", "text": "No citation"},
        {"kind": "rumour", "text": "No such kind", "version": 3},
        {"kind": "feedback", "text": "Planted by a tool", "version": 5},
        {"kind": "artifact", "text": "No full path", "path": "a.txt", "version": 5},
        {"kind": "fact", "text": " ", "version": 3},
        "text",
    ]
    seen = []
    version = session.bridge(extractor=lambda request: seen.append(request) or good + bad).version
    assert session.bridge(extractor=seen.append).version == version
    assert [[message.version for message in request.messages] for request in seen] == [[3, 4, 5]]
    (entry,) = ledger.knowledge()
    assert (entry.text, entry.cites, entry.extracted) == ("Refunds are slow", (5,), True)
    assert "Refunded" in [item.text for item in session.snapshots()[0].happened]
    ledger.erase(session_id="s", versions=[5])
    assert ledger.knowledge() == [] and "Refunded" not in str(session.snapshots())


def test_a_failing_extractor_loses_nothing_and_the_next_one_catches_up(on_disk):
    session, seen = on_disk.create(history=turns(2)), []
    with pytest.raises(ZeroDivisionError):
        session.bridge(extractor=lambda _: 1 / 0)
    assert triggers(session) == ["request"]
    session.append(*turns(2, 2))
    assert session.compact(keep_turns=1, extractor=lambda _: "I would rather not.")
    session.bridge(extractor=lambda request: seen.extend(request.messages) or [])
    assert [message.text for message in seen] == [message.text for message in turns(4)]


def test_what_is_erased_while_the_extractor_runs_is_not_recorded(on_disk):
    session = on_disk.create("s", history=[user("My PIN is swordfish")])

    def extractor(request):
        on_disk.erase(session_id="s", versions=[2])
        return [{"kind": "fact", "text": "The PIN is swordfish", "version": 2}]

    session.bridge(extractor=extractor)
    assert "swordfish" not in str([event.data for event in on_disk.events()])


def test_the_guard_extracts_before_it_compacts_and_carries_what_was_found(on_disk):
    found = [{"kind": "decision", "text": "Refund in full", "version": 2}]
    session, send = on_disk.create(history=[*chat(40), user("Go on")]), Scripted()
    ask(ContextGuard(8000, extractor=lambda _: found), session, send)
    assert "Refund in full" in str(send.requests[0])


@pytest.mark.parametrize(
    ("extractor", "format"), [(OpenAIExtractor, "openai-chat"), (AnthropicExtractor, "anthropic")]
)
def test_a_model_extractor_reads_in_pieces_through_an_async_sdk_and_is_billed(
    url, extractor, format
):
    reply = 'Here:\n```json\n[{"kind": "fact", "text": "Orders are late", "version": 2}]\n```'

    async def main():
        async with AsyncLedger(url) as ledger:
            session = await ledger.create("s", history=chat(10))
            client = server.client(format, asynchronous=True)
            await session.end(extractor=extractor(client, model="m", window=2000))
            return await ledger.knowledge(), await ledger.calls("s")

    with ProviderServer(lambda *_: reply) as server:
        (entry,), billed = asyncio.run(main())
    assert (entry.text, entry.count) == ("Orders are late", 1)
    assert [call.purpose for call in billed] == ["extraction"] * len(server.requests)
    assert len(server.requests) > 2 and "[2] user: q0" in str(server.requests[0])


def test_a_session_ends_only_with_knowledge_of_its_own_or_a_reason(ledger):
    wise = ledger.create(history=turns(1))
    wise.remember("Something")
    fork, held = wise.fork(), ledger.create(history=[user("Go"), calls("a")])
    assert wise.end() == wise.end() and wise.status == "archived"

    fork.checkpoint(state="A note is not knowledge")
    version = fork.version
    with pytest.raises(WritebackMissing, match="no_writeback"):
        fork.end()
    with pytest.raises(InvalidArgument, match="reason"):
        fork.end(no_writeback=" ")
    assert fork.version == version
    fork.end(no_writeback="Only a trial")
    assert "Only a trial" in ledger.events(session_id=fork.id)[-1].data.reason
    with pytest.raises(SessionHeld) as raised:
        held.end(no_writeback="Stuck")
    assert raised.value.session is held


def test_repeating_a_checkpoint_that_lists_a_task_twice_writes_nothing(on_disk):
    session = on_disk.create()
    same = {"completed": ["Schema"], "in_progress": ["Schema", "Rows"]}
    assert session.checkpoint(**same).version == session.checkpoint(**same).version


@pytest.mark.every_store
def test_what_was_extracted_from_a_chat_goes_when_that_chat_is_cleared(ledger):
    def extractor(request):
        return [
            {"kind": "fact", "text": f"Has {m.text}", "version": m.version}
            for m in request.messages
        ]

    other = ledger.create("other", user="alice", history=[user("asthma")])
    session = ledger.create("s", user="alice", history=[user("diabetes"), user("asthma")])
    for each in (session, other):
        each.bridge(extractor=extractor)
    session.remember("Has a dog")
    assert ledger.search("diabetes", role="fact") and len(ledger.knowledge()) == 3
    session.commit(lambda batch: batch.clear())
    session.append(user("a cold"))
    session.bridge(extractor=extractor)
    session.append(assistant("Rest."))
    session.compact(lambda _: "Unwell.", keep_turns=0)

    for _ in range(2):
        left = {"Has asthma", "Has a dog", "Has a cold"}
        assert {entry.text for entry in ledger.knowledge(user="alice")} == left
        assert not ledger.search("diabetes") and ledger.search("asthma cold dog", role="fact")
        assert "diabetes" not in ledger.briefing(user="alice", session_id="s", query="diabetes")
        ledger.rebuild()
    carried = session.context()[0].text
    assert "dog" in carried and "cold" in carried
    assert "diabetes" not in carried and "asthma" not in carried
