"""LangGraph's checkpointer interface, over a ledger."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.runtime import Runtime

from turnledger import InvalidArgument, Ledger, SessionHandle
from turnledger.extend import Batch, checked_id
from turnledger.integrations._shared import Links
from turnledger.integrations.langgraph import delete, live_context
from turnledger.integrations.langgraph.events import Paused, Resumed
from turnledger.integrations.langgraph.messages import Unpacker
from turnledger.integrations.langgraph.references import address, load
from turnledger.integrations.langgraph.save import Recording
from turnledger.integrations.langgraph.thread import ROOT, Thread

T = TypeVar("T")

_LABEL = "langgraph"


class Sessions:
    def __init__(self, ledger: Ledger) -> None:
        self._links = Links(ledger)

    def ids(self) -> list[str]:
        return [info.id for info in self._links.ledger.sessions(labels=[_LABEL], limit=None)]

    def read(self, id: str, read: Callable[[Thread], T]) -> T:
        """A thread that has no session reads as an empty one."""
        with self._links.to(id).current() as session:
            return read(session.state(Thread) if session else Thread())

    def write(self, id: str, build: Callable[[SessionHandle, Batch], object]) -> None:
        """The calls follow in a commit of their own, before LangGraph hears that this is saved."""

        def labelled(session: SessionHandle, batch: Batch) -> None:
            if _LABEL not in session.labels:
                batch.label([_LABEL])
            build(session, batch)

        self._links.to(id).write(labelled)
        self._follow_calls(id)

    def begin_run(self, id: str) -> None:
        """Any tool may now run, so no call waits any longer."""
        if self.read(id, lambda thread: bool(thread.waiting)):
            self._links.to(id).write(lambda _, batch: batch.record(Resumed()))
        self._follow_calls(id)

    def pause(self, id: str, checkpoint: str) -> None:
        """A callback also hears of the graphs that a node runs, which may have another saver."""
        if self.read(id, lambda thread: thread.latest.get(ROOT) == checkpoint):
            self.write(id, lambda _, batch: batch.record(Paused()))

    def delete(self, id: str) -> None:
        delete.delete(self._links.ledger, id)
        self._links.forget(id)

    def _follow_calls(self, id: str) -> None:
        link = self._links.to(id)
        with link.current() as session:
            if session and live_context.may_be_behind(session):
                link.write(lambda _, batch: live_context.follow(batch))


class PauseCallback(GraphCallbackHandler):
    raise_error = True

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._thread_ids: dict[UUID | None, str] = {}

    def on_chain_start(
        self, *_: Any, run_id: UUID, metadata: dict[str, Any] | None = None, **__: Any
    ) -> None:
        if metadata and "thread_id" in metadata:
            self._thread_ids[run_id] = str(metadata["thread_id"])

    def on_chain_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._thread_ids.pop(run_id, None)

    on_chain_error = on_chain_end

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        if not event.interrupts and event.run_id in self._thread_ids:
            self._sessions.pause(self._thread_ids[event.run_id], event.checkpoint_id)


class LedgerSaver(BaseCheckpointSaver[int]):
    """Keeps each thread as the session with its id. It is safe to share between threads.

    `channel` is the key of the state that holds the conversation. The default `serde` loads only
    the types that LangGraph lists as safe: to have your own back, pass one that allows them.

    Give a graph `callback` among its callbacks, and calls that `interrupt_before` stops will wait.
    """

    def __init__(
        self, ledger: Ledger, *, channel: str = "messages", serde: SerializerProtocol | None = None
    ) -> None:
        self._sessions = Sessions(ledger)
        if isinstance(serde, EncryptedSerializer):
            raise InvalidArgument(
                "Messages and JSON values do not pass through the serializer, so it would not "
                "encrypt them. Leave it out, and encrypt the store's disk."
            )
        super().__init__(serde=serde or JsonPlusSerializer(allowed_msgpack_modules=None))
        self._channel = checked_id(channel, "channel")
        self.callback: BaseCallbackHandler = PauseCallback(self._sessions)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if _begins_a_run(config):
            self._sessions.begin_run(_thread_id(config))
        return self._get(_thread_id(config), _namespace(config), get_checkpoint_id(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Newest first. With no thread named, it reads every thread that the ledger can see."""
        named = config.get("configurable", {}) if config else {}
        ids = [str(named["thread_id"])] if "thread_id" in named else self._sessions.ids()
        end = get_checkpoint_id(before) if before else None

        def matching(thread_id: str, thread: Thread) -> builtins.list[tuple[str, str, str]]:
            return [
                (id, thread_id, namespace)
                for (namespace, id), step in thread.steps.items()
                if step.checkpoint and (not end or id < end)
                if named.get("checkpoint_ns") in (None, namespace)
                if (named.get("checkpoint_id") or id) == id
                if not filter or self._has(step.checkpoint.metadata, filter)
            ]

        keys = [key for id in ids for key in self._sessions.read(id, partial(matching, id))]
        found = (self._get(thread, space, id) for id, thread, space in sorted(keys, reverse=True))
        yield from islice((each for each in found if each), limit and max(limit, 0))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        place = _namespace(config), get_checkpoint_id(config) or None
        merged = get_checkpoint_metadata(config, metadata)
        self._record(config, lambda into: into.checkpoint(*place, checkpoint, merged, new_versions))
        return address(config["configurable"]["thread_id"], place[0], checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        place = _namespace(config), config["configurable"]["checkpoint_id"]
        self._record(config, lambda into: into.writes(*place, task_id, task_path, writes))

    def delete_thread(self, thread_id: str) -> None:
        """Erase it for good, except for what a fork of its session inherits, and free its id."""
        self._sessions.delete(str(thread_id))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while each := await asyncio.to_thread(lambda: next(found, None)):
            yield each

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    def _get(self, thread_id: str, namespace: str, id: str | None) -> CheckpointTuple | None:
        def read(thread: Thread) -> CheckpointTuple | None:
            step = thread.step(namespace, id) if id else thread.last_step(namespace)
            return load(thread_id, thread, step, self.serde)

        return self._sessions.read(thread_id, read)

    def _record(self, config: RunnableConfig, record: Callable[[Recording], None]) -> None:
        self._sessions.write(
            _thread_id(config),
            lambda session, batch: record(Recording(session, batch, self._channel, self.serde)),
        )

    def _has(self, packed: Any, wanted: dict[str, Any]) -> bool:
        metadata = Unpacker(self.serde).unpack(packed)
        return all(metadata.get(key) == value for key, value in wanted.items())


def _begins_a_run(config: RunnableConfig) -> bool:
    """A resume by interrupt id saves nothing before its tools run, but every run loads first.

    Only a run has a `Runtime`. A look at the state has none.
    """
    given = config["configurable"].values()
    return _namespace(config) == ROOT and any(isinstance(value, Runtime) for value in given)


def _thread_id(config: RunnableConfig) -> str:
    return str(config["configurable"]["thread_id"])


def _namespace(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_ns") or ROOT
