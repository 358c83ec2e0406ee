"""A replay depends on the host's code alone: not on a wrapper of `send`, or what a guard knows."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from support.guarding import Refusal, edits, prose
from support.provider_replies import Call, Said
from support.replaying import PROMPTS, REPLIES, Agent, exported, run_tool, scripted
from turnledger import ContextGuard, InvalidArgument, Message, ToolCall
from turnledger.testing import Diverged, Recording

TOO_LONG = Refusal("prompt is too long: 2600 tokens > 2000 maximum")
each_send = pytest.mark.parametrize("wraps", [False, True], ids=["bare", "wrapped"])


def replay(agent, recording, wraps=False, **named):
    send = (lambda **request: recording.send(**request)) if wraps else None
    return agent.replay(recording, send=send, **named)


def long_result(call):
    return prose(2500, call.id)


def long_run(agent, ledger, turns=4):
    calls = (Said(calls=[Call(f"c{n}", "track", {"order": n})]) for n in range(turns))
    replies = [each for n, call in enumerate(calls) for each in (call, Said(prose(250, n)))]
    replies = [replace(reply, usage=None) for reply in replies]
    prompts = [Message.user(prose(200, -n)) for n in range(turns)]
    return agent.record(ledger, *replies, prompts=prompts, run_tool=long_result)


@pytest.mark.parametrize("streams", [False, True])
def test_behind_a_wrapper_plain_summaries_of_clips_are_the_same(ledger, streams):
    long_run(Agent(guard=ContextGuard(2000), streams=streams), ledger)
    assert set(edits(ledger)) == {"clipped", "compacted"}
    agent = Agent(guard=ContextGuard(2000), streams=streams)
    again = replay(agent, Recording(ledger, "s"), wraps=True)
    assert [m.text for m in again.context()] == [m.text for m in ledger.session("s").context()]


def test_an_async_wrapper_is_seen_through_too(ledger):
    class Awaiting(Agent):
        def ask(self, session, _):
            async def send(**request):
                await asyncio.sleep(0)
                return await recording.asend(**request)

            return asyncio.run(self.guard.acall(session, send, **self.params))

    long_run(Agent(guard=ContextGuard(2000)), ledger)
    again = Awaiting(guard=ContextGuard(2000)).replay(recording := Recording(ledger, "s"))
    assert [m.text for m in again.context()] == [m.text for m in ledger.session("s").context()]


@each_send
def test_a_window_learned_in_another_session_comes_from_the_record(ledger, wraps):
    def agent(window=100_000):
        return Agent(guard=ContextGuard(window), params={"max_tokens": 1900})

    taught = agent()
    taught.record(
        ledger, REPLIES[0], TOO_LONG, "Ok.", prompts=PROMPTS[:1], id="a", run_tool=long_result
    )
    long_run(taught, ledger)
    assert ledger.request("s", 1)["max_tokens"] < 1900
    replay(agent(), Recording(ledger, "s"), wraps)
    with pytest.raises(Diverged):
        replay(agent(50_000), Recording(ledger, "s"), wraps)


@each_send
@pytest.mark.parametrize("refusal", [TOO_LONG, Refusal("System role not supported")])
def test_one_guard_serves_many_replays_and_learns_nothing_from_them(ledger, wraps, refusal):
    taught, fresh = Agent("openai-chat"), Agent("openai-chat")
    taught.record(ledger, REPLIES[0], refusal, *REPLIES[1:], run_tool=long_result)
    for agent in (fresh, fresh, taught):
        replay(agent, Recording(ledger, "s"), wraps)
    fresh.record(ledger, id="live")
    assert ledger.call("live", 1).window == 100_000
    assert ledger.request("live", 1)["messages"][0]["role"] == "system"


@each_send
def test_a_replay_can_start_at_any_turn(ledger, wraps):
    session = long_run(Agent(guard=ContextGuard(2000)), ledger)
    for prompt in (m for m in session.history() if m.role == "user"):
        recording = Recording(ledger, "s", start=prompt.version)
        again = replay(Agent(guard=ContextGuard(2000)), recording, wraps)
        assert again.context()[-1].text == session.context()[-1].text


@each_send
def test_each_side_of_the_guards_handoff_replays(ledger, tmp_path, wraps):
    def agent(system="Be kind."):
        return Agent(guard=ContextGuard(2000, compaction="handoff"), params={"system": system})

    long_run(agent(), ledger)
    ids = [info.id for info in ledger.sessions() if ledger.calls(info.id)]
    assert len(ids) > 1
    for id in ids:
        replay(agent(), Recording.load(export := exported(ledger, id, tmp_path), id=id), wraps)
        with pytest.raises(Diverged):
            replay(agent("Be curt."), Recording.load(export, id=id), wraps)


def test_a_session_that_a_host_handed_off_to_starts_with_its_briefing(ledger):
    Agent().record(ledger, prompts=PROMPTS[:1]).handoff(id="next")
    Agent().record(ledger, *REPLIES[2:], prompts=PROMPTS[1:], id="next")
    assert Agent().replay(Recording(ledger, "next")).context()[-1].text == "Refunded."


class Dying(Agent):
    """It fails where it would have made the model call that is `fatal`."""

    fatal, made = 0, 0

    def ask(self, session, send):
        self.made += 1
        if self.made == self.fatal:
            raise MemoryError
        return super().ask(session, send)


def died(ledger, fatal, *replies):
    (agent := Dying()).fatal = fatal
    session, send = ledger.create("s"), scripted("anthropic", *replies)
    for message in PROMPTS:
        with suppress(MemoryError):
            agent(session, message, send=send, run_tool=run_tool)


def test_a_session_that_ends_on_a_result_replays_and_that_result_is_checked(ledger):
    died(ledger, 4, *REPLIES)
    assert "ends here" in Agent().replay(Recording(ledger, "s")).context()[-1].text
    Agent().replay(Recording(ledger, "s"), run_tool=run_tool)
    with pytest.raises(Diverged, match="reward"):
        Agent().replay(
            Recording(ledger, "s"), run_tool=lambda c: run_tool(c).replace("refund", "reward")
        )


def test_a_prompt_that_the_agent_died_on_is_replayed(ledger):
    died(ledger, 3, *REPLIES)
    assert [m.text for m in Recording(ledger, "s").prompts] == [m.text for m in PROMPTS]
    assert "ends here" in Agent().replay(Recording(ledger, "s")).context()[-1].text


@pytest.mark.parametrize("compare", ["requests", "tool_calls"])
@pytest.mark.parametrize(("fatal", "kept"), [(1, 0), (2, 1)])
def test_a_turn_that_was_cut_short_is_followed_by_the_next(ledger, fatal, kept, compare):
    died(ledger, fatal, *REPLIES[:kept], *REPLIES[2:])
    again = Agent().replay(Recording(ledger, "s", compare=compare))
    assert [m.text for m in again.context()] == [m.text for m in ledger.session("s").context()]


def test_a_session_that_ends_in_a_tool_or_a_model_call_replays(ledger):
    class Watched(Agent):
        def answer(self, session, call, run_tool):
            recordings.append(Recording(ledger, "s"))
            super().answer(session, call, run_tool)

    def send(**request):
        recordings.append(Recording(ledger, "s"))
        return answers(**request)

    recordings, answers = [], scripted("anthropic", *REPLIES)
    Watched().record(ledger, send=send)
    ends = [Agent().replay(recording).context()[-1].text for recording in recordings]
    assert ends == ["[The recorded session ends here.]"] * 7


def test_a_replay_can_stop_before_any_version(ledger):
    session = Agent().record(ledger)
    for before in range(ledger.calls("s")[0].version + 1, session.version + 2):
        assert not Agent().replay(Recording(ledger, "s", before=before)).interrupted


def test_an_agent_that_stopped_on_purpose_must_stop_again(ledger):
    class Direct(Agent):
        def __call__(self, session, message, *, send, run_tool):
            with session.turn(message):
                self.ask(session, send)
                for call in session.open_calls:
                    self.answer(session, call, run_tool)

    for id, prompts in (("one", PROMPTS[:1]), ("two", PROMPTS)):
        Direct().record(ledger, REPLIES[0], REPLIES[2], prompts=prompts, id=id)
        Direct().replay(Recording(ledger, id))
        with pytest.raises(Diverged):
            Agent().replay(Recording(ledger, id))


@pytest.mark.parametrize(("approved", "words"), [(False, "never approved"), (True, "run at once")])
def test_a_tool_that_no_longer_waits_for_approval_diverges(ledger, approved, words):
    class Asking(Agent):
        def answer(self, session, call, run_tool):
            if call.state == "waiting":
                session.decide(call, approved=approved)
            if approved or call.state != "waiting":
                super().answer(session, call, run_tool)

    guard = ContextGuard(100_000, needs_approval=lambda call: call.name == "refund")
    Asking(guard=guard).record(ledger)
    Asking(guard=guard).replay(Recording(ledger, "s"))
    with pytest.raises(Diverged, match=f"model call 3: refund.*{words}"):
        Asking().replay(Recording(ledger, "s"))


def test_a_replay_that_compares_nothing_does_not_pass(ledger):
    session = Agent().record(ledger)
    with pytest.raises(Diverged, match="never made"):
        Agent().replay(Recording(ledger, "s", compare="tool_calls"), run_tool=lambda _: "Wrong.")
    with pytest.raises(InvalidArgument, match="would test nothing"):
        Recording(ledger, "s", start=session.version)


def test_an_imports_greeting_interruption_and_instruction_replay(ledger):
    class Instructing(Agent):
        def ask(self, session, send):
            if session.context()[-1].text == "Stop":
                session.append(Message.system("Apologise."))
            return super().ask(session, send)

    greeting, call = Message.assistant("Welcome."), ToolCall("c", "track", '{"order":1}')
    said = [PROMPTS[0], Message("assistant", (call,)), Message.tool_result("c", "Late.")]
    said += [Message.user("Stop"), Message.system("Apologise."), Message.assistant("Sorry.")]
    ledger.create("s", history=[greeting, *said])

    def run(kind):
        recording, session = Recording(ledger, "s"), ledger.create(history=[greeting])
        for message in recording.prompts:
            agent = kind("openai-chat", params={"system": None})
            agent(session, message, send=recording.send, run_tool=recording.tool)
        recording.check()
        return [message.text for message in session.context()]

    assert run(Instructing) == [message.text for message in (greeting, *said)]
    with pytest.raises(Diverged, match="Apologise"):
        run(Agent)
