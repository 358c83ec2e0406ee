"""Sessions of the OpenAI Agents SDK, under its own runner and compaction."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

from agents import Agent, RunConfig, Runner, SQLiteSession, function_tool
from agents.extensions.memory.encrypt_session import EncryptedSession
from agents.extensions.memory.sqlalchemy_session import SQLAlchemySession
from agents.items import TResponseOutputItem
from agents.memory import OpenAIResponsesCompactionSession, Session, SessionABC
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai import AsyncOpenAI
from sqlalchemy import event
from sqlalchemy.ext.asyncio import create_async_engine

from turnledger import Ledger
from turnledger.integrations.openai_agents import LedgerRunner, LedgerSession

from ..store import REQUEST, SESSION, Fault, Store, Tool, is_from_user
from .ledger import fill_views, open_calls, replays


class AgentsStore(Store):
    runner: Any = Runner

    @abstractmethod
    def connect(self) -> Session: ...

    def open(self) -> None:
        self.loop = self.cleanup.enter_context(asyncio.Runner())
        self.session = self.connect()
        if self.encrypted:
            self.session = EncryptedSession(SESSION, cast(SessionABC, self.session), "not a secret")

    def read(self) -> list[str]:
        said = (item["content"] for item in self._items())
        return [text if isinstance(text, str) else text[0]["text"] for text in said]

    def append(self, number: int, text: str) -> None:
        item: Any = {"role": "user" if is_from_user(number) else "assistant", "content": text}
        self.loop.run(self.session.add_items([item]))

    def reply(self, compose: Callable[[], str]) -> None:
        model = ScriptedModel([ModelStep.respond(lambda _: [assistant_message(compose())])])
        self._start(Agent("Support", model=model), [])

    def run_agent(self, refund: Tool) -> None:
        self._run(REQUEST, function_call("refund", {}, call_id="c1"), refund)

    def recorded_calls(self) -> list[str]:
        return [item["name"] for item in self._items() if item.get("type") == "function_call"]

    def resume_agent(self, refund: Tool) -> None:
        self._run("Carry on", assistant_message("Done."), refund)

    def compact(self, summary: str) -> None:
        async def compact(**request: object) -> SimpleNamespace:
            return SimpleNamespace(output=[{"role": "assistant", "content": summary}])

        client = cast(AsyncOpenAI, SimpleNamespace(responses=SimpleNamespace(compact=compact)))
        compacting = OpenAIResponsesCompactionSession(
            SESSION, self.session, client=client, compaction_mode="input"
        )
        self.loop.run(compacting.run_compaction({"force": True}))

    def erase(self) -> None:
        self.loop.run(self.session.clear_session())

    def _items(self) -> list[dict[str, Any]]:
        return [dict(item) for item in self.loop.run(self.session.get_items())]

    def _run(self, prompt: str, answer: TResponseOutputItem, refund: Tool) -> None:
        tool = function_tool(refund, name_override="refund")
        self._start(Agent("Support", model=ScriptedModel([[answer]]), tools=[tool]), prompt)

    def _start(self, agent: Agent[Any], prompt: str | list[Any]) -> None:
        untraced = RunConfig(tracing_disabled=True)
        self.loop.run(self.runner.run(agent, prompt, session=self.session, run_config=untraced))


class SQLiteSessionStore(AgentsStore):
    title = "OpenAI `SQLiteSession`"
    can_encrypt = True

    def connect(self) -> Session:
        session = SQLiteSession(SESSION, self.path)
        self.cleanup.callback(session.close)
        return session


class SQLAlchemySessionStore(AgentsStore):
    title = "OpenAI `SQLAlchemySession`"
    can_encrypt = True

    def connect(self) -> Session:
        engine = create_async_engine(f"sqlite+aiosqlite:///{self.path}")
        self.cleanup.callback(lambda: self.loop.run(engine.dispose()))
        event.listen(
            engine.sync_engine,
            "connect",
            lambda connection, record: connection.execute("PRAGMA secure_delete=ON").close(),
        )
        return SQLAlchemySession(SESSION, engine=engine, create_tables=True)


class LedgerSessionStore(AgentsStore):
    title = "Turnledger `LedgerSession`"
    promises = frozenset(Fault) - {Fault.RETRY}
    runner = LedgerRunner

    def connect(self) -> Session:
        self.ledger = self.cleanup.enter_context(Ledger(f"sqlite:///{self.path}"))
        # With a short lease, the next run meets the hold and not the dead worker's turn.
        return LedgerSession(SESSION, self.ledger, lease=1, wait=3)

    def recorded_calls(self) -> list[str]:
        return open_calls(self.ledger)

    def past_views(self) -> list[list[str]]:
        return replays(self.ledger)

    def erase(self) -> None:
        fill_views(self.ledger)
        self.ledger.erase(session_id=SESSION)
