import asyncio
import json
from contextlib import suppress

import pytest
from agents import Agent, Runner, RunState, Usage, function_tool
from agents.extensions.memory.encrypt_session import EncryptedSession
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from support.telemetry import TracedRuns
from turnledger import LedgerError
from turnledger.integrations._run import Run
from turnledger.integrations.openai_agents import LedgerRunner, LedgerSession
from turnledger.testing import AdapterConformance


def agent_for(scene):
    def respond(call):
        if isinstance(reply := scene.reply(call.input), str):
            return ModelStep(
                [assistant_message(reply, item_id=f"m-{len(call.input)}")], usage=usage
            )
        made = function_call(reply.name, json.loads(reply.arguments), call_id=reply.id)
        return ModelStep([made], usage=usage)

    @function_tool(needs_approval=scene.needs_approval)
    def refund(order: int) -> str:
        return scene.refund(order)

    usage = Usage(1, input_tokens=scene.usage.input_tokens, output_tokens=scene.usage.output_tokens)
    return Agent("support", model=ScriptedModel([ModelStep.respond(respond)] * 3), tools=[refund])


def session_for(scene):
    return LedgerSession(scene.id, scene.ledger, scene.user, **scene.options)


def encrypted(session):
    return EncryptedSession(session.session_id, session, "a key")


class TestRunner(AdapterConformance, TracedRuns):
    lacks = {"state": "A session holds only JSON items."}

    async def drive(self, agent, input, **options):
        return await LedgerRunner.run(agent, input, **options)

    def go(self, scene, input, *, paused=None, approving=False, wrap=lambda session: session):
        async def run():
            agent, given = agent_for(scene), input
            if paused:
                given = await RunState.from_string(agent, paused)
                for item in given.get_interruptions() if approving else ():
                    given.approve(item)
            result = await self.drive(agent, given, session=wrap(session_for(scene)), key=scene.key)
            return result.to_state().to_string() if result.interruptions else None

        return asyncio.run(run())

    def run(self, scene, prompt):
        return self.go(scene, prompt)

    def resume(self, scene, paused):
        return self.go(scene, [], paused=paused)

    def approve(self, scene, paused):
        return self.go(scene, [], paused=paused, approving=True)

    def run_encrypted(self, scene, prompt):
        return self.go(scene, prompt, wrap=encrypted)

    def run_bare(self, scene, prompt):
        return asyncio.run(Runner.run(agent_for(scene), prompt, session=session_for(scene)))

    def clear(self, scene):
        asyncio.run(session_for(scene).clear_session())


class TestStreamedRunner(TestRunner):
    async def drive(self, agent, input, **options):
        async with LedgerRunner.run_streamed(agent, input, **options) as result:
            async for _ in result.stream_events():
                pass
        return result


def _lets_every_tool_run(run, id, record=None):
    with suppress(LedgerError):
        BEFORE_TOOL(run, id, record)


BEFORE_TOOL = Run.before_tool
BREAKS = {
    "records no start": (
        {"_run.Run.before_tool": lambda *_: None},
        lambda kit, stage: kit.test_a_tool_is_on_disk_as_started_before_it_runs(stage),
    ),
    "goes past a hold": (
        {"openai_agents.runner.pending_calls": lambda session: ["c1"]},
        lambda kit, stage: kit.test_a_held_session_stops_a_run_before_any_model_or_tool(
            stage, "new input"
        ),
    ),
    "ignores a denial": (
        {
            "openai_agents.runner._apply_decisions": lambda *_: None,
            "_run.Run.before_tool": _lets_every_tool_run,
        },
        lambda kit, stage: kit.test_a_denied_call_is_not_run(stage, "approves"),
    ),
    "takes no turn": (
        {"_run.Run.__aenter__": lambda run: asyncio.to_thread(run.unclaimed)},
        lambda kit, stage: kit.test_of_two_runs_that_overlap_one_is_refused(stage, "in_tool"),
    ),
    "ignores an erasure": (
        {"_run.Run.require_unerased": lambda run: None},
        lambda kit, stage: kit.test_a_message_that_is_erased_during_a_run_stays_erased(
            stage, "in_tool"
        ),
    ),
    "names no owner": (
        {"_shared.Link.lend": lambda link, user: link.ledger.session(link.id, create=True)},
        lambda kit, stage: kit.test_erasing_the_user_reaches_a_first_run_that_failed(stage),
    ),
    "only retracts": (
        {"_shared.Batch.clear": lambda b, reason: b.retract([m.version for m in b.context()])},
        lambda kit, stage: kit.test_a_cleared_chat_reaches_nothing_later(stage),
    ),
    "keeps a plain copy": (
        {"openai_agents.recorder.withheld": lambda request: request},
        lambda kit, stage: kit.test_what_the_host_encrypts_has_no_plain_copy(stage),
    ),
    "passes for protected": (
        {"openai_agents.recorder.refuse_unrecorded": lambda *_: None},
        lambda kit, stage: kit.test_a_bare_store_does_not_pass_for_protected(stage),
    ),
}


class TestTheCasesCatchAnAdapterThat:
    stage = AdapterConformance.stage

    @pytest.mark.parametrize("fault", BREAKS)
    def test_is_broken(self, stage, monkeypatch, fault):
        patches, case = BREAKS[fault]
        for name, broken in patches.items():
            monkeypatch.setattr(f"turnledger.integrations.{name}", broken)
        with pytest.raises((AssertionError, pytest.fail.Exception)):
            case(TestRunner(), stage)
