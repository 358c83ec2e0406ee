"""Makes the session's open calls those of every graph under way, waiting where it has stopped."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from langgraph.checkpoint.serde.types import TASKS

from turnledger import OpenCall, SessionHandle
from turnledger.extend import Batch
from turnledger.integrations._steps import first_of_each_id
from turnledger.integrations.langgraph import conversation
from turnledger.integrations.langgraph.events import Checkpointed, Span
from turnledger.integrations.langgraph.thread import PAUSE, ROOT, Step, Thread
from turnledger.integrations.langgraph.updates import with_writes


def may_be_behind(session: SessionHandle) -> bool:
    thread = session.state(Thread)
    return bool(session.open_calls or thread.aside or thread.under_way()[1:])


def follow(batch: Batch) -> None:
    thread = batch.state(Thread)
    graphs = [(step, _histories(thread, step)) for step in thread.under_way()]
    _set_aside(batch, thread, [history for _, histories in graphs[1:] for history in histories])
    _mark_waiting(batch, thread, graphs)


def _set_aside(batch: Batch, thread: Thread, histories: list[list[int]]) -> None:
    live, message = conversation.own_context(batch), thread.messages.__getitem__
    exchanges = [conversation.open_exchange(history, message) for history in histories]
    aside = sorted({v for each in exchanges if each and each[0] not in live for v in each})
    if tuple(aside) != thread.aside:
        conversation.place(batch, live, aside, message)


def _mark_waiting(batch: Batch, thread: Thread, graphs: list[tuple[Step, list[list[int]]]]) -> None:
    # A subgraph is often given its parent's messages, so a call is the outermost graph's.
    calls = unclaimed = first_of_each_id(batch.open_calls)
    asked = set[str]()
    for step, histories in graphs if thread.waiting else ():
        held = {version for history in histories for version in history}
        own = [call for call in unclaimed if call.version in held]
        unclaimed = [call for call in unclaimed if call.version not in held]
        if step.checkpoint:
            asked |= _asked(step.checkpoint, thread.waiting_at(step), own)
    is_paused = PAUSE in thread.waiting_at(thread.last_step(ROOT))
    for call in calls:
        waits = is_paused or call.id in asked
        if waits and call.state == "requested":
            batch.request_approval(call.id, reason="The graph is interrupted.")
        elif not waits and call.state == "waiting":
            batch.end_wait(call.id)


def _histories(thread: Thread, step: Step) -> list[list[int]]:
    """Its conversation, and any other list of messages: a subgraph may keep its own by any name."""
    if not (checkpoint := step.checkpoint):
        return []
    said = thread.versions(checkpoint.conversation)
    histories = [with_writes(said, step.updates, thread, thread.id_of)]
    for packed, _ in thread.values_of(step).values():
        match packed:
            case {"$messages": span} | {"$dicts": span}:
                if (other := thread.versions(msgspec.convert(span, Span))) != said:
                    histories.append(other)
    return histories


def _asked(checkpoint: Checkpointed, waiting: Mapping[str, str], calls: list[OpenCall]) -> set[str]:
    """`waiting` has the path of each of the checkpoint's tasks that is interrupted."""
    ids = {call.id for call in calls}
    named = (ids.intersection(_strings(_sent(checkpoint, path))) for path in waiting.values())
    return {id for some in named for id in some or ids}


def _sent(checkpoint: Checkpointed, path: str) -> Any:
    """The `Send` that started a task. Agents that run each call as a task name the call in it."""
    sends = checkpoint.values.get(TASKS)
    match path.split(", "):
        case ["~__pregel_push", index, *_] if index.isdecimal() and isinstance(sends, list):
            return sends[int(index) : int(index) + 1]
    return None


def _strings(packed: Any) -> Iterator[str]:
    if isinstance(packed, str):
        yield packed
    elif isinstance(packed, list | dict):
        for item in packed.values() if isinstance(packed, dict) else packed:
            yield from _strings(item)
