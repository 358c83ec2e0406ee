"""The SDK's own compaction: items that take the place of others, until one of those is erased."""

from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile

from turnledger import Message, Recorded, SessionHandle
from turnledger.extend import (
    Appended,
    Batch,
    ContentErased,
    Fold,
    Placed,
    Retracted,
    as_copy,
    as_summary,
    original_of,
)
from turnledger.integrations._run import Run
from turnledger.integrations._shared import Link, settle
from turnledger.integrations.openai_agents.messages import Item, is_sealed, to_message

_REASON = "The host compacted."


def replace(batch: Batch, versions: Collection[int], items: list[Item]) -> bool:
    """An item that the host kept stays tied to its message, so that one erasure takes both."""
    chosen = set(versions)
    old = [message for message in batch.context() if message.version in chosen]
    others = [message.version for message in batch.context() if message.version not in chosen]
    unclaimed = {message.version: _gist(message) for message in old if not message.erased}
    originals = {message.version: original_of(message) for message in old}

    def kept_or_new(item: Item) -> int | Message:
        gist = _gist(message := to_message(item))
        alike = [version for version, each in unclaimed.items() if each == gist]
        same = [version for version in alike if originals[version] == item]
        if not same and not (alike and any(gist[1:])):
            return as_copy(as_summary(message, of=old))
        del unclaimed[version := (same or alike)[0]]
        return version if same else batch.stage(as_copy(message), edit_of=version)

    wanted = list(map(kept_or_new, items))
    batch.retract(chosen.difference(w for w in wanted if isinstance(w, int)), reason=_REASON)
    settle(batch, [*others, *wanted], _REASON)
    return True


def restore(session: SessionHandle, writer: Run | Link, keep_turns: int) -> None:
    """Put back what an erased summary stood for. All of it may not fit, so it is compacted."""
    if _has_lost_a_summary(session):
        writer.write(_undo)
        if not session.open_calls:
            session.compact(keep_turns=keep_turns)


def _gist(message: Message) -> tuple[object, ...]:
    calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
    return message.role, message.text, calls, message.result and message.result.call_id


class LastErasure(Fold):
    events = (ContentErased,)
    version = 0

    def apply(self, event: Recorded) -> None:
        self.version = event.version


class _Summaries(Fold):
    """What each summary `replaced`, and the message that each copy is of.

    `replace` stages its copies, then retracts, and then adds its summaries, in one commit.
    """

    events = (Appended, Placed, Retracted)

    def __init__(self) -> None:
        self.replaced: dict[int, list[int]] = {}
        self.origins: dict[int, int] = {}
        self._copied: set[int] = set()
        self._taken: list[int] | None = None

    def apply(self, event: Recorded) -> None:
        own = [source.versions[0][0] for source in event.sources if not source.stream]
        if isinstance(event.data, Retracted):
            taken = (v for first, last in event.data.replaced for v in range(first, last + 1))
            self._taken = [version for version in taken if version not in self._copied]
        elif isinstance(event.data, Appended) and own and self._taken is not None:
            self.replaced[event.version] = self._taken
        elif isinstance(event.data, Appended) and own and not event.ends_commit:
            self.origins[event.version] = self.origins.get(own[0], own[0])
            self._copied.add(own[0])
        if event.ends_commit:
            self._taken = None

    def behind(self, versions: Iterable[int]) -> Iterator[int]:
        """The versions, with what each summary stood for in its place."""
        pending, seen = list(versions), set[int]()
        while pending:
            if (version := pending.pop()) not in seen:
                seen.add(version)
                pending += self.replaced.get(version, ())
                if version not in self.replaced:
                    yield version


def _has_lost_a_summary(session: SessionHandle) -> bool:
    """Encrypted items do not show which were kept, so those that they replaced never come back."""
    if not (erased := [message.version for message in session.context() if message.erased]):
        return False
    summaries = session.state(_Summaries)
    behind = summaries.behind(version for version in erased if version in summaries.replaced)
    items = [original_of(message) for message in map(session.message, behind)]
    return any(item is not None for item in items) and not any(map(is_sealed, items))


def _undo(session: SessionHandle, batch: Batch) -> None:
    summaries = session.state(_Summaries)
    versions = summaries.behind(message.version for message in batch.context())
    said = [session.message(v) for v in sorted(versions, key=lambda v: summaries.origins.get(v, v))]
    # The ledger's own summary is stored after the turns that follow it.
    opening = list(takewhile(lambda message: message.role == "system", said))
    rest = sorted(said[len(opening) :], key=lambda message: message.role != "summary")
    batch.place([m.version for m in (*opening, *rest)], reason="The host's summary was erased.")
