import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import anthropic
import pydantic
import pytest

from support.guarding import Refusal, edits, image, outcomes, prose, too_long
from support.provider_errors import anthropic_error
from support.provider_server import Call, Failure, ProviderServer, Said, reply_events
from support.replaying import PROMPTS, REPLIES, Agent, exported, run_tool, said, scripted
from support.strict_provider import StrictProvider
from turnledger import (
    AsyncLedger,
    ContextGuard,
    Erased,
    InvalidArgument,
    InvalidTranscript,
    Ledger,
    Message,
    ReplyIncomplete,
    SessionNotFound,
    Text,
    ToolCall,
    ToolResult,
)
from turnledger.testing import Diverged, Recording
from turnledger_infrastructure.formats import FORMATS

each_format = pytest.mark.parametrize("format", FORMATS)
each_way = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


def diverged(run, *arguments, **named):
    with pytest.raises(Diverged) as raised:
        run(*arguments, **named)
    return raised.value


@each_format
@each_way
def test_the_same_code_makes_the_same_session_and_the_source_is_only_read(ledger, format, streams):
    original, events = Agent(format, streams=streams).record(ledger), list(ledger.events())
    again = Agent(format, streams=streams).replay(Recording(ledger, "s"))
    assert said(again) == said(original)
    assert list(ledger.events()) == events


@each_format
def test_a_reply_reads_as_the_sdks_own_and_as_its_json(ledger, format):
    Agent(format).record(ledger)
    (agent := Agent(format)).replay(Recording(ledger, "s"))
    first, last = agent.replies[0], agent.replies[-1]
    if format == "anthropic":
        assert isinstance(last, anthropic.types.Message)
        assert (first.stop_reason, first.content[2].input) == ("tool_use", {"order": 17})
        assert last.content[0].text == last["content"][0]["text"] == "Refunded."
    elif format == "openai-chat":
        assert first.choices[0].message.tool_calls[1].function.arguments == '{"order":18}'
        assert last.choices[0].message.tool_calls is None
        assert last["choices"][0]["message"]["content"] == "Refunded."
    else:
        assert [item.type for item in first.output][-2:] == ["function_call"] * 2
        assert (last.output_text, last.usage.output_tokens) == ("Refunded.", 5)


@pytest.mark.parametrize(
    ("format", "name", "read"),
    [
        ("anthropic", "output_format", lambda reply: reply.parsed_output),
        ("openai-chat", "response_format", lambda reply: reply.choices[0].message.parsed),
        ("openai-responses", "text_format", lambda reply: reply.output_parsed),
    ],
)
def test_a_reply_to_parse_has_its_parsed_value(ledger, format, name, read):
    class Order(pydantic.BaseModel):
        number: int

    Agent(format, params={name: Order}).record(ledger, '{"number": 17}', '{"number": 18}')
    (agent := Agent(format, params={name: Order})).replay(Recording(ledger, "s"))
    assert list(map(read, agent.replies)) == [Order(number=17), Order(number=18)]


@each_format
def test_the_sdks_stream_helpers_work_with_and_without_the_guard(ledger, format):
    original, recording = Agent(format, streams=True).record(ledger), Recording(ledger, "s")
    assert said(Agent(format, streams=True).replay(recording, send=recording.stream)) == said(
        original
    )

    async def read(manager):
        async with manager as stream:
            return [event.type async for event in stream]

    recording = Recording(ledger, "s")
    kind = {"anthropic": "text", "openai-chat": "content.done"}.get(format)
    kinds = asyncio.run(read(recording.astream(**ledger.request("s", 1))))
    assert (kind or "response.output_text.done") in kinds
    with recording.stream(**ledger.request("s", 2)) as stream:
        if format == "anthropic":
            assert list(stream.text_stream) == [stream.get_final_text()] == ["17 is late."]
        elif format == "openai-chat":
            assert stream.get_final_completion().choices[0].message.content == "17 is late."
        else:
            assert stream.get_final_response().output_text == "17 is late."
    assert diverged(recording.stream(**ledger.request("s", 2)).__enter__).call == 3


@each_format
def test_a_changed_word_in_a_prompt_is_named_at_its_call(ledger, format):
    Agent(format).record(ledger)
    error = diverged(Agent(format, params={"system": "Be curt."}).replay, Recording(ledger, "s"))
    assert error.call == 1
    assert '- "Be kind."\n+ "Be curt."' in str(error)

    class Rewording(Agent):
        def __call__(self, session, message, **outside):
            super().__call__(session, Message.user(message.text.replace("late", "lost")), **outside)

    error = diverged(Rewording(format).replay, Recording(ledger, "s"))
    assert error.call == 3
    sent = ledger.request("s", 3)
    assert error.message == len(sent.get("messages") or sent["input"])
    assert f"model call 3: the request differs in message {error.message} (user)" in str(error)


@each_format
def test_live_tools_are_checked_by_the_next_request(ledger, format):
    Agent(format).record(ledger)
    Agent(format).replay(Recording(ledger, "s"), run_tool=run_tool)

    def broken(call):
        return run_tool(call).replace("refund", "reward")

    error = diverged(Agent(format).replay, Recording(ledger, "s"), run_tool=broken)
    assert error.call == 4
    assert '+ "reward of order 17 is done"' in str(error)


def test_a_live_model_may_use_its_own_ids_words_and_order(ledger):
    Agent().record(ledger)
    calls = [Call("x", "track", '{ "order": 18 }'), Call("y", "track", {"order": 17})]
    refund = Said(calls=[Call("z", "refund", {"order": 17})])
    live = scripted("openai-chat", Said(calls=calls), "One is late.", refund, "Done.")
    session = Agent("openai-chat").replay(Recording(ledger, "s"), send=live)
    results = {m.result.call_id: m.text for m in session.history() if m.result}
    assert results["x"] == "track of order 18 is done"


@pytest.mark.parametrize(
    ("third", "words"),
    [
        (Said(calls=[Call("z", "refund", {"order": 18})]), "arguments.order\n- 17\n+ 18"),
        (Said(calls=[Call("z", "cancel")]), "cancel({}) was called where the recording has refund"),
        (Said("No."), 'its call refund({"order":17}) was never made'),
    ],
)
def test_a_live_model_that_calls_otherwise_diverges(ledger, third, words):
    Agent().record(ledger)
    live = scripted("anthropic", *REPLIES[:2], third)
    error = diverged(Agent().replay, Recording(ledger, "s"), send=live)
    assert (error.call, words in str(error)) == (3, True)


def test_a_tool_call_cannot_come_before_those_of_an_earlier_reply(ledger):
    Agent().record(ledger)
    assert diverged(Recording(ledger, "s").tool, ToolCall("c3", "refund", '{"order":17}')).call == 1


@each_format
def test_parallel_calls_may_finish_in_any_order(ledger, format):
    Agent(format).record(ledger)
    session = Agent(format, order=reversed).replay(Recording(ledger, "s"))
    assert [m.result.call_id for m in session.history() if m.result] == ["c2", "c1", "c3"]


def test_each_recorded_result_is_given_once_however_many_threads_ask(ledger):
    rolls = [Call(f"c{n}", "roll") for n in range(20)]
    Agent().record(ledger, Said(calls=rolls), "Ok.", prompts=PROMPTS[:1], run_tool=lambda c: c.id)
    recording = Recording(ledger, "s")
    with ThreadPoolExecutor(8) as threads:
        results = set(threads.map(recording.tool, [ToolCall("new", "roll")] * 20))
    assert results == {call.id for call in rolls}
    assert "no recorded call is left" in str(diverged(recording.tool, ToolCall("new", "roll")))


def test_a_call_too_few_or_too_many_diverges(ledger):
    Agent().record(ledger)
    assert diverged(Recording(ledger, "s").check).call == 1
    recording, session = Recording(ledger, "s"), ledger.create()
    Agent()(session, PROMPTS[0], send=recording.send, run_tool=recording.tool)
    assert "model call 3: it was never made" in str(diverged(recording.check))

    session = Agent().replay(recording := Recording(ledger, "s"))
    error = diverged(Agent(), session, PROMPTS[0], send=recording.send, run_tool=None)
    assert "the recording has only 4 model calls" in str(error)


def test_a_divergence_is_not_retried_and_outlives_the_hosts_except(ledger):
    Agent(params={"system": "Say: prompt is too long; roles must alternate"}).record(ledger)
    recording, session = Recording(ledger, "s"), ledger.create("again")
    with suppress(Exception):
        Agent()(session, PROMPTS[0], send=recording.send, run_tool=recording.tool)
    assert (outcomes(ledger, "again"), edits(ledger, "again")) == (["failed"], [])
    first = diverged(recording.check)
    assert isinstance(first, AssertionError)
    assert diverged(recording.send, **ledger.request("s", 1)) is first


def test_what_changes_on_each_run_can_be_masked_or_ignored(ledger):
    def at(time, word="It"):
        return Agent(
            params={
                "system": f"{word} is {time}.",
                "metadata": {"user_id": time},
                "seed": len(time),
            }
        )

    at("09:15").record(ledger)
    options = {"mask": r"\d+:\d\d", "ignore": "seed"}
    at("7:40").replay(Recording(ledger, "s", **options))
    diverged(at("7:40").replay, Recording(ledger, "s", mask=options["mask"]))
    assert '+ "Now is [masked]."' in str(
        diverged(at("7:40", "Now").replay, Recording(ledger, "s", **options))
    )
    at("09:15", "IT").replay(Recording(ledger, "s", mask=[str.lower]))
    with pytest.raises(InvalidArgument, match="regular expression"):
        Recording(ledger, "s", mask=["("])


def test_only_tool_calls_can_be_compared(ledger):
    class Doubling(Agent):
        def answer(self, session, call, run_tool):
            run_tool(call)
            super().answer(session, call, run_tool)

    Agent().record(ledger)
    Agent(params={"system": "New."}).replay(Recording(ledger, "s", compare="tool_calls"))
    assert diverged(Doubling().replay, Recording(ledger, "s", compare="tool_calls")).call == 1


def test_credentials_are_no_difference_and_are_never_shown(ledger):
    def with_key(key, host="example.com"):
        server = {
            "type": "mcp",
            "server_url": f"https://{host}/mcp?key={key}",
            "authorization": key,
        }
        return Agent("openai-responses", params={"tools": [server], "api_key": key, "timeout": 9})

    with_key("the-old-key").record(ledger)
    with_key("the-new-key").replay(Recording(ledger, "s"))
    error = diverged(with_key("the-new-key", "example.org").replay, Recording(ledger, "s"))
    assert "example.org" in str(error)
    assert "new-key" not in str(error)


def long_run(ledger, format, summarizer, *, window, streams=False):
    """The provider's window is 2,500 tokens, and its tool's results are too large for that."""

    def script(request):
        last = json.dumps((request.get("messages") or request["input"])[-1])
        order = len(provider.requests)
        calls = [Call(f"c{order}", "track", {"order": order})] if "Question" in last[-400:] else []
        return Said(prose(60, order), calls)

    provider = StrictProvider(format, 2500, script)
    prompts = [Message.user(f"{prose(80, n)} Question {n}") for n in range(6)]
    agent = Agent(format, ContextGuard(window, summarizer=summarizer), streams=streams)
    return agent.record(
        ledger, prompts=prompts, send=provider, run_tool=lambda c: prose(2500, c.id)
    )


@pytest.mark.parametrize(
    ("format", "streams"),
    [("anthropic", True), ("openai-chat", False), ("openai-responses", False)],
)
def test_overflows_clips_and_compactions_replay_as_they_happened(ledger, format, streams):
    long_run(ledger, format, lambda r: prose(30, r.text), window=20_000, streams=streams)
    assert "overflow" in outcomes(ledger)
    assert {"clipped", "compacted"} == set(edits(ledger))
    recording = Recording(ledger, "s")
    guard = ContextGuard(20_000, summarizer=recording.summarizer)
    again = Ledger("memory://")
    Agent(format, guard, streams=streams).record(
        again, prompts=recording.prompts, send=recording.send, run_tool=recording.tool
    )
    recording.check()
    assert (outcomes(again), edits(again)) == (outcomes(ledger), edits(ledger))
    assert said(again.session("s")) == said(ledger.session("s"))


def test_plain_summaries_of_clips_are_the_same_in_a_session_with_another_id(ledger):
    long_run(ledger, "openai-responses", None, window=2500)
    Agent("openai-responses", ContextGuard(2500)).replay(Recording(ledger, "s"))


def test_from_a_wrappers_own_thread_a_clip_is_the_same_clip_unless_its_size_changed(ledger):
    def replay(tokens):
        agent = Agent(guard=ContextGuard(100_000, max_result_tokens=tokens))
        recording = Recording(ledger, "s")
        with ThreadPoolExecutor(1) as thread:
            return agent.replay(
                recording, send=lambda **request: thread.submit(recording.send, **request).result()
            )

    guard = ContextGuard(100_000, max_result_tokens=300)
    Agent(guard=guard).record(ledger, run_tool=lambda call: prose(900, call.id))
    again = replay(300)
    assert f"of session {again.id}" in again.context()[2].text
    assert diverged(replay, 600).call == 2


def test_a_summarizer_that_failed_fails_again(ledger):
    answers = iter([None, None, None])

    def flaky(request):
        return next(answers, "Orders were tracked.") or 1 / 0

    long_run(ledger, "anthropic", flaky, window=2500)
    origins = {event.data.origin for event in ledger.events(type="compacted")}
    assert origins == {"fallback", "summarizer"}
    recording, again = Recording(ledger, "s"), Ledger("memory://")
    Agent(guard=ContextGuard(2500, summarizer=recording.summarizer)).record(
        again, prompts=recording.prompts, send=recording.send, run_tool=recording.tool
    )
    recording.check()
    assert said(again.session("s")) == said(ledger.session("s"))


def test_a_summarizer_that_uses_send_gets_the_summary_and_cannot_hide_a_divergence(ledger):
    long_run(ledger, "anthropic", lambda request: prose(30, request.text), window=2500)

    def replay(recording, role):
        def summarize(request):
            asked = [{"role": role, "content": request.text}]
            return recording.send(model="small", max_tokens=99, messages=asked).content[0].text

        Agent(guard=ContextGuard(2500, summarizer=summarize)).record(
            Ledger("memory://"),
            prompts=recording.prompts,
            send=recording.send,
            run_tool=recording.tool,
        )

    replay(recording := Recording(ledger, "s"), "user")
    recording.check()
    diverged(replay, recording := Recording(ledger, "s"), "assistant")
    diverged(recording.check)


@pytest.mark.parametrize(
    "refusal",
    [
        too_long(),
        Refusal("input length and max_tokens exceed context limit: 7000 + 2000 > 8900"),
        Refusal("Conversation roles must alternate user/assistant"),
        Refusal("Invalid signature in thinking block"),
    ],
    ids=["blind", "output", "shape", "reasoning"],
)
def test_the_guard_takes_the_same_step_after_each_refusal(ledger, refusal):
    replies, options = [REPLIES[0], refusal, *REPLIES[1:]], {"params": {"max_tokens": 2000}}
    Agent(**options).record(ledger, *replies, run_tool=lambda call: prose(900))
    recording, again = Recording(ledger, "s"), Ledger("memory://")
    Agent(**options).record(again, send=recording.send, run_tool=recording.tool)
    recording.check()
    assert [c.failure for c in again.calls("s")] == [c.failure for c in ledger.calls("s")]


def test_a_shape_that_the_guard_learned_in_another_session_is_no_difference(ledger):
    agent = Agent("openai-chat")
    agent.record(ledger, Refusal("System role not supported"), "Hi.", prompts=PROMPTS[:1], id="a")
    agent.record(ledger)
    assert ledger.request("s", 1)["messages"][0]["role"] == "user"
    Agent("openai-chat").replay(Recording(ledger, "s"))


def test_the_host_catches_a_recorded_error_by_its_sdks_class(ledger):
    class Patient(Agent):
        def ask(self, session, send):
            try:
                return super().ask(session, send)
            except anthropic.RateLimitError as error:
                self.waited = error.status_code, error.response.headers.get("retry-after")
                return super().ask(session, send)

    with ProviderServer() as server:
        server.queue(Failure(429, anthropic_error("Slow down", "rate_limit_error")), *REPLIES)
        Patient().record(ledger, send=server.create("anthropic"))
    (agent := Patient()).replay(Recording(ledger, "s"))
    assert agent.waited == (429, None)


@each_format
def test_a_broken_stream_and_a_cut_off_call_replay(ledger, format):
    class Persistent(Agent):
        def ask(self, session, send):
            with suppress(ReplyIncomplete):
                return super().ask(session, send)
            return super().ask(session, send)

    events = reply_events(format, "It has not left the warehouse yet.")
    cut = Said("Let me see.", [Call("c1", "track", '{"ord')], stop="length")
    Persistent(format, streams=True).record(ledger, events[: len(events) * 2 // 3], "No.", cut)
    recording, again = Recording(ledger, "s"), Ledger("memory://")
    Persistent(format, streams=True).record(again, send=recording.send)
    recording.check()

    def ends(calls):
        return [(c.outcome, [m.text for m in c.reply], [d.id for d in c.dropped]) for c in calls]

    assert ends(again.calls("s")) == ends(ledger.calls("s"))
    assert outcomes(again) == ["failed", "replied", "cut_off"]


def test_an_attempt_whose_process_died_is_not_asked_for(ledger):
    session = ledger.create("s", history=PROMPTS[:1])
    with pytest.raises(KeyboardInterrupt):
        Agent().ask(session, scripted("anthropic", KeyboardInterrupt()))
    Agent().ask(session, scripted("anthropic", "Both are late."))
    assert Agent().replay(Recording(ledger, "s")).context()[-1].text == "Both are late."


@each_format
def test_errors_media_denials_and_unknown_outcomes_come_back_whole(ledger, format):
    class Eventful(Agent):
        def answer(self, session, call, _):
            if call.id == "c1":
                session.append(Message("tool", (ToolResult("c1", (Text("No."), image()), True),)))
            elif call.id == "c2":
                session.start_call(call)
                session.resolve(call)
            else:
                session.decide(call, approved=False, reason="Too much.")

    class Asking(Agent):
        def answer(self, session, call, run_tool):
            if call.state != "waiting":
                return super().answer(session, call, run_tool)
            return session.decide(call, **recording.decision(call))

    guard = ContextGuard(100_000, needs_approval=lambda call: call.name == "refund")
    original = Eventful(format, guard).record(ledger)
    recording = Recording(ledger, "s")
    assert said(Asking(format, guard).replay(recording)) == said(original)


@each_way
def test_it_works_with_await(ledger, url, streams):
    with Ledger(url) as source:
        original = said(Agent(streams=streams).record(source))

    async def replay():
        async with AsyncLedger(url) as source, AsyncLedger("memory://") as fresh:
            recording, session, agent = Recording(source, "s"), await fresh.create(), Agent()
            for message in recording.prompts:
                await session.append(message)
                while session.interrupted:
                    if streams:
                        async for _ in agent.guard.astream(
                            session, recording.asend, **agent.params
                        ):
                            pass
                    else:
                        await agent.guard.acall(session, recording.send, **agent.params)
                    for call in session.open_calls:
                        await session.resolve(call, result=await recording.atool(call))
            recording.check()
            return [(m.role, m.content, m.usage) for m in await session.history()]

    assert asyncio.run(replay()) == original


def test_code_that_keeps_its_own_messages_needs_no_session(ledger):
    Agent(params={"tools": []}).record(ledger, "Hello.", "Goodbye.")
    recording, messages = Recording(ledger, "s"), []
    for prompt in recording.prompts:
        messages.append({"role": "user", "content": prompt.text})
        options = {"model": "m", "max_tokens": 200, "system": "Be kind.", "tools": []}
        reply = recording.send(messages=messages, **options)
        messages.append({"role": "assistant", "content": reply.content})
    recording.check()
    assert reply.content[0].text == "Goodbye."


@each_format
def test_a_tool_takes_a_call_as_the_sdk_gives_it(ledger, format):
    Agent(format).record(ledger)
    recording = Recording(ledger, "s")
    reply = recording.send(**ledger.request("s", 1))
    if format == "openai-chat":
        first, second = reply.choices[0].message.tool_calls
    else:
        first, second = (reply.content if format == "anthropic" else reply.output)[-2:]
    assert recording.tool(second) == "track of order 18 is done"
    assert recording.tool(first.to_dict()) == "track of order 17 is done"
    with pytest.raises(InvalidArgument, match="not str"):
        recording.tool("c3")


def test_a_session_replays_in_another_providers_format(ledger):
    Agent().record(ledger)
    for format in FORMATS[1:]:
        assert Agent(format).replay(Recording(ledger, "s")).context()[-1].text == "Refunded."
        changed = Agent(format, params={"system": "Be curt."})
        assert diverged(changed.replay, Recording(ledger, "s")).call == 1


def test_an_erased_stretch_raises_and_the_rest_replays(ledger):
    session = Agent().record(ledger)
    _, second = (m.version for m in session.history() if m.role == "user")
    ledger.erase(session_id="s", versions=[session.history()[-2].version])
    recording = Recording(ledger, "s")
    with pytest.raises(Erased):
        Agent().replay(recording)
    with pytest.raises(Erased):
        recording.check()
    with pytest.raises(Erased):
        Agent().replay(Recording(ledger, "s"), run_tool=run_tool)
    assert Agent().replay(Recording(ledger, "s", before=second)).context()[-1].text == "17 is late."
    ledger.erase(session_id="s", versions=[second])
    with pytest.raises(Erased, match=f"version {second}"):
        Agent().replay(Recording(ledger, "s"))


@pytest.mark.parametrize("whole", [False, True])
def test_an_open_recording_gives_nothing_that_has_since_been_erased(ledger, whole):
    result = Agent().record(ledger, *REPLIES[:2], prompts=PROMPTS[:1]).history()[-2]
    recording = Recording(ledger, "s", compare="tool_calls")
    ledger.erase(session_id=ledger.create().id)
    assert recording.tool(ToolCall("c1", "track", '{"order":17}')) == "track of order 17 is done"
    ledger.erase(session_id="s", **{} if whole else {"versions": [result.version]})
    for read in (
        lambda: recording.prompts,
        lambda: recording.tool(ToolCall("c2", "track", '{"order":18}')),
        lambda: recording.send(messages=[]),
    ):
        with pytest.raises(Erased):
            read()


def test_a_fork_replays_with_what_it_inherits_from_its_export(ledger, tmp_path):
    ledger = ledger.for_tenant("acme")
    first_turn = Agent().record(ledger, prompts=PROMPTS[:1]).version
    Agent().record(ledger, "Not in the fork.", prompts=PROMPTS[:1]).fork("f", version=first_turn)
    fork = Agent().record(ledger, *REPLIES[2:], prompts=PROMPTS[1:], id="f")
    recording = Recording.load(exported(ledger, "f", tmp_path))
    assert said(Agent().replay(recording)) == said(fork)


def test_a_replay_can_start_after_a_rewrite(ledger):
    session = Agent("openai-chat").record(ledger, prompts=PROMPTS[:1])
    session.rewrite([Message.user("Where is order 17?"), session.context()[-1]])
    start = session.version + 1
    Agent("openai-chat").record(ledger, *REPLIES[2:], prompts=PROMPTS[1:])
    assert diverged(Agent("openai-chat").replay, Recording(ledger, "s")).call == 3
    assert len(Agent("openai-chat").replay(Recording(ledger, "s", start=start)).context()) == 6


def test_a_reply_that_the_host_wrote_itself_is_not_asked_for(ledger):
    class Filtering(Agent):
        def __call__(self, session, message, **outside):
            if "secret" in message.text:
                return session.append(message, Message.assistant("I can't help with that."))
            return super().__call__(session, message, **outside)

    original = Filtering().record(ledger, prompts=[Message.user("Tell a secret"), *PROMPTS])
    assert said(Filtering().replay(Recording(ledger, "s"))) == said(original)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda lines: [line.replace(b"17 is late", b"17 is fine") for line in lines],
        lambda lines: lines[:-1],
        lambda lines: lines[:4] + lines[5:],
        lambda lines: lines[1:],
    ],
    ids=["changed", "cut", "gap", "headless"],
)
def test_a_tampered_export_is_refused(ledger, tmp_path, tamper):
    Agent().record(ledger)
    path = exported(ledger, "s", tmp_path)
    path.write_bytes(b"".join(tamper(path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(InvalidTranscript):
        Recording.load(path)


def test_another_users_session_is_not_found(ledger):
    Agent().record(ledger.for_user("alice"))
    with pytest.raises(SessionNotFound):
        Recording(ledger.for_user("bob"), "s")


def test_it_needs_no_pytest_framework_or_sdk(ledger, tmp_path):
    Agent().record(ledger, replace(REPLIES[1], text="Hello."), prompts=PROMPTS[:1])
    program = f"""if True:
        import sys
        barred = "pytest anthropic openai agents pydantic_ai langgraph langchain_core"
        sys.modules.update(dict.fromkeys(barred.split()))
        from turnledger.testing import Diverged, Recording
        recording = Recording.load({str(exported(ledger, "s", tmp_path))!r})
        print(recording.send(**{ledger.request("s", 1)!r})["content"][0]["text"])
    """
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("Hello.\n", "")


@each_format
def test_an_imported_conversation_is_compared_by_its_messages(ledger, tmp_path, format):
    source = Agent("openai-chat").record(ledger)
    (path := tmp_path / "chat.json").write_text(json.dumps(source.render("openai-chat")))
    assert Agent(format).replay(Recording.load(path)).context()[-1].text == "Refunded."
    bare = Agent(format, params={"system": None, "tools": []})
    assert len(bare.replay(Recording.load(path, format=format)).context()) == 9
    error = diverged(Agent(format).replay, Recording.load(path), run_tool=lambda call: "Lost.")
    assert (error.call, error.message) == (2, 3)


def test_a_foreign_compaction_and_messages_in_a_row_replay(ledger):
    summary = Message("summary", (Text("They said hello."),))
    first = [Message.user("Hello"), Message.user("Anyone?"), Message.assistant("Hi.")]
    ledger.create("s", history=[*first, summary, Message.user("Bye"), Message.assistant("Bye.")])
    assert Agent().replay(Recording(ledger, "s")).context()[-1].text == "Bye."
    recording, session = Recording(ledger, "s"), ledger.create()
    Agent()(session, recording.prompts[0], send=recording.send, run_tool=None)
    assert (
        diverged(Agent(), session, Message.user("Hi"), send=recording.send, run_tool=None).call == 2
    )


def test_a_rewound_turn_and_an_unanswered_last_message_are_no_prompts(ledger):
    session = ledger.create("s", history=[Message.user("Helo"), Message.assistant("Pardon?")])
    session.retract(session.context())
    session.append(Message.user("Hello"), Message.assistant("Hi."), Message.user("Bye"))
    again = Agent().replay(Recording(ledger, "s"))
    assert [message.text for message in again.context()] == ["Hello", "Hi."]


def test_a_file_of_several_conversations_needs_an_id(ledger, tmp_path):
    for id in "ab":
        Agent().record(ledger.for_user("alice"), id=id)
    (path := tmp_path / "alice.jsonl").write_bytes(b"".join(ledger.export(user="alice")))
    with pytest.raises(InvalidArgument, match="Choose one with id=: a, b"):
        Recording.load(path)
    assert len(Agent().replay(Recording.load(path, id="b")).context()) == 9
