"""The SDK's own compaction: items that take the place of others, until one of those is erased."""

from collections.abc import Collection, Iterator

from turnledger import Recorded, SessionHandle
from turnledger.extend import Appended, Batch, Fold, Retracted, as_copy, as_summary, original_of
from turnledger.integrations._shared import settle
from turnledger.integrations.openai_agents.live_context import claim
from turnledger.integrations.openai_agents.messages import Item, to_message
from turnledger.integrations.openai_agents.recorder import Recorder

_REASON = "The host compacted."


def replace(batch: Batch, versions: Collection[int], items: list[Item]) -> bool:
    """An item that the host kept is not stored again, since a copy would outlast its erasure."""
    chosen = set(versions)
    old = [message for message in batch.context() if message.version in chosen]
    others = [message.version for message in batch.context() if message.version not in chosen]
    unclaimed = [(m.version, original) for m in old if (original := original_of(m)) is not None]
    new = [claim(unclaimed, to_message(item)) for item in items]
    batch.retract(chosen.difference(m for m in new if isinstance(m, int)), reason=_REASON)
    wanted = [m if isinstance(m, int) else as_copy(as_summary(m, of=old)) for m in new]
    settle(batch, [*others, *wanted], _REASON)
    return True


class _Summaries(Fold):
    """For each message that was made from others, what its commit took out of the context."""

    events = (Appended, Retracted)

    def __init__(self) -> None:
        self.replaced: dict[int, list[int]] = {}
        self._taken: list[int] = []

    def apply(self, event: Recorded) -> None:
        if isinstance(event.data, Retracted):
            runs = () if event.ends_commit else event.data.replaced
            self._taken = [version for first, last in runs for version in range(first, last + 1)]
            return
        if self._taken and any(not source.stream for source in event.sources):
            self.replaced[event.version] = self._taken
        if event.ends_commit:
            self._taken = []


def restore(recorder: Recorder, keep_turns: int) -> None:
    """Put back what an erased summary stood for. All of it may not fit, so it is compacted."""
    if _erased_summaries(session := recorder.run.session):
        recorder.run.write(_undo)
        if not (recorder.sealed or session.open_calls):
            session.compact(keep_turns=keep_turns)


def _erased_summaries(session: SessionHandle) -> list[int]:
    erased = [message.version for message in session.context() if message.erased]
    replaced = session.state(_Summaries).replaced if erased else {}
    return [version for version in erased if version in replaced]


def _undo(session: SessionHandle, batch: Batch) -> None:
    replaced, live = session.state(_Summaries).replaced, [m.version for m in batch.context()]

    def originals(versions: list[int]) -> Iterator[int]:
        for version in versions:
            is_gone = version in replaced and session.message(version).erased
            yield from originals(replaced[version]) if is_gone else [version]

    if erased := _erased_summaries(session):
        end = live.index(erased[-1]) + 1
        restored = set(originals(live[:end])).difference(live[end:])
        batch.place([*sorted(restored), *live[end:]], reason="The host's summary was erased.")
