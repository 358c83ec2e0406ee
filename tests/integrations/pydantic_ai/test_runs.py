import asyncio
from functools import partial
from unittest.mock import patch

import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    ModelHTTPError,
    ModelRetry,
    RunContext,
)
from pydantic_ai import messages as m
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai.models.test import TestModel as MadeUpModel

from support.adapters import awaiting, bytes_on_disk, die, in_another_process, times_stored
from support.pydantic_agents import Support, call, in_turn, lookup
from turnledger import (
    CallUnrecorded,
    Erased,
    InvalidArgument,
    InvalidMessage,
    Ledger,
    Message,
    SessionErased,
    SessionHeld,
    TurnAnswered,
)
from turnledger.integrations.pydantic_ai import LedgerCapability, LedgerConversationStore


def parts_of(request):
    parts = [part for piece in request["input"] for part in piece.get("parts", [piece])]
    return [(part["part_kind"], part.get("content")) for part in parts]


def said(parts):
    return [(part.part_kind, getattr(part, "content", None)) for part in parts]


@awaiting
async def test_turns_with_tools_and_a_restart_are_stored_once_and_replay(database_url, cli):
    sent = []
    for n in (1, 2):
        with Ledger(database_url) as ledger:
            calls = [call("lookup", n), call("lookup", n + 10, "c2")]
            support = Support(ledger, calls, f"answer-{n}")
            result = await support.turn(f"question-{n}", model_settings={"temperature": 0.5})
            sent += support.sent

    with Ledger(database_url) as ledger:
        loaded = await LedgerConversationStore(ledger).load("s")
        assert (loaded.messages, loaded.usage) == (result.all_messages(), result.usage)
        assert [parts_of(ledger.request("s", n)) for n in (1, 2, 3, 4)] == list(map(said, sent))
        assert [call.outcome for call in ledger.calls("s")] == ["replied"] * 4
        for text in ("question-1", "order-1-is-late", '{"order":11}', "answer-2"):
            assert times_stored(ledger, text) == 1
        info = ledger.info("s")
        assert (info.status, info.user, info.messages) == ("active", "alice", 10)
        assert info.tokens == result.usage.total_tokens and not ledger.events(type="erased")
        assert ledger.search("answer", user="alice")
        assert len(ledger.resume("s").render("anthropic")["messages"]) == 8
    shown = cli("show", "s", "--call", 4, store=database_url).json
    assert (shown["instructions"], shown["temperature"]) == ("Be kind.", 0.5)
    assert [tool["name"] for tool in shown["tools"]] == ["lookup"]


def killed_in_refund(url, *, earlier_turns):
    def refund(order: int):
        die()

    async def scenario():
        replies = ["Hello."] * earlier_turns + [[call("refund")]]
        support = Support(Ledger(url), *replies, tools=[refund], lease=0.3)
        for prompt in ["Hi"] * earlier_turns + ["Refund 17"]:
            await support.turn(prompt)

    in_another_process(scenario)


@pytest.mark.parametrize("earlier_turns", [0, 1])
def test_a_run_killed_in_a_tool_is_held_and_the_model_is_told_the_resolution(
    database_url, earlier_turns
):
    killed_in_refund(database_url, earlier_turns=earlier_turns)
    with Ledger(database_url) as ledger:
        with pytest.raises(SessionHeld, match="refund") as held, ledger.session("s").turn(wait=60):
            pass
        assert [(c.name, c.state) for c in held.value.open_calls] == [("refund", "started")]
        held.value.session.resolve("c1")
        support = Support(ledger, "Checking.")
        assert asyncio.run(support.store.load("s", scope="bob")) is None

        result = asyncio.run(support.turn("Well?"))

        *_, prompt, made, unknown, _ = support.sent[0]
        assert (prompt.content, made.tool_name, unknown.tool_name) == ("Refund 17", *["refund"] * 2)
        assert "unknown" in unknown.content
        assert ledger.info("s").messages == 5 + 2 * earlier_turns
        assert asyncio.run(support.store.load("s")).messages == result.all_messages()


def test_a_run_is_refused_on_a_hold_and_a_late_result_reaches_the_model(url):
    killed_in_refund(url, earlier_turns=1)
    with Ledger(url) as ledger:
        support = Support(ledger, "Hello again.", "Good.", wait=60)
        with pytest.raises(SessionHeld):
            asyncio.run(support.turn("Well?"))
        ledger.session("s").resolve("c1")
        asyncio.run(support.turn("Well?"))
        ledger.session("s").resolve("c1", result="refunded")
        asyncio.run(support.turn("And now?"))
        assert "refunded" in support.sent[1][-2].content


@awaiting
async def test_deleting_a_conversation_stops_its_run():
    async def lookup(order: int):
        await support.store.delete("s")

    support = Support(ledger := Ledger("memory://"), [call("lookup")], "Late.", tools=[lookup])
    with pytest.raises(SessionErased):
        await support.turn("Where is it?")
    assert not ledger.exists("s")


def test_deleting_a_conversation_that_was_never_saved_erases_its_run(url):
    killed_in_refund(url, earlier_turns=0)
    with Ledger(url) as ledger:
        for scope, exists in (("bob", True), ("alice", False)):
            asyncio.run(LedgerConversationStore(ledger).delete("s", scope=scope))
            assert ledger.exists("s") == exists


@pytest.mark.parametrize("approved", [True, False])
@awaiting
async def test_a_call_awaiting_approval_shows_as_waiting(approved):
    def refund(ctx: RunContext, order: int):
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        statuses.append(ledger.session("s").open_calls[0].state)

    ledger, statuses = Ledger("memory://"), []
    calls = [call("lookup"), call("refund", id="c2")]
    paused = await Support(ledger, calls, tools=[lookup, refund]).turn("Refund 17")
    assert ledger.info("s").status == "waiting"

    support = Support(ledger, "Settled.", tools=[lookup, refund])
    assert (await support.store.load("s")).deferred_tool_requests == paused.output
    results = paused.output.build_results(approvals={"c2": approved})
    await support.turn(None, deferred_tool_results=results)

    assert (ledger.info("s").status, ledger.info("s").messages) == ("active", 5)
    assert statuses == ["started"] * approved
    ended = [event.type for event in ledger.events(type=["call_decided", "wait_ended"])]
    assert ended == ["call_decided" if approved else "wait_ended"]
    answer = ledger.session("s").context()[-2]
    assert (answer.result.outcome, answer.misfit) == (None if approved else "denied", None)


@awaiting
async def test_saving_again_does_not_turn_a_call_that_may_have_run_into_one_that_waits():
    def refund(ctx: RunContext, order: int):
        raise OSError if ctx.tool_call_approved else ApprovalRequired

    support = Support(ledger := Ledger("memory://"), [call("refund")], tools=[refund])
    results = (await support.turn("Refund 17")).output.build_results(approve_all=True)
    with pytest.raises(OSError):
        await support.turn(None, deferred_tool_results=results)
    await support.store.save(await support.store.load("s"))
    assert ledger.info("s").status == "held"


@awaiting
async def test_retries_output_tools_and_trimmed_histories_store_each_message_once():
    def lookup(order: int):
        raise ModelRetry("no-such-order")

    ledger = Ledger("memory://")
    final = [m.ToolCallPart("final_result", {"response": 7}, "c9")]
    trim = ProcessHistory(lambda messages: messages[-3:])
    replies = [[call("lookup")], "not a number", final] * 3
    support = Support(ledger, *replies, tools=[lookup], capabilities=[trim], output_type=int)
    for n in range(3):
        await support.turn(f"question-{n}")

    session = ledger.resume("s")
    assert session.history() == session.context() and not session.unknown_calls
    assert times_stored(ledger, "no-such-order") == 3
    assert parts_of(ledger.request("s", 9))[-2] == said(support.sent[8])[-2]


@awaiting
async def test_a_streamed_run_is_recorded():
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    agent = Agent(MadeUpModel(), tools=[lookup], capabilities=[LedgerCapability(store)])
    async with agent.run_stream("Hi", conversation=Conversation(conversation_id="s")) as stream:
        await stream.get_output()
    await store.save(Conversation(messages=stream.all_messages(), conversation_id="s"))
    assert [call.outcome for call in ledger.calls("s")] == ["replied"] * 2
    assert (len(ledger.session("s").context()), len(ledger.events(type="call_started"))) == (4, 1)


@awaiting
async def test_a_failed_call_is_listed_and_its_unsaved_prompt_gives_way():
    support = Support(ledger := Ledger("memory://"), ModelHTTPError(429, "m"), "Hello.")
    with pytest.raises(ModelHTTPError):
        await support.turn("Hi")
    await support.turn("Hi")
    failed, replied = ledger.calls("s")
    assert (failed.failure.kind, replied.outcome) == ("rate_limit", "replied")
    assert [message.text for message in ledger.resume("s").context()] == ["Hi", "Hello."]


@awaiting
async def test_a_run_cannot_write_into_another_scopes_conversation():
    await (support := Support(ledger := Ledger("memory://"), "Hello.")).turn("Hi")
    version = ledger.session("s").version
    with pytest.raises(ConversationConflict):
        await support.turn("Let me in", scope="bob")
    assert ledger.session("s").version == version


@pytest.mark.parametrize(("prompt", "reply"), [("Hi \ud800", "Wait"), ("Hi", "Wait \ud800")])
@awaiting
async def test_a_message_with_a_lone_surrogate_is_stored_once(on_disk, prompt, reply):
    support = Support(on_disk, [m.TextPart(reply), call("lookup")], "Late.")
    await support.turn(prompt)
    said = [event.data.message.text for event in on_disk.events(type="appended")]
    assert said[:2] == [text.replace("\ud800", "\ufffd") for text in (prompt, reply)]
    assert len(said) == 4


@awaiting
async def test_a_call_whose_id_has_a_lone_surrogate_starts_waits_and_is_erased(on_disk, path):
    states = []

    def refund(card: str):
        states.extend(call.state for call in on_disk.session("s").open_calls)
        raise ApprovalRequired

    reply = [m.ToolCallPart("refund", {"card": "swordfish"}, "c\ud800")]
    await Support(on_disk, reply, tools=[refund]).turn("Refund me")
    session = on_disk.session("s")
    assert states + [call.state for call in session.open_calls] == ["started", "waiting"]
    on_disk.erase(session_id="s", versions=[session.history()[1].version])
    assert b"swordfish" not in bytes_on_disk(path)


@awaiting
async def test_a_key_that_pydantic_cannot_write_is_refused_with_the_cause(on_disk):
    reply = m.ModelResponse([m.ToolCallPart("f", {"k": {"a\ud800": 1}}, "c")])
    store = LedgerConversationStore(on_disk)
    with pytest.raises(InvalidMessage, match="key that has a lone surrogate"):
        await store.save(Conversation(conversation_id="s", messages=[reply]))
    assert await store.load("s") is None
    assert (await Support(on_disk, "Hello").turn("Hi", scope=None)).output == "Hello"


@awaiting
async def test_a_scope_first_named_at_the_save_finds_no_text_stored_before_it(on_disk, path):
    support = Support(on_disk, [call("lookup")], "Late.")
    result = await support.agent.run("4111-1111", conversation=Conversation(conversation_id="s"))
    recorded = list(on_disk.events(session_id="s"))
    assert on_disk.events(type="call_started") and not times_stored(on_disk, "4111-1111")

    await support.store.save(result, scope="alice")

    assert list(on_disk.events(session_id="s"))[: len(recorded)] == recorded
    assert (on_disk.info("s").user, len(on_disk.session("s").context())) == ("alice", 4)
    assert [call.state for call in on_disk.tool_calls()] == ["succeeded"]
    hers = LedgerConversationStore(on_disk.for_user("alice"))
    assert len((await hers.fork("s", at=1, new_conversation_id="t")).messages) == 1
    on_disk.erase(user="alice")
    assert b"4111-1111" not in bytes_on_disk(path) and not on_disk.sessions()


@awaiting
async def test_the_log_grows_by_the_same_amount_each_turn():
    ledger, sizes = Ledger("memory://"), []
    support = Support(ledger, *[[call("lookup")], "Late."] * 10)
    for _ in range(10):
        await support.turn("again")
        sizes.append(sum(map(len, ledger.export(session_id="s"))))
    assert sizes[-1] - sizes[-2] < 1.05 * (sizes[2] - sizes[1])


@pytest.mark.parametrize("same_conversation", [False, True])
@awaiting
async def test_an_agent_run_by_a_tool_has_the_same_owner_and_repeats_nothing(same_conversation):
    async def delegate(ctx: RunContext, order: int):
        inner = Support(ledger, [call("lookup", id="c2")], "inner-answer").agent
        await inner.run("inner-question", conversation_id="s" if same_conversation else None)

    ledger = Ledger("memory://")
    await Support(ledger, [call("delegate")], "Done.", tools=[delegate]).turn("outer-question")

    assert {info.user for info in ledger.sessions()} == {"alice"}
    assert times_stored(ledger, "outer-question") == 1
    assert times_stored(ledger, "inner-question") == (not same_conversation)
    assert (len(ledger.resume("s").context()), ledger.resume("s").unknown_calls) == (4, [])


@awaiting
async def test_deleting_its_parent_leaves_a_forks_started_call_held():
    def refund(ctx: RunContext, order: int):
        raise OSError if ctx.tool_call_approved else ApprovalRequired

    support = Support(ledger := Ledger("memory://"), [call("refund")], tools=[refund])
    results = (await support.turn("Refund 17")).output.build_results(approve_all=True)
    fork = await support.store.fork("s", new_conversation_id="t")
    with pytest.raises(OSError):
        await support.agent.run(conversation=fork, deferred_tool_results=results)

    await support.store.delete("s")

    assert [(c.name, c.state) for c in ledger.session("t").open_calls] == [("refund", "started")]


@awaiting
async def test_a_run_claims_a_conversation_with_no_user_but_not_another_programs():
    support = Support(ledger := Ledger("memory://"), "Hello.", "Again.")
    ledger.create("s", history=[Message.user("Not Pydantic AI's")])
    with pytest.raises(ConversationConflict):
        await support.turn("Hi", scope="bob")
    assert ledger.info("s").user is None

    ledger.erase(session_id="s")
    await support.agent.run("Hi", conversation=Conversation(conversation_id="s"))
    await support.store.load("s", scope="bob")
    await support.agent.run("4111-1111", conversation=Conversation(conversation_id="s"))
    ledger.erase(user="bob")
    assert not times_stored(ledger, "4111-1111")


@awaiting
async def test_a_run_stops_when_its_id_has_gone_to_another_user():
    def lookup(order: int):
        ledger.erase(user="alice")
        ledger.create("s", user="bob")

    support = Support(ledger := Ledger("memory://"), [call("lookup")], "Late.", tools=[lookup])
    with pytest.raises(SessionErased):
        await support.turn("Where is it?")
    assert ledger.session("s").version == 1


@awaiting
async def test_a_conversation_that_was_loaded_before_a_failed_runs_tool_is_refused():
    support = Support(Ledger("memory://"), "Hello.", [call("lookup")], OSError(), "Late.")
    await support.turn("Hi")
    loaded = await support.store.load("s", scope="alice")
    with pytest.raises(OSError):
        await support.agent.run("Where is it?", conversation=loaded)
    with pytest.raises(ConversationConflict, match="A tool has run"):
        await support.agent.run("Where is it?", conversation=loaded)
    assert len(support.sent) == 3


@pytest.mark.parametrize("one_step", [True, False])
@awaiting
async def test_a_tool_that_ran_in_a_failed_run_is_shown_to_the_next_and_recorded_once(one_step):
    support = Support(ledger := Ledger("memory://"), [call("lookup")], OSError(), "Late.")
    turn = partial(in_turn, support) if one_step else support.turn
    with pytest.raises(OSError):
        await turn("Where is it?")
    result = await turn("Well?")
    assert "order-17-is-late" in repr(support.sent[2]) and len(ledger.calls("s")) == 3
    assert (await support.store.load("s")).messages == result.all_messages()
    assert times_stored(ledger, "order-17-is-late") == 1


@pytest.mark.parametrize("scope", [None, "alice"])
@awaiting
async def test_the_tools_of_a_first_run_that_failed_with_no_owner_are_shown_to_the_next(scope):
    calls = [[call("lookup"), call("lookup", 18, "c2")], [call("lookup", 19)]]
    support = Support(ledger := Ledger("memory://"), *calls, OSError(), "Late.")
    with pytest.raises(OSError):
        await support.agent.run("4111-1111", conversation=Conversation(conversation_id="s"))
    assert not times_stored(ledger, "4111-1111") and not times_stored(ledger, "is-late")

    result = await support.turn("Well?", scope=scope)
    told = [part for part in support.sent[3] if part.part_kind == "tool-return"]
    assert sorted(part.tool_call_id for part in told) == ["c1", "c1", "c2"]
    assert all(part.tool_name == "lookup" and "This call ran" in part.content for part in told)
    assert (await support.store.load("s")).messages == result.all_messages()
    assert (ledger.info("s").status, len(ledger.tool_calls())) == ("active", 3)


@awaiting
async def test_a_retry_saves_the_reply_of_a_run_that_died_before_its_save():
    support = Support(ledger := Ledger("memory://"), "Hello.")
    with patch.object(support.store, "_save", side_effect=OSError), pytest.raises(OSError):
        await in_turn(support, "Hi", key="k")
    with pytest.raises(TurnAnswered) as answered:
        await in_turn(support, "Hi", key="k")
    assert [reply.text for reply in answered.value.replies] == ["Hello."]
    assert len((await support.store.load("s")).messages) == len(ledger.session("s").context()) == 2


@awaiting
async def test_an_approved_call_that_starts_and_fails_while_a_run_waits_holds_that_run():
    def refund(ctx: RunContext, order: int):
        raise AssertionError if ctx.tool_call_approved else ApprovalRequired

    support = Support(ledger := Ledger("memory://"), [call("refund")], tools=[refund], wait=60)
    await in_turn(support, "Refund 17")
    (first := ledger.session("s")).decide("c1", approved=True)
    with first.turn():
        waiting = asyncio.create_task(in_turn(support, None))
        await asyncio.sleep(0.2)
        first.start_call("c1")
    with pytest.raises(SessionHeld):
        await waiting


@awaiting
async def test_a_streamed_turn_is_saved_as_its_block_ends():
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    agent = Agent(MadeUpModel(), tools=[lookup])
    async with store.turn("s", scope="alice") as turn, agent.run_stream("Hi", **turn) as stream:
        await stream.get_output()
        assert ledger.session("s").status == "running"
    assert (await store.load("s")).messages == stream.all_messages()
    assert (ledger.info("s").status, ledger.info("s").messages) == ("active", 4)
    with pytest.raises(InvalidArgument, match="Pass them on"):
        async with store.turn("s", scope="alice"):
            await agent.run("Hi")


@pytest.mark.parametrize("one_step", [True, False])
@awaiting
async def test_a_call_left_to_the_host_holds_nothing_for_the_run_that_answers_it(one_step):
    def refund(order: int):
        raise CallDeferred

    support = Support(ledger := Ledger("memory://"), [call("refund")], "Done.", tools=[refund])
    turn = partial(in_turn, support) if one_step else support.turn
    results = (await turn("Refund 17")).output.build_results(calls={"c1": "Paid outside."})
    with pytest.raises(SessionHeld):
        await in_turn(support, "Well?")
    await turn(None, deferred_tool_results=results)
    assert [m.text for m in ledger.resume("s").context()][2:] == ["Paid outside.", "Done."]


@awaiting
async def test_a_denial_made_after_the_load_stands_over_the_hosts_approval():
    def refund(ctx: RunContext, order: int):
        raise AssertionError if ctx.tool_call_approved else ApprovalRequired

    support = Support(ledger := Ledger("memory://"), [call("refund")], "No.", tools=[refund])
    results = (await support.turn("Refund 17")).output.build_results(approve_all=True)
    loaded = await support.store.load("s", scope="alice")
    ledger.session("s").decide("c1", approved=False, reason="fraud")
    result = await support.agent.run(conversation=loaded, deferred_tool_results=results)
    await support.store.save(result)
    assert "fraud" in support.sent[1][-1].content
    assert [m.result.outcome for m in ledger.resume("s").context() if m.result] == ["denied"]


@pytest.mark.parametrize("meanwhile", ["a turn", "an erasure", "a whole erasure"])
@awaiting
async def test_a_conversation_that_changed_after_its_load_is_refused_before_the_model(meanwhile):
    await (support := Support(ledger := Ledger("memory://"), "Noted.", "Hi.")).turn("4111-1111")
    loaded = await support.store.load("s", scope="alice")
    if meanwhile == "a turn":
        await asyncio.create_task(Support(ledger, "Hello.").turn("Another"))
    else:
        card = {"versions": [ledger.session("s").context()[0].version]}
        ledger.erase(session_id="s", **(card if meanwhile == "an erasure" else {}))
    with pytest.raises(Erased if meanwhile == "an erasure" else ConversationConflict):
        await support.agent.run("Well?", conversation=loaded)
    assert (len(support.sent), times_stored(ledger, "4111-1111")) == (1, meanwhile == "a turn")


@pytest.mark.parametrize("loaded_again", [False, True])
@awaiting
async def test_a_save_does_not_store_again_what_was_erased_after_its_run(loaded_again):
    support = Support(ledger := Ledger("memory://"), "Noted.")
    await support.store.load("s", scope="alice")
    result = await support.agent.run("4111-1111", conversation=Conversation(conversation_id="s"))
    ledger.erase(session_id="s", versions=[ledger.session("s").context()[0].version])
    if loaded_again:
        await support.store.load("s", scope="alice")
    with pytest.raises(Erased):
        await support.store.save(result)
    assert not times_stored(ledger, "4111-1111")


@pytest.mark.parametrize("one_step", [True, False])
@awaiting
async def test_a_call_with_an_empty_id_is_answered(one_step):
    support = Support(ledger := Ledger("memory://"), [call("lookup", id="")], "Late.")
    await (in_turn(support, "Hi") if one_step else support.turn("Hi", scope=None))
    assert (ledger.info("s").status, ledger.session("s").unknown_calls) == ("active", [])


@awaiting
async def test_a_bare_store_is_silent_about_output_tools_and_what_the_host_accepts():
    ledger = Ledger("memory://")
    answering, calling = Agent(MadeUpModel(), output_type=int), Agent(MadeUpModel(), tools=[lookup])
    await LedgerConversationStore(ledger).save(await answering.run("Hi"))
    await LedgerConversationStore(ledger, accept_unrecorded_calls=True).save(
        await calling.run("Hi")
    )
    with pytest.raises(CallUnrecorded, match=r"store\.run"):
        await LedgerConversationStore(ledger).save(await calling.run("Hi"))
    assert len(ledger.sessions()) == 3
