"""LangGraph's checkpointer interface, over a ledger, and the one call that sets a graph up."""

import asyncio
import builtins
import copy
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any, Literal, TypeVar

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime
from langgraph.types import Command

from turnledger import (
    CallConflict,
    InvalidArgument,
    Ledger,
    SessionBusy,
    SessionErased,
    SessionHandle,
)
from turnledger.extend import Batch, checked_id, in_thread
from turnledger.integrations._run import Run, Terms
from turnledger.integrations._shared import Links, awaiting_locals
from turnledger.integrations.langgraph import answers, callbacks, delete, history, live_context
from turnledger.integrations.langgraph.callbacks import Part, Start
from turnledger.integrations.langgraph.messages import Unpacker
from turnledger.integrations.langgraph.references import address, load
from turnledger.integrations.langgraph.run import GraphRun, Loop, results_in
from turnledger.integrations.langgraph.save import LABEL, Form, Recording
from turnledger.integrations.langgraph.serializers import conceals, default_serializer
from turnledger.integrations.langgraph.thread import ROOT, Step, Thread

T = TypeVar("T")
G = TypeVar("G", bound=Pregel[Any, Any, Any, Any])

_DURABILITY = "__pregel_durability"
_KEY = "turn_key"
_RUN = "__turnledger_run"
_STEPPER = "langgraph.pregel._loop"
_BEFORE_ANY_STEP = -2


def with_ledger(
    graph: G,
    ledger: Ledger,
    *,
    channel: str = "messages",
    serde: SerializerProtocol | None = None,
    user_key: str | None = "user_id",
    wait: float = 0,
    lease: float = 60,
    unanswered: Literal["hold", "unknown"] = "hold",
    accept_unrecorded_calls: bool = False,
) -> G:
    """A copy of a compiled graph, each of whose runs is a turn with its model calls recorded.

    `wait`, `lease` and `unanswered` are as in `session.turn`, and the rest as in `LedgerSaver`.
    A config's `turn_key` names a run's input, and raises `TurnAnswered` if that has been run.
    """
    if not isinstance(graph, Pregel):
        raise InvalidArgument(f"Give a compiled graph, not a {type(graph).__name__}.")
    saver = LedgerSaver(
        ledger,
        channel=channel,
        serde=serde,
        user_key=user_key,
        unanswered=unanswered,
        accept_unrecorded_calls=accept_unrecorded_calls,
    )
    made = copy.copy(graph)
    made.checkpointer = saver
    saver._graph, saver._terms = made, Terms(wait, lease, unanswered)
    return made


class LedgerSaver(BaseCheckpointSaver[int]):
    """Keeps each thread as the session with its id. It is safe to share between threads.

    `channel` is the key of the state that holds the conversation, and `user_key` the key of a
    config's `configurable` that names the thread's user. Alone, it claims no turn: of two runs
    that overlap, the one that falls behind is stopped. `with_ledger` refuses the second at once.

    The default `serde` loads only the data classes that the program has imported. One that you pass
    loads whatever it allows, and a bare `JsonPlusSerializer()` allows everything.
    `accept_unrecorded_calls` lets a tool run although no checkpoint holds its call.

    The live context follows the latest checkpoint, and a subgraph that carries the conversation on.
    Any other subgraph's messages are in the history and in search. When one call interrupts a
    `ToolNode`, finished calls keep their tools' own results, without what `wrap_tool_call` made of
    them, and a tool that returned a `Command` holds the session.
    """

    def __init__(
        self,
        ledger: Ledger,
        *,
        channel: str = "messages",
        serde: SerializerProtocol | None = None,
        user_key: str | None = "user_id",
        unanswered: Literal["hold", "unknown"] = "hold",
        accept_unrecorded_calls: bool = False,
    ) -> None:
        self._links = Links(ledger)
        super().__init__(serde=serde or default_serializer())
        self._channel, self._sealed = checked_id(channel, "channel"), conceals(self.serde)
        self._user_key, self._accepts_unrecorded = user_key, accept_unrecorded_calls
        self._terms = Terms(unanswered=unanswered)
        self._graph: Pregel[Any, Any, Any, Any] | None = None
        self._runs: dict[GraphRun, str] = {}
        callbacks.register()
        self.callback = BaseCallbackHandler()
        """It does nothing. Programs that were written for 0.1.0 give it to their graphs."""

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self._begins_a_run(config):
            start, run = self._new_run(config)
            run.run.__enter__() if self._graph else run.run.unclaimed()
            for skip in self._begin(config, start, run):
                run.graph.update_state(*skip)
        return self._loaded(config, self._get(config))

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
        ids = [str(named["thread_id"])] if "thread_id" in named else self._thread_ids(named)
        end = get_checkpoint_id(before) if before else None

        def at(thread_id: str, namespace: str = ROOT, id: str | None = None) -> RunnableConfig:
            place = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id}
            return {"configurable": named | place}

        def matching(thread_id: str, thread: Thread) -> builtins.list[tuple[str, str, str]]:
            return [
                (id, thread_id, namespace)
                for (namespace, id), step in thread.kept_steps()
                if not end or id < end
                if named.get("checkpoint_ns") in (None, namespace)
                if (named.get("checkpoint_id") or id) == id
                if not filter or self._has(step, filter)
            ]

        keys = [key for id in ids for key in self._read(at(id), partial(matching, id))]
        found = (self._get(at(thread, space, id)) for id, thread, space in sorted(keys)[::-1])
        listed = islice((each for each in found if each), limit and max(limit, 0))
        first = next(listed, None)
        if config and before and limit == 1:  # This is how a subgraph loads in a replay.
            self._loaded(config, first)
        yield from [first] if first else []
        yield from listed

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        namespace, parent = _namespace(config), get_checkpoint_id(config) or None
        merged = get_checkpoint_metadata(config, metadata)
        if parent and metadata.get("source") == "update":
            self._require_stored(config, namespace, parent)
        self._record(
            config,
            lambda into: into.checkpoint(namespace, parent, checkpoint, merged, new_versions),
            root=checkpoint["id"] if namespace == ROOT else None,
            is_update=metadata.get("source") == "update",
        )
        if loop := self._loop(config):
            loop.run.note_saved(loop, metadata["step"])
        return address(config["configurable"]["thread_id"], namespace, checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        place = _namespace(config), config["configurable"]["checkpoint_id"]
        if (run := self._run(config)) and any(name == INTERRUPT and v for name, v in writes):
            run.is_interrupted = True
        self._record(
            config, lambda into: into.writes(*place, task_id, task_path, writes), is_update=True
        )

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """It reads through dropped checkpoints, whose writes a `DeltaChannel` still needs."""

        def read(thread: Thread) -> Mapping[str, DeltaChannelHistory]:
            whole = _EveryCheckpoint(thread, self.serde)
            return whole.get_delta_channel_history(config=config, channels=channels)

        return self._read(config, read)

    def delete_thread(self, thread_id: str) -> None:
        """Erase it for good, except for what a fork of its session inherits, and free its id."""
        delete.delete(self._links.ledger, str(thread_id))
        self._links.forget(str(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Drop those runs' checkpoints from every thread. The sessions' history keeps them."""
        wanted = [{"run_id": str(id)} for id in run_ids]
        for id in self._thread_ids({}) if wanted else ():
            self._drop(id, lambda _, step: any(self._has(step, each) for each in wanted))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Drop all but each graph's latest checkpoint. With "delete", it is `delete_thread`."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidArgument(f'strategy is "keep_latest" or "delete", not {strategy!r}.')
        for id in map(str, [thread_ids] if isinstance(thread_ids, str) else thread_ids):
            if strategy == "delete":
                self.delete_thread(id)
            else:
                self._drop(id, lambda thread, step: not thread.is_latest(step))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The copy has the same user, and erasing a message of the source erases it there too."""
        ledger, source = self._links.ledger, str(source_thread_id)
        if ledger.exists(source):
            history.copy(ledger.session(source), self._links.to(str(target_thread_id)), self._form)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self._begins_a_run(config):
            start, run = self._new_run(config)
            await (run.run.__aenter__() if self._graph else in_thread(run.run.unclaimed))
            for skip in await in_thread(partial(self._begin, config, start, run)):
                await run.graph.aupdate_state(*skip)
        return self._loaded(config, await self._aside(config, partial(self._get, config)))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while each := await self._aside(config or {}, lambda: next(found, None)):
            yield each

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        put = partial(self.put, config, checkpoint, metadata, new_versions)
        return await self._aside(config, put)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await self._aside(config, partial(self.put_writes, config, writes, task_id, task_path))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        read = partial(self.get_delta_channel_history, config=config, channels=channels)
        return await self._aside(config, read)

    async def adelete_thread(self, thread_id: str) -> None:
        await in_thread(partial(self.delete_thread, thread_id))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await in_thread(partial(self.delete_for_runs, run_ids))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await in_thread(partial(self.prune, thread_ids, strategy=strategy))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await in_thread(partial(self.copy_thread, source_thread_id, target_thread_id))

    @property
    def _form(self) -> Form:
        """LangGraph may swap the serializer of a copy of this saver."""
        return Form(self._channel, self.serde, self._sealed)

    def _begins_a_run(self, config: RunnableConfig) -> bool:
        """Every run loads first, with a `Runtime` that is not a task's. A look has none."""
        runtime = _runtime(config)
        is_root = runtime and not runtime.execution_info and _namespace(config) == ROOT
        return bool(is_root) and not self._loop(config)

    def _new_run(self, config: RunnableConfig) -> tuple[Start, GraphRun]:
        # A bare saver is never told its graph, and must know which nodes can pass a call over.
        running = awaiting_locals(Pregel.__module__, "stream", "astream")
        graph = self._graph or next((names["self"] for names in running), None)
        if not (start := callbacks.starting()) or graph is None:
            raise InvalidArgument(
                "LangChain's callbacks did not report this run, so the saver could not see its "
                "tools start. Run the graph with invoke(), stream() or their async twins."
            )
        opening = start.input is not None and not isinstance(start.input, Command)
        # New input at an earlier checkpoint leaves behind whatever waits at the latest.
        is_new = opening and not get_checkpoint_id(config)
        answered = results_in(start.input, self._channel) if opening else []
        link, user = self._links.to(_thread_id(config)), self._user(config)
        terms = self._terms._replace(key=config["configurable"].get(_KEY))
        if terms.key is not None and not self._graph:
            raise InvalidArgument(f"A saver alone claims no turn. For {_KEY}, use with_ledger().")
        entering = awaiting_locals(_STEPPER, "__enter__", "__aenter__")
        run = GraphRun(
            Run(link, terms, user=user, opening=is_new, answering=lambda _: answered),
            graph,
            self._form,
            opening=opening,
            accepts_unrecorded=self._accepts_unrecorded,
            stepper=next((names["self"] for names in entering), None),
        )
        return start, run

    def _begin(
        self, config: RunnableConfig, start: Start, run: GraphRun
    ) -> builtins.list[tuple[RunnableConfig, dict[str, Any], str]]:
        """Returns the update that stands in for each step which the ledger has answered."""
        id = _thread_id(config)
        run.root = self._add_loop(config, run)
        # From here on, however the graph's run ends, its callback ends the turn.
        callbacks.watch(start, Part(run, loop=run.root))
        self._runs[run], run.on_end = id, partial(self._runs.pop, run)
        if run.run.is_repeated:  # The thread has this input, from a run that failed.
            run.drop_input()
        settled = run.begin(get_checkpoint_id(config))
        if not run.given or run.is_opening:
            return []
        own = {"thread_id": id, _RUN: run}
        state = run.graph.get_state({"configurable": own}, subgraphs=True)
        skips: builtins.list[tuple[RunnableConfig, dict[str, Any], str]] = [
            ({"configurable": place | own}, {self._channel: settled[place["checkpoint_id"]]}, node)
            for target, node in answers.tool_steps(run.graph, state, settled)
            if (place := target["configurable"])
        ]
        if not (skips or answers.has_a_tool_node(run.graph)):
            raise CallConflict(
                f"Call {min(run.given)} of thread {id} has a result in the ledger, and this graph "
                "has no ToolNode, so its own node could run it again. Resolve or deny the "
                "response's other calls too. If all have results, they end get_state()'s messages: "
                "give them to update_state(), with as_node= the node that runs tools."
            )
        return skips

    def _loaded(
        self, config: RunnableConfig, found: CheckpointTuple | None
    ) -> CheckpointTuple | None:
        """A subgraph's first load is what shows that the chain which has just started is one."""
        start = callbacks.starting()
        part = start and callbacks.part_of(start)
        is_new = part and not (part.loop or part.is_node) and not self._loop(config)
        if part and is_new and _runtime(config) and part.run in self._runs_of(config):
            part.loop = self._add_loop(config, part.run)
        if (loop := self._loop(config)) and loop.saved is None:
            loop.saved = found.metadata["step"] if found else _BEFORE_ANY_STEP
        return found

    def _add_loop(self, config: RunnableConfig, run: GraphRun) -> Loop:
        runtime = _runtime(config)
        loop = Loop(run, saves_steps=config["configurable"].get(_DURABILITY) != "exit")
        run.loops[id(runtime)] = runtime, loop
        return loop

    def _runs_of(self, config: RunnableConfig) -> builtins.list[GraphRun]:
        wanted = str(config.get("configurable", {}).get("thread_id"))
        return [run for run, id in self._runs.copy().items() if id == wanted]

    def _loop(self, config: RunnableConfig) -> Loop | None:
        key = id(_runtime(config))
        return next((run.loops[key][1] for run in self._runs_of(config) if key in run.loops), None)

    def _run(self, config: RunnableConfig) -> GraphRun | None:
        if loop := self._loop(config):
            return loop.run
        named = config.get("configurable", {}).get(_RUN)
        return named or (next(reversed(self._runs_of(config)), None) if _runtime(config) else None)

    async def _aside(self, config: RunnableConfig, work: Callable[[], T]) -> T:
        if not (run := self._run(config)) or run.has_ended:
            return await in_thread(work)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(run.executor, copy_context().run, work)

    def _user(self, config: RunnableConfig) -> str | None:
        user = config.get("configurable", {}).get(self._user_key or "")
        return None if user is None else str(user)

    def _thread_ids(self, named: dict[str, Any]) -> builtins.list[str]:
        user = self._user({"configurable": named})
        found = self._links.ledger.sessions(labels=[LABEL], user=user, limit=None)
        return [info.id for info in found]

    def _read(self, config: RunnableConfig, read: Callable[[Thread], T]) -> T:
        """A thread that has no session reads as an empty one."""
        if run := self._run(config):
            return run.read(read)
        with self._links.to(_thread_id(config)).current(user=self._user(config)) as session:
            return read(session.state(Thread) if session else Thread())

    def _get(self, config: RunnableConfig) -> CheckpointTuple | None:
        def read(thread: Thread) -> CheckpointTuple | None:
            step = _step(thread, config)
            return None if step.is_dropped else load(_thread_id(config), thread, step, self.serde)

        return self._read(config, read)

    def _require_stored(self, config: RunnableConfig, namespace: str, id: str) -> None:
        """`update_state` saves again all that it has read."""
        if not self._read(config, lambda thread: thread.step(namespace, id).checkpoint):
            raise SessionErased(
                f"Thread {_thread_id(config)} does not have checkpoint {id}, which may have been "
                "erased, so the update was not stored. Read the state again."
            )

    def _record(
        self,
        config: RunnableConfig,
        record: Callable[[Recording], None],
        root: str | None = None,
        *,
        is_update: bool,
    ) -> None:
        """The calls follow in a commit of their own, before LangGraph hears that this is saved.

        It `is_update` if, outside a run, it would have come from `update_state`.
        """

        def build(session: SessionHandle, batch: Batch) -> None:
            record(Recording(session, batch, self._form, is_input=is_update and not run))

        if run := self._run(config):
            return run.save(build, root)
        if _runtime(config):
            raise SessionBusy(f"This run of thread {_thread_id(config)} has ended.")
        link = self._links.to(_thread_id(config))
        link.write(build, user=self._user(config))
        return live_context.keep_up(link)

    def _drop(self, id: str, is_chosen: Callable[[Thread, Step], bool]) -> None:
        def chosen(thread: Thread) -> builtins.list[tuple[str, str]]:
            return [key for key, step in thread.kept_steps() if is_chosen(thread, step)]

        history.drop(self._links.to(id), self._read({"configurable": {"thread_id": id}}, chosen))

    def _has(self, step: Step, wanted: Mapping[str, Any]) -> bool:
        metadata = Unpacker(self.serde).unpack(step.checkpoint.metadata) if step.checkpoint else {}
        return all(metadata.get(key) == value for key, value in wanted.items())


class _EveryCheckpoint(BaseCheckpointSaver[int]):
    def __init__(self, thread: Thread, serde: SerializerProtocol) -> None:
        super().__init__(serde=serde)
        self._thread = thread

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return load(_thread_id(config), self._thread, _step(self._thread, config), self.serde)


def _step(thread: Thread, config: RunnableConfig) -> Step:
    namespace, id = _namespace(config), get_checkpoint_id(config)
    return thread.step(namespace, id) if id else thread.last_step(namespace)


def _runtime(config: RunnableConfig) -> Runtime[Any] | None:
    """Each graph has its own for as long as it runs."""
    given = config.get("configurable", {}).values()
    return next((value for value in given if isinstance(value, Runtime)), None)


def _thread_id(config: RunnableConfig) -> str:
    return str(config["configurable"]["thread_id"])


def _namespace(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_ns") or ROOT
