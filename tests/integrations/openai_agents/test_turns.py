"""What the SDK adds to the cases that every adapter passes."""

import asyncio
import json
import pickle
from contextlib import nullcontext, suppress
from itertools import chain, count
from types import SimpleNamespace

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    RunHooks,
    Runner,
    RunState,
    ShellTool,
    SQLiteSession,
    UserError,
    function_tool,
    handoff,
    output_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.extensions.memory.encrypt_session import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from cryptography.fernet import InvalidToken
from openai.types.responses import ResponseFunctionShellToolCall, ResponseInputItem
from pydantic import TypeAdapter

from support.adapters import awaiting, times_stored
from turnledger import (
    CallConflict,
    CallUnrecorded,
    Erased,
    InvalidArgument,
    Ledger,
    Message,
    SessionBusy,
    SessionErased,
    SessionHeld,
    TurnAnswered,
)
from turnledger.integrations.openai_agents import LedgerRunner, LedgerSession


def call(name, id="c1"):
    return function_call(name, {"order": 4111}, call_id=id)


def say(text):
    return [assistant_message(text, item_id=f"m-{text}")]


def agent(*steps, **options):
    return Agent("support", model=ScriptedModel(steps), **options)


def tool(name, ran, then=lambda: None, **options):
    def work(order: int) -> str:
        ran.append(name)
        then()
        return f"{name}-done"

    return function_tool(work, name_override=name, **options)


def crash():
    raise OSError


def with_hooks(agent, input, *, session):
    return Runner.run(agent, input, session=session, hooks=session.hooks)


def plain(session):
    return session


def encrypted(session):
    return EncryptedSession("s", session, "a key")


def compacting(session, keeps_prompts=False, keeps_last=0, **options):
    async def compact(**request):
        kept = [i for i in request["input"] if i.get("role") == "user"] if keeps_prompts else []
        last = [i | {"status": None} for i in request["input"][-keeps_last:] if keeps_last]
        summary = {"role": "assistant", "content": next(summaries)}
        return SimpleNamespace(output=[*kept, summary, *last])

    summaries = chain(["They talked."], (f"They talked {n} times." for n in count(2)))

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    return OpenAIResponsesCompactionSession("s", session, client=client, **options)


WRAPS = [plain, encrypted, compacting, lambda session: encrypted(compacting(session))]


async def approving(support, paused):
    state = await RunState.from_string(support, paused.to_state().to_string())
    for item in state.get_interruptions():
        state.approve(item)
    return state


@pytest.fixture
def ledger():
    return Ledger("memory://")


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("hooked", [False, True])
@awaiting
async def test_under_each_wrapper_a_turn_is_whole_and_a_hold_stops_the_next(ledger, wrap, hooked):
    async def run(*steps):
        inner = LedgerSession("s", ledger)
        runner, hooks = (Runner, inner.hooks) if hooked else (LedgerRunner, None)
        await runner.run(agent(*steps, tools=tools), "Go", session=wrap(inner), hooks=hooks)

    ran = []
    tools = [tool("lookup", ran), tool("refund", ran, crash, failure_error_function=None)]
    await run([call("lookup")], [call("lookup", "c2")], say("Late."))
    assert len(await wrap(LedgerSession("s", ledger)).get_items()) == 6
    assert len(ledger.resume("s").context()) == 6 and not ledger.resume("s").unknown_calls
    with pytest.raises(UserError):
        await run([call("refund", "c3")])
    with pytest.raises(SessionHeld):
        await run([call("refund", "c4")])
    assert ran == ["lookup", "lookup", "refund"]
    assert bool(times_stored(ledger, '"order":4111')) == (wrap in (plain, compacting))


@awaiting
async def test_an_encrypted_session_is_told_a_resolution_and_keeps_a_denial(ledger):
    session, ran = encrypted(LedgerSession("s", ledger)), []
    refund = tool("refund", ran, crash, failure_error_function=None)
    with pytest.raises(UserError):
        await LedgerRunner.run(agent([call("refund")], tools=[refund]), "Go", session=session)
    ledger.session("s").resolve("c1", result="The bank paid.")

    support = agent(
        [call("wire", "c2")], say("No."), tools=[tool("wire", ran, needs_approval=True)]
    )
    paused = await LedgerRunner.run(support, "Well?", session=session)
    assert "The bank paid." in repr(support.model.calls[0].input)
    ledger.session("s").decide("c2", approved=False, reason="fraud")
    await LedgerRunner.run(support, await approving(support, paused), session=session)

    assert ran == ["refund"] and "fraud" in repr(support.model.calls[1].input)
    assert len(await session.get_items()) == len(ledger.resume("s").context()) == 7
    assert not times_stored(ledger, '"order":4111')


@awaiting
async def test_with_hooks_alone_a_run_that_is_overtaken_stores_no_answer(ledger):
    async def overtaken(_):
        await with_hooks(agent(say("Answer to B")), "B", session=LedgerSession("s", ledger))
        return say("Answer to A")

    with pytest.raises(SessionBusy):
        await with_hooks(
            agent(ModelStep.respond(overtaken)), "A", session=LedgerSession("s", ledger)
        )
    assert [m.text for m in ledger.resume("s").context()] == ["A", "B", "Answer to B"]


@awaiting
async def test_with_hooks_alone_a_denied_call_stops_the_run_and_a_waiting_one_holds_it(ledger):
    session, ran = LedgerSession("s", ledger), []
    support = agent([call("refund")], tools=[tool("refund", ran, needs_approval=True)])
    paused = await with_hooks(support, "Go", session=session)
    with pytest.raises(SessionHeld):
        await with_hooks(support, "Hello?", session=session)
    ledger.session("s").decide("c1", approved=False)
    with pytest.raises(CallConflict, match="denied") as refusal:
        await with_hooks(support, await approving(support, paused), session=session)
    assert ran == [] and type(pickle.loads(pickle.dumps(refusal.value))) is CallConflict


@awaiting
async def test_with_hooks_alone_an_erased_session_is_not_made_again(ledger):
    forget = tool("forget", [], lambda: ledger.erase(session_id="s"))
    support = agent([call("forget")], say("Done."), tools=[forget])
    with pytest.raises(SessionErased):
        await with_hooks(support, "Forget me", session=LedgerSession("s", ledger))
    assert not ledger.exists("s")


@pytest.mark.parametrize(("whole", "approved"), [(True, True), (False, True), (False, False)])
@awaiting
async def test_a_paused_state_does_not_bring_erased_text_back(ledger, whole, approved):
    session, ran = LedgerSession("s", ledger), []
    support = agent(
        [call("refund")], say("Done."), tools=[tool("refund", ran, needs_approval=True)]
    )
    state = await approving(support, await LedgerRunner.run(support, "card-1234", session=session))
    ledger.session("s").decide("c1", approved=approved)
    card = {"versions": [ledger.session("s").context()[0].version]}
    ledger.erase(session_id="s", **({} if whole else card))
    with pytest.raises(CallConflict if whole else Erased):
        await LedgerRunner.run(support, state, session=session)
    assert (ran, times_stored(ledger, "card-1234"), len(support.model.calls)) == ([], 0, 1)
    if approved and not whole:
        ledger.session("s").resolve("c1", result="It was not run.")
    assert (await LedgerRunner.run(support, "Well?", session=session)).final_output == "Done."
    assert "card-1234" not in repr(support.model.calls[-1].input)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("during_the_pause", [True, False])
@awaiting
async def test_a_forks_paused_state_heeds_an_erasure_in_its_parent(
    database_url, during_the_pause, whole
):
    def erase_the_card():
        ledger.erase(session_id="s", **({} if whole else {"versions": [card.version]}))

    with Ledger(database_url) as ledger:
        ran, fork = [], LedgerSession("f", ledger)
        tools = [tool("refund", ran, needs_approval=True)]
        support = agent(say("Ok."), [call("refund")], say("Done."), tools=tools)
        await LedgerRunner.run(support, "card-1234", session=LedgerSession("s", ledger))
        card = ledger.session("s").fork("f").context()[0]
        if not during_the_pause:
            erase_the_card()
        state = await approving(support, await LedgerRunner.run(support, "Go", session=fork))
        if during_the_pause:
            erase_the_card()
        with pytest.raises(Erased) if during_the_pause else nullcontext():
            await LedgerRunner.run(support, state, session=fork)
        assert ran == ([] if during_the_pause else ["refund"])


@awaiting
async def test_a_state_that_paused_after_an_erasure_goes_on(ledger):
    session, ran = LedgerSession("s", ledger), []
    tools = [tool("refund", ran, needs_approval=True)]
    support = agent(say("Ok."), [call("refund")], say("Done."), tools=tools)
    await LedgerRunner.run(support, "card-1234", session=session)
    ledger.erase(session_id="s", versions=[ledger.session("s").context()[0].version])
    state = await approving(support, await LedgerRunner.run(support, "Go", session=session))
    await LedgerRunner.run(support, state, session=session)
    assert ran == ["refund"]


@pytest.mark.parametrize("approved", [True, False])
@awaiting
async def test_a_pause_that_the_sdk_withholds_waits_and_takes_the_ledgers_decision(
    ledger, approved
):
    @output_guardrail
    def passes(context, agent, output):
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

    session, ran = LedgerSession("s", ledger), []
    tools = [tool("lookup", ran), tool("refund", ran, needs_approval=True)]
    steps = [call("lookup", "c0"), call("refund")], say("Done.")
    guarded = {"output_guardrails": [passes], "tool_use_behavior": {"stop_at_tool_names": ["x"]}}
    support = agent(*steps, tools=tools, **guarded)
    paused = await LedgerRunner.run(support, "Go", session=session)
    assert ledger.info("s").status == "waiting"
    ledger.session("s").decide("c1", approved=approved)
    await LedgerRunner.run(support, paused.to_state(), session=session)

    assert ran == ["lookup", "refund"][: 1 + approved] and len(await session.get_items()) == 6
    assert (ledger.info("s").status, ledger.info("s").tool_calls) == ("active", 2)


@pytest.mark.parametrize("approved", [True, False])
@awaiting
async def test_a_decision_on_an_agent_run_as_a_tool_reaches_its_own_call(ledger, approved):
    session, states = LedgerSession("s", ledger), []
    note = lambda: states.extend(call.state for call in ledger.session("s").open_calls)  # noqa: E731
    refund = tool("refund", [], note, needs_approval=True)
    inner = agent([call("refund", "c2")], say("Over."), tools=[refund]).as_tool("billing", "Pays.")
    outer = agent(
        [function_call("billing", {"input": "x"}, call_id="c1")], say("Done."), tools=[inner]
    )
    paused = await LedgerRunner.run(outer, "Help", session=session)
    ledger.session("s").decide("c1", approved=approved)
    await LedgerRunner.run(outer, paused.to_state(), session=session)
    assert states == ["started"] * approved
    assert (ledger.info("s").status, ledger.info("s").messages) == ("active", 4)


@awaiting
async def test_calls_that_a_handoff_filters_out_hold_nothing(ledger):
    billing = Agent("billing", model=ScriptedModel([say("Billing.")]))
    step = [call("lookup"), function_call("transfer_to_billing", {}, call_id="h1")]
    handoffs = [handoff(billing, input_filter=remove_all_tools)]
    support = agent(step, tools=[tool("lookup", [])], handoffs=handoffs)
    await LedgerRunner.run(support, "Help", session=LedgerSession("s", ledger))
    assert (ledger.info("s").status, ledger.session("s").unknown_calls) == ("active", [])


@awaiting
async def test_each_call_of_a_built_in_tool_starts_before_it_runs(ledger):
    def execute(request):
        seen.append([call.state for call in ledger.session("s").open_calls])
        return "done"

    made = {"type": "shell_call", "status": "completed", "action": {"commands": ["ls"]}}
    calls = [ResponseFunctionShellToolCall(id=id, call_id=id, **made) for id in "ab"]
    seen, support = [], agent(calls, say("Done."), tools=[ShellTool(executor=execute)])
    await LedgerRunner.run(support, "Go", session=LedgerSession("s", ledger))
    assert seen == [["started", "requested"], ["started", "started"]]


@pytest.mark.parametrize(
    "made",
    [
        {"type": "function_call", "name": "refund", "arguments": "{}"},
        {"type": "custom_tool_call", "name": "sql", "input": "DELETE"},
        {"type": "shell_call", "action": {"commands": ["./refund"]}},
        {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
        {"type": "computer_call", "action": {"type": "wait"}},
    ],
    ids=lambda made: made["type"],
)
@awaiting
async def test_a_resolution_is_an_item_of_its_calls_own_family(ledger, made):
    await (session := LedgerSession("s", ledger)).add_items([made | {"call_id": "c1"}])
    ledger.session("s").resolve("c1", result="It was paid.")
    _, *answer = await session.get_items()
    assert answer[0]["type"] == f"{made['type']}_output" and "It was paid." in json.dumps(answer)
    assert TypeAdapter(ResponseInputItem).validate_python(answer[0]).type == answer[0]["type"]


@awaiting
async def test_input_that_answers_an_open_call_is_not_held_by_it(ledger):
    session = LedgerSession("s", ledger)
    await session.add_items([call("refund").model_dump(exclude_unset=True)])
    output = {"type": "function_call_output", "call_id": "c1", "output": "Paid."}
    await LedgerRunner.run(agent(say("Done.")), [output], session=session)
    assert [m.text for m in ledger.resume("s").context()][1:] == ["Paid.", "Done."]


@pytest.mark.parametrize("wrap", WRAPS)
@awaiting
async def test_a_bare_session_refuses_a_tool_but_not_a_handoff_or_a_given_history(ledger, wrap):
    billing = Agent("billing", model=ScriptedModel([say("Billing.")]))
    support = agent([function_call("transfer_to_billing", {}, call_id="h1")], handoffs=[billing])
    output = {"type": "function_call_output", "call_id": "c1", "output": "Paid."}
    history = [call("refund").model_dump(exclude_unset=True), output]
    await Runner.run(support, history, session=(session := wrap(LedgerSession("s", ledger))))
    await session.add_items(history)
    with pytest.raises(CallUnrecorded, match=r"LedgerRunner\.run"):
        await Runner.run(agent([call("f", "c2")], tools=[tool("f", [])]), "Go", session=session)
    assert (await session.get_items())[-1]["output"] == "f-done"


@pytest.mark.parametrize("wrap", WRAPS)
@awaiting
async def test_a_bare_session_that_is_erased_during_a_run_is_not_made_again(ledger, wrap):
    def forget(_):
        ledger.erase(session_id="s")
        return say("Your card is 4111.")

    session = wrap(LedgerSession("s", ledger))
    with pytest.raises(SessionErased):
        await Runner.run(agent(ModelStep.respond(forget)), "My card is 4111.", session=session)
    assert not ledger.exists("s")


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("approved", [True, False])
@awaiting
async def test_a_bare_session_refuses_an_approved_call_but_not_a_rejection(ledger, wrap, approved):
    session, tools = wrap(LedgerSession("s", ledger)), [tool("refund", [], needs_approval=True)]
    support = agent([call("refund")], say("Done."), tools=tools)
    state = (await Runner.run(support, "Go", session=session)).to_state()
    (state.approve if approved else state.reject)(*state.get_interruptions())
    with pytest.raises(CallUnrecorded) if approved else nullcontext():
        await Runner.run(support, state, session=session)


@pytest.mark.parametrize("wrap", [plain, compacting])
@awaiting
async def test_a_wrong_key_pops_nothing(ledger, wrap):
    session = encrypted(inner := wrap(LedgerSession("s", ledger)))
    await session.add_items(items := [{"role": "user", "content": text} for text in "ab"])
    with pytest.raises(InvalidToken):
        await EncryptedSession("s", inner, "another key").pop_item()
    assert [*await session.get_items(), await session.pop_item()] == [*items, items[1]]


@awaiting
async def test_under_the_sdks_compaction_a_limit_strands_no_result(ledger):
    sent, settings = [], {"session_settings": {"limit": 2}}
    for store in (theirs := SQLiteSession("s", **settings), LedgerSession("s", ledger, **settings)):
        output = {"type": "function_call_output", "call_id": "c1", "output": "Paid."}
        made = call("refund").model_dump(exclude_unset=True)
        await store.add_items([made, output, {"role": "assistant", "content": "Paid."}])
        await Runner.run(support := agent(say("Ok.")), "Thanks", session=compacting(store))
        sent.append(support.model.calls[0].input)
    theirs.close()
    assert sent[0] == sent[1] and len(sent[1]) == 2


@pytest.mark.parametrize("runner", [LedgerRunner, Runner])
@pytest.mark.parametrize("in_a_run", [True, False])
@awaiting
async def test_the_sdks_compaction_is_one_commit_and_clears_nothing(ledger, in_a_run, runner):
    due = {"should_trigger_compaction": lambda _: in_a_run, "compaction_mode": "input"}
    session = compacting(LedgerSession("s", ledger), **due)
    await runner.run(agent(ModelStep(say("Ok."), response_id="r1")), "pool", session=session)
    if not in_a_run:
        await session.run_compaction({"force": True})
    assert [m.text for m in ledger.resume("s").context()] == ["They talked."]
    assert ledger.search("pool") and not ledger.events(type="retracted")[0].ends_commit


@pytest.mark.parametrize("runner", [LedgerRunner, Runner])
@pytest.mark.parametrize("keeps_prompts", [True, False])
@pytest.mark.parametrize("secret", ["Q1", "A1", "A2"])
@awaiting
async def test_an_erasure_takes_the_sdks_summaries_and_leaves_the_rest(
    ledger, secret, keeps_prompts, runner
):
    due = {"should_trigger_compaction": lambda _: True, "compaction_mode": "input"}
    session = compacting(LedgerSession("s", ledger), keeps_prompts, **due)
    support = agent(*(ModelStep(say(f"A{n}"), response_id=f"r{n}") for n in (1, 2, 3)))
    for prompt in ("Q1", "Q2"):
        await runner.run(support, prompt, session=session)
    (version,) = (m.version for m in ledger.session("s").history() if m.text == secret)
    ledger.erase(session_id="s", versions=[version])
    await runner.run(support, "Q3", session=LedgerSession("s", ledger))
    texts = ["[erased]" if t == secret else t for t in ("Q1", "A1", "Q2", "A2", "Q3", "A3")]
    assert [message.text for message in ledger.resume("s").context()] == texts
    assert len(support.model.calls[-1].input) == len(texts) - 1


@pytest.mark.parametrize("runner", [LedgerRunner, Runner])
@awaiting
async def test_what_the_sdks_erased_summaries_stood_for_is_not_sent_whole(ledger, runner):
    due = {"should_trigger_compaction": lambda _: True, "compaction_mode": "input"}
    session = compacting(LedgerSession("s", ledger, keep_turns=1), **due)
    support = agent(*(ModelStep(say(f"A{n}"), response_id=f"r{n}") for n in range(7)))
    for number in range(6):
        await runner.run(support, f"question-{number}", session=session)
    ledger.erase(session_id="s", versions=[ledger.session("s").history()[0].version])
    await runner.run(support, "Well?", session=session)
    summary, *rest = support.model.calls[-1].input
    assert "question-1" in summary["content"] and "question-0" not in summary["content"]
    assert len(rest) == 3


async def compacted_twice(ledger, **options):
    due = {"should_trigger_compaction": lambda _: True, "compaction_mode": "input"}
    session = compacting(LedgerSession("s", ledger), **due, **options)
    replies = say("A1"), [call("lookup")], say("A2")
    steps = (ModelStep(items, response_id=f"r{n}") for n, items in enumerate(replies))
    support = agent(*steps, tools=[tool("lookup", [])])
    for prompt in ("Q1", "Q2"):
        await LedgerRunner.run(support, prompt, session=session)
    return session


def erase(ledger, text):
    last = [m.version for m in ledger.session("s").history() if m.text == text][-1:]
    ledger.erase(session_id="s", versions=last)


@pytest.mark.parametrize("secret", ["Q1", "A1", "A2"])
@awaiting
async def test_items_that_a_compaction_respells_keep_their_order_and_their_erasure(ledger, secret):
    await compacted_twice(ledger, keeps_last=3)
    erase(ledger, secret)
    items = await LedgerSession("s", ledger).get_items()
    assert [item.get("role") or item["type"] for item in items] == [
        *("user", "assistant", "user", "function_call", "function_call_output", "assistant")
    ]
    assert repr(secret) not in repr(items) and not times_stored(ledger, repr(secret))
    assert len(list(ledger.tool_calls())) == 1


@awaiting
async def test_a_compaction_of_the_wrappers_cache_stores_no_erased_text(ledger):
    session = await compacted_twice(ledger, keeps_prompts=True)
    await session.run_compaction({"force": True})
    erase(ledger, "Q1")
    with pytest.raises(Erased):
        await session.run_compaction({"force": True})
    await session.run_compaction({"force": True})
    assert not times_stored(ledger, "'Q1'")
    assert [m.text for m in ledger.resume("s").context()][:2] == ["[erased]", "Q2"]


def test_a_synchronous_run_tells_the_hosts_hooks_and_compacts_within_its_turn(ledger):
    class Own(RunHooks):
        async def on_tool_start(self, context, agent, tool):
            ran.append("start")
            await session.hooks.on_tool_start(context, agent, tool)

        async def on_tool_end(self, context, agent, tool, result):
            ran.append("end")

    def run():
        for n in range(2):
            support = agent([call("lookup", f"c{n}")], say(f"{n}"), tools=[tool("lookup", ran)])
            LedgerRunner.run_sync(support, "Go", session=session, hooks=Own())
        asyncio.get_event_loop().close()

    ran, session = [], LedgerSession("s", ledger, compact_above=0, keep_turns=1)
    asyncio.run(asyncio.to_thread(run))
    assert ran == ["start", "lookup", "end"] * 2 and len(ledger.events(type="call_started")) == 2
    assert ledger.info("s").compactions == 1


@awaiting
async def test_leaving_a_stream_early_ends_its_turn(ledger):
    async def never(_):
        called.set()
        await asyncio.Event().wait()

    support, called = agent(ModelStep.respond(never)), asyncio.Event()
    request = {"input": "Go", "session": LedgerSession("s", ledger), "key": "k"}
    async with LedgerRunner.run_streamed(support, **request):
        await called.wait()
        assert ledger.session("s").status == "running"
    assert (ledger.session("s").status, ledger.call("s", 1).outcome) == ("interrupted", "abandoned")
    await LedgerRunner.run(agent(say("Done.")), **request)
    assert [m.text for m in ledger.session("s").context()] == ["Go", "Done."]


@awaiting
async def test_a_retry_after_a_death_that_followed_the_reply_calls_no_model(ledger):
    with suppress(OSError), (worker := ledger.create("s")).turn(key="k", opening=True):
        worker.append(Message.user("Go"))
        worker.append(Message.assistant("Done."))
        crash()
    with pytest.raises(TurnAnswered) as answered:
        await LedgerRunner.run(agent(), "Go", session=LedgerSession("s", ledger), key="k")
    assert pickle.loads(pickle.dumps(answered.value)).replies[-1].text == "Done."


@awaiting
async def test_an_encrypted_request_is_retried_and_then_answered(ledger):
    def run(*steps):
        return LedgerRunner.run(agent(*steps), "Go", session=session, key="k")

    session = encrypted(LedgerSession("s", ledger))
    with pytest.raises(OSError):
        await run(ModelStep.respond(lambda _: crash()))
    await run(say("Done."))
    with pytest.raises(TurnAnswered):
        await run()
    assert [item["role"] for item in await session.get_items()] == ["user", "assistant"]


@awaiting
async def test_another_kind_of_session_is_refused():
    with pytest.raises(InvalidArgument, match="LedgerSession"):
        await LedgerRunner.run(agent(), "Go", session=(theirs := SQLiteSession("s")))
    theirs.close()
