import asyncio
import json

from agents import Agent, Runner, RunState, Usage, function_tool
from agents.extensions.memory.encrypt_session import EncryptedSession
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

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


class TestRunner(AdapterConformance):
    lacks = {"state": "A session holds only JSON items."}

    async def drive(self, agent, input, session):
        return await LedgerRunner.run(agent, input, session=session)

    def go(self, scene, input, *, paused=None, approving=False, wrap=lambda session: session):
        async def run():
            agent, given = agent_for(scene), input
            if paused:
                given = await RunState.from_string(agent, paused)
                for item in given.get_interruptions() if approving else ():
                    given.approve(item)
            result = await self.drive(agent, given, wrap(session_for(scene)))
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
    async def drive(self, agent, input, session):
        async with LedgerRunner.run_streamed(agent, input, session=session) as result:
            async for _ in result.stream_events():
                pass
        return result
