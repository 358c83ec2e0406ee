"""Random histories from every feature and adapter, erased at random. Each text is a marker.

The model knows only where each marker was first said and by whom. It never reads a receipt.
"""

import asyncio
import json
import os
import random
import re
from base64 import b64decode
from contextlib import suppress
from typing import NamedTuple

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from pydantic_ai.models.function import FunctionModel

from support import graphs
from support.agent_files import ClaudeCode
from support.conversation import assistant, context, result, system, user, valid_renderings
from support.guarding import Scripted, ask, chat
from support.traces import stored_bytes
from turnledger import Conflict, ContextGuard, Erased, KeyReused, Ledger, SessionErased, ToolCall
from turnledger.integrations.langgraph import with_ledger
from turnledger.integrations.openai_agents import LedgerRunner, LedgerSession
from turnledger.integrations.pydantic_ai import LedgerConversationStore

FULL = os.environ.get("TURNLEDGER_TEST_FAULTS") == "full"
SEEDS, STEPS = (12, 70) if FULL else (1, 45)
STORES = ("sqlite", "jsonl", "postgres")
USERS = ("alicezq", "bobzq", "carolzq")

MARKER = re.compile(r"zqmark\d{5}zq")


class Origin(NamedTuple):
    """`home` is what it goes whole with: a conversation, a work, or an imported file."""

    home: str
    user: str
    actor: str | None = None
    cites: str | None = None


class Query(MessagesState):
    query: str


class World:
    def __init__(self, ledger, seed):
        self.ledger, self.random = ledger, random.Random(seed)
        self.origins, self.doomed, self.homes, self.owners = {}, set(), {}, {}
        self.plain, self.retries, self.files = [], [], []
        self.count, self.ended, self.was_interrupted = 0, set(), False

    def name(self, kind):
        self.count += 1
        return f"{kind}-{self.count}"

    def mark(self, id, **more):
        marker = f"zqmark{len(self.origins):05}zq"
        self.origins[marker] = Origin(self.homes[id], self.owners[id], **more)
        return marker

    def begin(self, id, owner=None, home=None):
        self.homes[id], self.owners[id] = home or id, owner or self.random.choice(USERS)
        return id

    def living(self):
        return [id for id in self.homes if self.homes[id] not in self.ended]

    def session(self):
        """One of the host's own that can go on."""
        ids = [id for id in self.plain if id in self.living()]
        if ids and self.random.random() < 0.85:
            return self.ledger.resume(self.random.choice(ids))
        self.plain.append(id := self.begin(self.name("chat")))
        details = {"title": self.mark(id), "labels": {"topic": self.mark(id)}}
        session = self.ledger.create(id, user=self.owners[id], **details)
        session.append(system(self.mark(id)), user(self.mark(id)), assistant(self.mark(id)))
        return session

    def of_kind(self, kind):
        ids = [id for id in self.living() if id.startswith(kind)]
        return self.random.choice(ids) if ids else self.begin(self.name(kind))

    def sent(self, request):
        assert not self.doomed & markers(repr(request)), "a later request has erased text"

    def perhaps_erase(self, id):
        """Called from within a run. What the run says after that may never be stored."""
        if self.random.random() < 0.3:
            self.was_interrupted = True
            self.erase_session(id) if self.random.random() < 0.3 else self.erase_message(id)

    def running(self, id, run):
        first, self.was_interrupted = len(self.origins), False
        try:
            run()
        except (Erased, SessionErased, Conflict):
            assert self.was_interrupted
        if self.was_interrupted:
            said = set(list(self.origins)[first:]) - self.doomed - self.stored()
            self.origins |= dict.fromkeys(said)
            if self.homes[id] in self.ended:
                self.doom(lambda origin: origin.home == self.homes[id])

    def talk(self):
        session, key = self.session(), self.name("key")
        asked = user(self.mark(session.id))
        session.append(asked, key=key)
        session.append(assistant(self.mark(session.id)))
        self.retries.append((session.id, asked, key))

    def call_a_tool(self):
        session, id = self.session(), self.name("call")
        call = ToolCall(id, "refund", json.dumps({"order": self.mark(session.id)}))
        session.append(user(self.mark(session.id)), assistant(tool_calls=[call]))
        session.request_approval(id, reason=self.mark(session.id))
        actor, approved = self.random.choice(USERS), self.random.random() < 0.5
        theirs = self.ledger.acting_as(actor).session(session.id)
        theirs.decide(id, approved=approved, reason=self.mark(session.id, actor=actor))
        session.refresh()
        if approved:
            session.append(result(id, self.mark(session.id)))
        session.append(assistant(self.mark(session.id)))

    def remember(self):
        session = self.session()
        cited = self.random.choice([None, *(m for m in session.context() if is_one_marker(m))])
        text = self.mark(session.id, cites=cited and cited.text)
        session.remember(text, shared=self.random.random() < 0.6, cites=cited or ())
        session.checkpoint(state=self.mark(session.id))

    def brief(self):
        session = self.session()
        briefing = self.ledger.briefing(user=session.user)
        self.sent(briefing)
        if briefing and self.random.random() < 0.5:
            session.append(context(briefing), user(self.mark(session.id)))
        else:
            session.inject(briefing)
            session.append(user(self.mark(session.id)))
        session.append(assistant(self.mark(session.id)))

    def compact(self):
        self.session().compact(keep_turns=1)

    def fork(self):
        session = self.session()
        self.plain.append(self.begin(session.fork(self.name("fork")).id, session.user))

    def hand_off(self):
        session = self.session()
        self.plain.remove(session.id)
        self.plain.append(self.begin(session.handoff(self.name("next")).id, session.user))

    def ask_the_guard(self):
        session, moves = self.session(), self.random.random() < 0.5
        first, owner = session.id, session.user
        session.append(*chat(6 * moves), user(self.mark(first)))
        options = {"compaction": "handoff", "threshold": 0.05, "keep_turns": 1} if moves else {}

        def reply():
            self.sent(model.requests[-1])
            if session.id != first:
                self.plain[self.plain.index(first)] = self.begin(
                    session.id, owner, self.homes[first]
                )
            self.perhaps_erase(session.id)
            return self.mark(session.id)

        model, briefing = Scripted(reply), self.ledger.briefing(user=owner, budget=200)
        guard = ContextGuard(20_000, **options)
        self.running(first, lambda: ask(guard, session, model, system=briefing))

    def delegate(self):
        name = self.begin(self.name("work"))
        work = self.ledger.work(name, user=self.owners[name])
        work.plan(self.mark(name), tasks={"T1": self.mark(name)})
        child = work.delegate("T1", agent="helper")
        self.begin(child.id, child.user, name)
        child.inject(work.briefing())
        child.append(user(self.mark(child.id)), assistant(self.mark(child.id)))

    def import_a_file(self):
        file = ClaudeCode(id := self.begin(self.name("claude")))
        file.user(self.mark(id))
        file.assistant(self.mark(id))
        child = self.begin(f"agent-x-{id}", self.owners[id], id)
        file.user(self.mark(child), after=None, isSidechain=True, agentId="x")
        self.ledger.import_file(file.write(), user=self.owners[id])
        self.files.append(file.path)

    def run_openai_agents(self):
        id = self.of_kind("openai")

        def track(order: str) -> str:
            self.perhaps_erase(id)
            return self.mark(id)

        call = function_call("track", {"order": "17"}, call_id=self.name("call"))
        model = ScriptedModel([[call], [assistant_message("Tracked.")]])
        agent = agents.Agent("Support", model=model, tools=[agents.function_tool(track)])
        options = {"run_config": agents.RunConfig(tracing_disabled=True)}
        session = LedgerSession(id, self.ledger, user=self.owners[id], unanswered="unknown")
        before = set(self.doomed)
        self.running(
            id,
            lambda: asyncio.run(LedgerRunner.run(agent, self.mark(id), session=session, **options)),
        )
        assert not before & markers(repr([each.input for each in model.calls]))

    def run_pydantic_ai(self):
        id = self.of_kind("pydantic")

        def reply(messages, info):
            self.sent(messages)
            self.perhaps_erase(id)
            return pydantic_ai.ModelResponse([pydantic_ai.TextPart(self.mark(id))])

        store, agent = LedgerConversationStore(self.ledger), pydantic_ai.Agent(FunctionModel(reply))
        where = {"conversation_id": id, "scope": self.owners[id]}
        self.running(id, lambda: asyncio.run(store.run(agent, self.mark(id), **where)))

    def run_langgraph(self):
        id = self.of_kind("graph")

        def copy(state):
            return {"query": f"Question: {state['messages'][-1].text}"}

        def reply(state):
            self.sent(state)
            self.perhaps_erase(id)
            return {"messages": [AIMessage(self.mark(id))]}

        graph = graphs.chain(None, copy, reply, state=Query)
        graph = with_ledger(graph, self.ledger.for_user(self.owners[id]))
        config = {"configurable": {"thread_id": id}}
        self.running(id, lambda: graph.invoke({"messages": [("user", self.mark(id))]}, config))

    def doom(self, test):
        self.doomed |= {
            marker for marker, origin in self.origins.items() if origin and test(origin)
        }
        while (
            more := {m for m, o in self.origins.items() if o and o.cites in self.doomed}
            - self.doomed
        ):
            self.doomed |= more

    def erase_message(self, id=None):
        id = id or self.random.choice(
            [i for i in self.living() if not i.startswith("work")] or [None]
        )
        if said := id and list(filter(is_one_marker, self.ledger.session(id).history())):
            message = self.random.choice(said)
            self.ledger.erase(session_id=id, versions=[message.version])
            self.doomed.add(message.text)
            self.doom(lambda origin: False)

    def erase_session(self, id=None):
        wholes = [i for i in self.living() if not self.homes[i].startswith(("work", "claude"))]
        wholes += [i for i in self.living() if i.startswith(("work", "claude"))]
        if id := id or self.random.choice(wholes or [None]):
            self.ledger.erase(**{"work" if id.startswith("work") else "session_id": id})
            self.end({self.homes[id]})

    def erase_user(self):
        name = self.random.choice(USERS)
        self.ledger.erase(user=name)
        self.end({self.homes[id] for id in self.homes if self.owners[id] == name})
        self.doom(lambda origin: origin.actor == name)
        assert name not in repr(list(self.ledger.events()))

    def end(self, homes):
        self.ended |= homes
        self.doom(lambda origin: origin.home in homes)

    def try_to_undo_it(self):
        for id, asked, key in self.retries:
            if asked.text in self.doomed:
                session = self.ledger.session(id, create=True)
                try:
                    assert session.append(asked, key=key).duplicate
                except KeyReused:
                    assert self.ledger.events(session_id=id, limit=1)[0].stream.generation > 1
        for path in self.files:
            self.ledger.import_file(path, user=self.random.choice([None, *USERS]))

    def stored(self):
        return markers(repr([event.data for event in self.ledger.events()]))

    def check(self):
        due = {marker for marker, origin in self.origins.items() if origin} - self.doomed
        stored = self.stored()
        assert {m: self.origins[m] for m in stored & self.doomed} == {}, "left"
        assert {m: self.origins[m] for m in due - stored} == {}, "lost"

    def check_every_door(self, url, folder):
        ledger, shown = self.ledger, []
        for info in ledger.sessions(limit=None):
            session = ledger.session(info.id)
            shown += [info, ledger.markdown(info.id), session.note(), session.snapshots()]
            shown += (
                [] if session.open_calls or not session.context() else valid_renderings(session)
            )
            shown += ledger.export(session_id=info.id)
            for number in filter(None, (call.number for call in ledger.calls(info.id))):
                with suppress(Erased):
                    shown.append(ledger.request(info.id, number))
        for name in USERS:
            shown += [ledger.briefing(user=name), *ledger.export(user=name)]
        shown += [ledger.knowledge(superseded=True), ledger.export_erasures()]
        shown.append(ledger.search(" ".join(self.doomed), limit=1000))
        assert not self.doomed & markers(repr(shown))
        ledger.notes(folder / "notes")
        for path in self.files:
            path.unlink()
        assert not self.doomed & markers(stored_bytes(url, folder).decode("latin-1"))
        assert ledger.verify(all_tenants=True).ok


def is_one_marker(message):
    return bool(MARKER.fullmatch(message.text))


def markers(text):
    """Also those in a dump's hex, and in a framework's serialized values."""
    hidden = [bytes.fromhex(each) for each in re.findall(r"\\x((?:[0-9a-f]{2}){14,})", text)]
    hidden += map(b64decode, re.findall(r"'msgpack', '([^']*)'", text))
    return set(MARKER.findall(text + repr(hidden)))


WRITES = (
    *(World.talk, World.call_a_tool, World.remember, World.brief, World.compact, World.fork),
    *(World.hand_off, World.ask_the_guard, World.delegate, World.import_a_file),
    *(World.run_openai_agents, World.run_pydantic_ai, World.run_langgraph),
)
ERASURES = (*[World.erase_message] * 5, *[World.erase_session] * 2, World.erase_user)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("store", STORES)
def test_erasure_takes_every_marker_that_it_should_and_no_other(request, tmp_path, store, seed):
    url = request.getfixturevalue(f"{store}_url")
    with Ledger(url) as ledger:
        world = World(ledger, f"{store} {seed}")
        steps = [*WRITES, *WRITES, *ERASURES]
        steps += world.random.choices([*WRITES, *WRITES, *ERASURES], k=STEPS - len(steps))
        world.random.shuffle(steps)
        for step in (*world.random.sample(WRITES, 5), *steps):
            before = len(world.doomed)
            step(world)
            if len(world.doomed) > before:
                world.check()
        world.try_to_undo_it()
        world.check()
        assert world.doomed and len(world.doomed) < len(world.origins)
        world.check_every_door(url, tmp_path)
