"""The store's journal of erasures, which lets any process finish one that was interrupted."""

import re
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from turnledger_domain.events import Event
from turnledger_domain.runs import Runs, merged
from turnledger_domain.streams import StreamId

_EVERY_VERSION = ((1, 2**62),)
_SHORTEST_PHRASE = 4
_WORD = re.compile(r"[^\W\d]+(-[^\W\d]+)*")
_SHORTEST_QUOTE = 12  # Shorter text may be inside another by chance.

ADAPTERS = ("turnledger.langgraph.", "turnledger.pydantic_ai.", "turnledger.openai_agents.")
"""How the types begin of the events in which a framework's state is kept."""
CHECKPOINT = "turnledger.langgraph.checkpointed"
GRAPH_STATE = (CHECKPOINT, "turnledger.langgraph.wrote")
"""These hold whatever the host put there, and name no sources. They are void once it `RESTARTS`."""
RESTARTS = "turnledger.langgraph.deleted"
BY_HASH = "#"
"""Among what an erasure has `retired`, it comes before an event's hash, in place of a fact's id."""


def is_quotable(text: str) -> bool:
    """Whether its like elsewhere is a copy. A route such as "FINISH" must outlive an erasure."""
    is_phrase = len(text) >= _SHORTEST_PHRASE and not _WORD.fullmatch(text)
    return is_phrase or len(text) >= _SHORTEST_QUOTE


def as_stored_copy(text: str) -> bytes | None:
    """What a body contains if it holds a copy of this text."""
    value = msgspec.json.encode(text)
    if len(text) >= _SHORTEST_QUOTE:
        return value[1:-1]
    return value if is_quotable(text) else None


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    """Some versions of the stream with this name, or the `whole` of it."""

    stream: str
    versions: Runs
    whole: bool = False


def versions_by_stream(targets: Iterable[Target]) -> dict[StreamId, Runs]:
    runs = defaultdict[StreamId, list[tuple[int, int]]](list)
    for target in targets:
        if stream := StreamId.parse(target.stream):
            runs[stream] += _EVERY_VERSION if target.whole else target.versions
    return {stream: merged(found) for stream, found in runs.items()}


class ErasureBegun(Event, frozen=True):
    """The targets include all that was made from them, up to position `searched` of the log.

    A `quiet` erasure adds no event to the streams, so this one accounts for their missing bodies.
    A sweep starts with no targets. Each `idle` stream becomes one if it is still at that version.
    `withheld` bodies were only left out of an export, so no copy takes them from another store.
    """

    event_type = "turnledger.erasure_begun"
    permanent = ("targets", "searched", "quiet", "idle", "withheld")

    targets: tuple[Target, ...]
    searched: int
    reason: str = ""
    quiet: bool = False
    idle: dict[str, int] = {}
    withheld: bool = False


class ErasureFinished(Event, frozen=True):
    event_type = "turnledger.erasure_finished"


class Encrypted(Event, frozen=True):
    """Opens the journal of an encrypted store. `key` tells the store's own key from any other."""

    event_type = "turnledger.encrypted"
    permanent = ("key",)

    key: str
