"""What a conversation does once some of its messages are erased."""

import asyncio
from contextvars import Context
from dataclasses import replace

import pytest
from pydantic import TypeAdapter
from pydantic_ai import (
    Agent,
)
from pydantic_ai import messages as m
from pydantic_ai.capabilities import AbstractCapability, CompactionResult
from pydantic_ai.conversation import Conversation
from pydantic_ai.models.test import TestModel as MadeUpModel

from support.adapters import awaiting, times_stored
from support.pydantic_agents import Support, call, in_turn, lookup
from turnledger import (
    Erased,
    Ledger,
    Message,
)
from turnledger.integrations.pydantic_ai import LedgerConversationStore


def erase(ledger, *texts):
    versions = [m.version for m in ledger.session("s").history() if m.text in texts]
    ledger.erase(session_id="s", versions=versions)


@pytest.mark.parametrize("erased", [("Q1", "Q2"), ("Q1", "A1", "Q2"), ("A1",), ("Q1", "A1")])
@awaiting
async def test_a_conversation_goes_on_whichever_messages_were_erased(erased):
    support = Support(ledger := Ledger("memory://"), "A1", RuntimeError(), "A3")
    await in_turn(support, "Q1")
    with pytest.raises(RuntimeError):
        await in_turn(support, "Q2")
    erase(ledger, *erased)
    await in_turn(support, "Q3")
    texts = ["[erased]" if text in erased else text for text in ("Q1", "A1", "Q3", "A3")]
    assert [message.text for message in ledger.resume("s").context()] == texts
    assert [part.content for part in support.sent[-1]] == texts[:-1]
    assert len(list(ledger.session("s").history())) == 5


@awaiting
async def test_a_bare_store_goes_on_after_an_unsaved_message_is_erased():
    support = Support(ledger := Ledger("memory://"), "A1")
    await support.turn("Q1")
    ledger.session("s").append(Message.user("note"))
    erase(ledger, "note")
    support.agent = Agent(MadeUpModel(custom_output_text="A2"))
    await support.turn("Q2")
    assert [message.text for message in ledger.resume("s").context()] == ["Q1", "A1", "Q2", "A2"]


async def three_turns():
    support = Support(ledger := Ledger("memory://"), "A1", "secret-A", "A3", "A4", "A5")
    for prompt in ("Q1", "secret-Q", "Q3"):
        await support.turn(prompt)
    return ledger, support


def through_json(conversation):
    adapter = TypeAdapter(Conversation)
    return adapter.validate_json(adapter.dump_json(conversation))


@pytest.mark.parametrize("use", ["run", "run elsewhere", "save"])
@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("earlier", ["Q1", "A1", "A3"])
@pytest.mark.parametrize("secret", ["secret-Q", "secret-A"])
@awaiting
async def test_a_copy_from_before_an_erasure_is_refused(secret, earlier, compacted, use):
    ledger, support = await three_turns()
    erase(ledger, earlier)
    if compacted:
        ledger.session("s").compact(lambda _: "A greeting.", keep_turns=1)
    held = through_json(await support.store.load("s", scope="alice"))
    erase(ledger, secret)
    act = support.store.save if use == "save" else lambda c: support.agent.run("Q", conversation=c)
    with pytest.raises(Erased):
        await asyncio.create_task(act(held), context=Context() if use == "run elsewhere" else None)
    assert (len(support.sent), times_stored(ledger, secret)) == (3, 0)
    await support.turn("Q5")
    assert secret not in [part.content for part in support.sent[-1]]


@awaiting
async def test_a_copy_of_an_erased_message_that_the_ledger_was_given_is_refused():
    ledger, support = await three_turns()
    ledger.session("s").append(Message.user("secret-note"))
    await support.turn("Q4")
    held = through_json(await support.store.load("s", scope="alice"))
    erase(ledger, "secret-note")
    with pytest.raises(Erased):
        await support.store.save(held)
    assert not times_stored(ledger, "secret-note")


@pytest.mark.parametrize("erased", ["secret-Q", "secret-A"])
@pytest.mark.parametrize("kept", [1, 3, 5])
@awaiting
async def test_a_conversation_loaded_after_an_erasure_can_be_edited(kept, erased):
    ledger, support = await three_turns()
    erase(ledger, erased)
    held = await support.store.load("s", scope="alice")
    *before, last = held.messages[:kept]
    last = replace(last, parts=[replace(last.parts[0], content="Edited.")])
    await support.store.save(through_json(replace(held, messages=[*before, last])))
    await support.turn(None)
    assert [part.content for part in support.sent[-1]][kept - 1 :] == ["Edited."]


@pytest.mark.parametrize("limit", [1, 2, 3, 4])
@awaiting
async def test_a_window_that_leaves_out_an_erased_message_is_no_old_copy(limit):
    ledger, support = await three_turns()
    erase(ledger, "secret-Q", "A1")
    held = await support.store.load("s", scope="alice", limit=limit)
    await support.store.save(await support.agent.run("Q4", conversation=held))
    assert [message.text for message in ledger.resume("s").context()][-3:] == ["A3", "Q4", "A4"]


def elsewhere(work):
    return asyncio.create_task(work, context=Context())


async def recovered(support):
    with pytest.raises(OSError, match="down"):
        await support.turn("secret")
    return await support.store.load("s", scope="alice")


async def displaced(support):
    support.agent.model = MadeUpModel(call_tools=[])
    result = await support.agent.run("secret", conversation=await support.store.load("s"))
    with pytest.raises(OSError, match="down"):
        await elsewhere(Support(support.ledger, OSError("down")).turn("Another"))
    return result.conversation


async def taken_back(support):
    support.agent.model = MadeUpModel(call_tools=[])
    held = (await support.turn("secret")).conversation
    record = await support.store.branch("s", at=2, expected_revision=held.revision)
    return replace(held, revision=record.revision)


async def moved_by_an_edit(support):
    support.agent.model = MadeUpModel(call_tools=[])
    held = (await support.turn("secret")).conversation
    await support.store.save(held := replace(held, messages=held.messages[2:]))
    return held


@pytest.mark.parametrize("use", ["run", "save"])
@pytest.mark.parametrize("holding", [recovered, displaced, taken_back, moved_by_an_edit])
@awaiting
async def test_an_old_copy_is_refused_wherever_its_message_was(holding, use):
    support = Support(ledger := Ledger("memory://"), "A1", [call("lookup")], OSError("down"))
    await support.turn("Q1")
    held = through_json(await holding(support))
    (version,) = (m.version for m in ledger.session("s").history() if m.text == "secret")
    ledger.erase(session_id="s", versions=[version])
    act = support.store.save if use == "save" else lambda c: support.agent.run("Q", conversation=c)
    with pytest.raises(Erased):
        await elsewhere(act(held))
    await elsewhere(Support(ledger, "A2").turn("Q2"))
    assert not times_stored(ledger, "secret")


@awaiting
async def test_an_erasure_reaches_an_edited_fork_whose_parent_was_deleted():
    ledger, support = await three_turns()
    await support.store.fork("s", new_conversation_id="f")
    held = await support.store.load("f")
    await support.store.save(replace(held, messages=held.messages[2:]))
    await support.store.delete("s")
    ledger.erase(session_id="f", versions=[ledger.session("f").context()[0].version])
    assert "secret-Q" not in repr((await support.store.load("f")).messages)
    assert not times_stored(ledger, "secret-Q")


@pytest.mark.parametrize("scope", [None, "alice", "bob"])
@awaiting
async def test_an_erasure_takes_pydantic_ais_own_summary(scope):
    class Summarize(AbstractCapability):
        async def before_run(self, ctx):
            ctx.request_compaction()

        async def compact_history(self, ctx, request):
            part = m.CompactionPart(content="Of secret-Q.")
            messages = [m.ModelRequest([part]), request.messages[-1]]
            return CompactionResult(messages=messages, part=part, handler="ours", kept_from=1)

    ledger, support = await three_turns()
    await in_turn(support, "Q4", capabilities=[Summarize()])
    assert times_stored(ledger, "Of secret-Q.")
    if id := scope and "f":
        await support.store.fork("s", new_conversation_id=id, scope=scope, source_scope="alice")
        await support.store.delete("s")
    live = ledger.session(id or "s").context()
    ledger.erase(session_id=id or "s", versions=[live[2].version])
    await support.store.run(support.agent, "Q5", conversation_id=id or "s", scope=scope or "alice")
    assert not times_stored(ledger, "secret-Q")
    assert [part.content for part in support.sent[-1]][:4] == ["Q1", "A1", "[erased]", "secret-A"]


@pytest.mark.parametrize("compacted", [False, True])
@awaiting
async def test_an_erased_result_keeps_its_own_calls_name(compacted):
    def refund(order: int):
        return "Paid."

    replies = [call("lookup")], "A1", [call("refund")], "A2"
    support = Support(ledger := Ledger("memory://"), *replies, tools=[lookup, refund])
    for prompt in ("Q1", "Q2"):
        await support.turn(prompt)
    ledger.erase(session_id="s", versions=[ledger.session("s").context()[2].version])
    if compacted:
        ledger.session("s").compact(keep_turns=1)
    loaded = await LedgerConversationStore(ledger).load("s")
    results = [p for each in loaded.messages for p in each.parts if p.part_kind == "tool-return"]
    assert [part.tool_name for part in results] == ["lookup", "refund"]


@awaiting
async def test_a_clipped_result_of_a_failed_run_keeps_its_calls_name():
    def fetch(order: int):
        return "page " * 5000

    support = Support(
        ledger := Ledger("memory://"), [call("fetch")], OSError("down"), tools=[fetch]
    )
    with pytest.raises(OSError, match="down"):
        await support.turn("Q1")
    session = ledger.session("s")
    result = session.context()[-1]
    short = Message.tool_result("c1", "page").content
    session._stream.commit(lambda state: state.clip({result.version: short}))
    loaded = await LedgerConversationStore(ledger).load("s")
    assert loaded.messages[-1].parts[0].tool_name == "fetch"
