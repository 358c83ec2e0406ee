import asyncio
import json

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    Runner,
    RunState,
    ShellTool,
    SQLiteSession,
    Usage,
    UserError,
    function_tool,
    output_guardrail,
)
from agents.run import ModelInputData
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseFunctionShellToolCall, ResponseReasoningItem

from support.adapters import awaiting, bytes_on_disk, die, in_another_process, times_stored
from turnledger import Erased, Ledger, SessionHeld, SessionNotFound
from turnledger.integrations.openai_agents import LedgerSession


@function_tool
def lookup(order: int) -> str:
    return f"order-{order}-is-late"


@function_tool(name_override="refund")
def fatal_refund(order: int) -> str:
    die()


@function_tool(name_override="refund", needs_approval=True)
def guarded_refund(order: int) -> str:
    return "refunded"


def call(name, id="c1", order=17):
    return function_call(name, {"order": order}, call_id=id)


def thought(id="rs_1"):
    return ResponseReasoningItem(id=id, type="reasoning", summary=[], encrypted_content="sealed")


def reply(text):
    return [assistant_message(text, item_id=f"m-{len(text)}-{text[-1]}")]


def agent(*steps, tools=(lookup,), **options):
    model = ScriptedModel(steps, default_usage=Usage(1, input_tokens=30, output_tokens=5))
    return Agent("support", instructions="Be kind.", model=model, tools=list(tools), **options)


async def run(agent, input, session, *, streamed=False, **options):
    options = {"session": session, "hooks": getattr(session, "hooks", None), **options}
    if not streamed:
        return await Runner.run(agent, input, **options)
    result = Runner.run_streamed(agent, input, **options)
    async for _ in result.stream_events():
        pass
    return result


def sent(agent):
    return [{"instructions": c.system_instructions, "input": c.input} for c in agent.model.calls]


@pytest.mark.parametrize("streamed", [False, True])
@awaiting
async def test_turns_with_tools_and_a_restart_are_stored_once_and_replay(
    database_url, streamed, cli
):
    def turn(n):
        calls = [call("lookup", f"a{n}", n), call("lookup", f"b{n}", n + 10)]
        return agent([thought(f"rs_{n}"), *calls], reply(f"answer-{n}"))

    theirs, requests = SQLiteSession("s"), []
    for n in (1, 2):
        await run(turn(n), f"question-{n}", theirs, streamed=streamed)
        with Ledger(database_url) as ledger:
            session = LedgerSession("s", ledger, user="alice")
            await run(ours := turn(n), f"question-{n}", session, streamed=streamed)
            requests += sent(ours)
            assert await session.get_items() == await theirs.get_items()
    theirs.close()

    with Ledger(database_url) as ledger:
        assert [ledger.request("s", n) for n in (1, 2, 3, 4)] == requests
        assert [(c.outcome, c.usage.total) for c in ledger.calls("s")] == [("replied", 35)] * 4
        for text in ("question-1", "order-1-is-late", '{"order":11}', "answer-2", "Be kind."):
            assert times_stored(ledger, text) == 1
        info = ledger.info("s")
        assert (info.status, info.user, info.tool_calls, info.tokens) == ("active", "alice", 4, 140)
        assert ledger.search("answer", user="alice")
        assert len(ledger.resume("s").render("anthropic")["messages"]) == 8
        assert ledger.resume("s").render("openai-responses")["input"][1]["id"] == "rs_1"
    assert cli("show", "s", "--call", 4, store=database_url).json == requests[3]


def killed_in(url, *steps, tools):
    async def scenario():
        await run(agent(*steps, tools=tools), "Refund 17", LedgerSession("s", Ledger(url)))

    in_another_process(scenario)


def test_a_run_killed_in_a_tool_is_held_and_the_model_is_told_the_resolution(database_url):
    killed_in(database_url, [thought(), call("refund")], tools=[fatal_refund])
    with Ledger(database_url) as ledger:
        with pytest.raises(SessionHeld, match="refund") as held:
            ledger.resume("s")
        assert [(c.name, c.state) for c in held.value.open_calls] == [("refund", "started")]
        session = LedgerSession("s", ledger)
        assert asyncio.run(session.get_items()) == [{"role": "user", "content": "Refund 17"}]

        held.value.session.resolve("c1")
        asyncio.run(run(next_turn := agent(reply("Checking.")), "Well?", session))

        input = sent(next_turn)[0]["input"]
        kinds = [item.get("type", "user") for item in input]
        assert kinds == ["user", "reasoning", "function_call", "function_call_output", "user"]
        assert "unknown" in input[3]["output"] and ledger.request("s", 2)["input"] == input


def test_a_run_killed_in_a_built_in_tool_is_held(url):
    action = {"commands": ["rm build"]}
    shell = ResponseFunctionShellToolCall(
        id="s1", call_id="c1", type="shell_call", status="completed", action=action
    )
    killed_in(url, [shell], tools=[ShellTool(executor=lambda request: die())])
    with Ledger(url) as ledger:
        assert [(c.name, c.state) for c in ledger.session("s").open_calls] == [("shell", "started")]

        survives = agent([shell], reply("Done."), tools=[ShellTool(executor=lambda _: "gone")])
        asyncio.run(run(survives, "Clean up", LedgerSession("t", ledger)))
        assert (ledger.info("t").messages, ledger.info("t").status) == (4, "active")


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("hooked", [True, False])
@awaiting
async def test_a_call_awaiting_approval_shows_as_waiting(approved, hooked):
    ledger, theirs, statuses = Ledger("memory://"), SQLiteSession("s"), []
    for open_session in (
        lambda: theirs,
        lambda: LedgerSession("s", ledger, accept_unrecorded_calls=not hooked),
    ):
        steps = [thought(), call("lookup", "c0"), call("refund")], reply("Settled.")
        support = agent(*steps, tools=[lookup, guarded_refund])
        options = {} if hooked else {"hooks": None}
        paused = await run(support, "Refund 17", open_session(), **options)
        statuses += [info.status for info in ledger.sessions()]
        state = await RunState.from_string(support, paused.to_state().to_string())
        (state.approve if approved else state.reject)(state.get_interruptions()[0])
        await run(support, state, open_session(), **options)

    assert [*statuses, ledger.info("s").status] == ["waiting", "active"]
    assert await LedgerSession("s", ledger).get_items() == await theirs.get_items()
    assert ledger.info("s").tool_calls == 2
    assert len(ledger.events(type="call_started")) == (1 + approved) * hooked
    ended = [event.type for event in ledger.events(type=["call_decided", "wait_ended"])]
    assert ended == ["call_decided" if approved and hooked else "wait_ended"]
    assert not any(message.misfit for message in ledger.session("s").history())
    theirs.close()


@awaiting
async def test_handoffs_and_omitted_reasoning_ids_store_what_the_sdk_stores():
    ledger, theirs = Ledger("memory://"), SQLiteSession("s")
    for session in (theirs, ours := LedgerSession("s", ledger)):
        billing = Agent("billing", model=ScriptedModel([reply("Billing here.")]))
        transfer = function_call("transfer_to_billing", {}, call_id="h1")
        step = [thought(), *reply("One moment."), transfer, call("lookup")]
        config = RunConfig(reasoning_item_id_policy="omit")
        await run(agent(step, handoffs=[billing]), "Help", session, run_config=config)
    assert await ours.get_items() == await theirs.get_items()
    assert ledger.info("s").messages == len(await theirs.get_items())
    assert not ledger.resume("s").unknown_calls
    theirs.close()


@awaiting
async def test_a_reply_that_a_guardrail_blocks_is_not_stored():
    @output_guardrail
    def blocks(context, agent, output):
        return GuardrailFunctionOutput(None, tripwire_triggered=True)

    ledger = Ledger("memory://")
    with pytest.raises(OutputGuardrailTripwireTriggered):
        leaky = agent(reply("the-secret"), output_guardrails=[blocks])
        await run(leaky, "Tell me", LedgerSession("s", ledger))
    assert times_stored(ledger, "the-secret") == 0


@pytest.mark.parametrize("streamed", [False, True])
@awaiting
async def test_filtered_input_replays_and_is_erased_with_its_source(on_disk, path, streamed):
    def shout(data):
        items = [{**item, "content": item["content"].upper()} for item in data.model_data.input]
        return ModelInputData(items, data.model_data.instructions)

    config, support = RunConfig(call_model_input_filter=shout), agent(reply("Noted."))
    session = LedgerSession("s", on_disk)
    await run(support, "card 4111-1111", session, run_config=config, streamed=streamed)
    assert on_disk.request("s", 1) == sent(support)[0]

    on_disk.erase(session_id="s", versions=[on_disk.session("s").context()[0].version])

    assert b"4111-1111" not in bytes_on_disk(path)
    with pytest.raises(Erased):
        on_disk.request("s", 1)


@awaiting
async def test_the_log_grows_by_the_same_amount_each_turn():
    ledger, sizes = Ledger("memory://"), []
    session = LedgerSession("s", ledger)
    for n in range(10, 22):
        steps = (
            [thought(f"rs_{n}"), call("lookup", f"c{n}")],
            reply(n * "m"),
        )
        await run(agent(*steps), "again", session)
        sizes.append(sum(map(len, ledger.export(session_id="s"))))
    assert sizes[-1] - sizes[-2] < 1.05 * (sizes[2] - sizes[1])


@pytest.mark.parametrize("response_id", ["resp-1", None])
@awaiting
async def test_a_large_context_is_compacted_with_or_without_a_response_id(response_id):
    async def summarize(request):
        return "They talked."

    ledger = Ledger("memory://")
    session = LedgerSession("s", ledger, compact_above=100, keep_turns=1, summarizer=summarize)
    for n in range(3):
        support = agent(ModelStep(reply(f"answer {n}"), response_id=response_id))
        await run(support, "word " * 60, session)

    summary, question, _ = await session.get_items()
    assert "They talked." in summary["content"] and question["role"] == "user"
    assert ledger.info("s").turns == 3
    assert ledger.request("s", 3) == sent(support)[0]


@awaiting
async def test_compaction_waits_for_an_open_call_and_its_failure_fails_no_run():
    def fails(request):
        asked.append(request)
        raise TimeoutError

    ledger, asked = Ledger("memory://"), []
    session = LedgerSession("s", ledger, compact_above=0, keep_turns=1, summarizer=fails)
    for n in range(2):
        await run(agent(reply(f"answer {n}")), "hello", session)
    open_call = json.loads(call("lookup").model_dump_json(exclude_unset=True))
    await session.add_items([{"role": "user", "content": "more"}, open_call])
    await session.run_compaction({"force": True})
    assert (len(asked), ledger.info("s").compactions, ledger.info("s").status) == (1, 0, "held")


@awaiting
async def test_an_agent_run_as_a_tool_that_needs_approval_shows_as_waiting():
    inner = agent([call("refund", "c2")], reply("Refunded."), tools=[guarded_refund])
    delegated = function_call("billing", {"input": "Refund 17"}, call_id="c1")
    outer = agent([delegated], reply("Done."), tools=[inner.as_tool("billing", "Refunds.")])
    session = LedgerSession("s", ledger := Ledger("memory://"))

    state = (await run(outer, "Help", session)).to_state()
    assert ledger.info("s").status == "waiting"
    state.approve(state.get_interruptions()[0])
    await run(outer, state, session)

    assert (ledger.info("s").status, ledger.info("s").messages) == ("active", 4)


@awaiting
async def test_a_call_that_the_host_never_stored_is_held_and_is_an_item_only_once_resolved():
    @function_tool(failure_error_function=None)
    async def refund(order: int) -> str:
        await asyncio.sleep(0.05)
        raise OSError

    @function_tool
    async def note(order: int) -> str:
        return "noted"

    ledger, theirs = Ledger("memory://"), SQLiteSession("s")
    for session in (theirs, ours := LedgerSession("s", ledger)):
        with pytest.raises(UserError):
            await run(
                agent([call("note", "c0"), call("refund")], tools=[note, refund]), "Go", session
            )
    assert await ours.get_items() == await theirs.get_items()
    theirs.close()

    ledger.session("s").resolve("c1")
    assert [item.get("call_id") for item in await ours.get_items()].count("c1") == 2


@awaiting
async def test_input_that_a_filter_rewords_is_not_stored_again_for_every_call():
    def shout(data):
        items = [
            {**i, "content": i["content"].upper()} if "id" not in i else i
            for i in data.model_data.input
        ]
        return ModelInputData(items, data.model_data.instructions)

    session = LedgerSession("s", ledger := Ledger("memory://"))
    for n in range(16):
        support = agent(reply("m" * (n + 1)))
        await run(
            support, f"question-{n}.", session, run_config=RunConfig(call_model_input_filter=shout)
        )
        assert ledger.request("s", n + 1) == sent(support)[0]
    assert times_stored(ledger, "QUESTION-0.") == 5


@awaiting
async def test_a_call_whose_id_has_a_lone_surrogate_is_started_before_its_tool(on_disk):
    states = []

    @function_tool
    def refund(order: int) -> str:
        states.extend(call.state for call in on_disk.session("s").open_calls)
        return "refunded"

    support = agent([call("refund", id="c\ud800")], reply("Done."), tools=[refund])
    await run(support, "Refund me", LedgerSession("s", on_disk))
    assert states == ["started"]


@pytest.mark.parametrize("claimed", [False, True])
@awaiting
async def test_another_users_session_is_neither_read_nor_written(claimed):
    ledger, support = Ledger("memory://"), agent(reply("Hello."), reply("Again."))
    his = LedgerSession("s", ledger, user="bob")
    assert await his.get_items() == []
    await run(support, "Hi", LedgerSession("s", ledger, user=None if claimed else "alice"))
    assert len(await LedgerSession("s", ledger, user="alice").get_items()) == 2
    version = ledger.session("s").version
    for use in (
        his.get_items,
        his.pop_item,
        his.clear_session,
        lambda: his.add_items([{"role": "user", "content": "Let me in"}]),
        lambda: his.run_compaction({"force": True}),
        lambda: run(support, "Let me in", his),
    ):
        with pytest.raises(SessionNotFound):
            await use()
    assert (ledger.session("s").version, len(support.model.calls)) == (version, 1)


@awaiting
async def test_importing_a_database_claims_only_the_same_conversation_with_no_user(tmp_path):
    ledger, path = Ledger("memory://"), tmp_path / "theirs.db"
    for id in ("same", "other"):
        await run(agent(reply("Hello.")), "Hi", theirs := SQLiteSession(id, path))
        theirs.close()
    await run(agent(reply("No.")), "Unrelated", LedgerSession("other", ledger))
    for user in (None, "alice", "bob"):
        imported = ledger.import_file(path, user=user)
    assert {info.id: info.user for info in ledger.sessions()} == {"same": "alice", "other": None}
    assert all("was not imported" in each.warnings[0] for each in imported)
