"""A step of a thread, as LangGraph stored it."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol

from turnledger.integrations.langgraph.packing import Unpacker
from turnledger.integrations.langgraph.references import Follower
from turnledger.integrations.langgraph.thread import Step, Thread


def address(thread_id: object, namespace: str, id: str) -> RunnableConfig:
    place = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id}
    return {"configurable": place}


def load(
    thread_id: str, thread: Thread, step: Step, serde: SerializerProtocol
) -> CheckpointTuple | None:
    if not (stored := step.checkpoint):
        return None

    def value(packed: Any, version: int) -> Any:
        return Follower(thread, version, serde).unpack(packed)

    values = {name: value(*held) for name, held in thread.values_of(step).items()}
    writes = sorted(step.writes.items(), key=lambda item: writes_sort_key(item[1].path, *item[0]))
    return CheckpointTuple(
        address(thread_id, stored.namespace, stored.id),
        Unpacker(serde).unpack(stored.frame) | {"id": stored.id, "channel_values": values},
        Unpacker(serde).unpack(stored.metadata),
        address(thread_id, stored.namespace, stored.parent) if stored.parent else None,
        [(task, write.channel, value(write.value, write.version)) for (task, _), write in writes],
    )
