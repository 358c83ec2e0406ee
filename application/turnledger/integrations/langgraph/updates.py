"""What a task's writes do to the conversation, before a checkpoint says so."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from langchain_core.messages import RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from turnledger.integrations.langgraph.events import Wrote
from turnledger.integrations.langgraph.intake import Intake
from turnledger.integrations.langgraph.messages import is_message
from turnledger.integrations.langgraph.thread import Thread

IdOf: TypeAlias = Callable[[int], str | None]


class Update(NamedTuple):
    removed: tuple[str, ...]
    said: list[int]


def read_update(value: Any, intake: Intake, before: Sequence[int]) -> Update:
    """What a value that is written to the conversation's channel does to it."""
    removed = []
    if isinstance(value, Overwrite):
        removed, value = [REMOVE_ALL_MESSAGES], value.value
    items = value if isinstance(value, list) else [value]
    removed += [item.id for item in items if isinstance(item, RemoveMessage) and item.id]
    # A lone string, pair or dict is said anew, even if said before. A list may restate the history.
    anew = len(items) == 1 and not is_message(items[0]) and not removed
    return Update(tuple(removed), intake.take(items, apart_from=before if anew else ()))


def updated(versions: Sequence[int], update: Update, id_of: IdOf) -> list[int]:
    """As `add_messages` would have it. The next checkpoint corrects any other reducer's result."""
    by_id: dict[str | int, int] = {}
    if REMOVE_ALL_MESSAGES not in update.removed:
        by_id = {id_of(version) or version: version for version in versions}
    for id in update.removed:
        by_id.pop(id, None)
    by_id.update((id_of(version) or version, version) for version in update.said)
    return list(by_id.values())


def with_writes(
    versions: list[int], writes: Sequence[Wrote], thread: Thread, id_of: IdOf
) -> list[int]:
    for wrote in writes:
        if wrote.removed or wrote.said.ranges or wrote.said.number:
            update = Update(wrote.removed, thread.versions(wrote.said))
            versions = updated(versions, update, id_of)
    return versions
