"""Puts stored messages in the order that the agent had, around what the host has done here."""

from collections.abc import Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from turnledger.agent_import.batches import Batches
from turnledger.agent_import.progress import Progress
from turnledger_domain.events import Source
from turnledger_domain.exchange import pair
from turnledger_domain.messages import Message
from turnledger_domain.runs import to_runs
from turnledger_domain.session import editing
from turnledger_domain.session.events import Appended, Compacted, Retracted, Rewritten
from turnledger_domain.session.live_context import exchange_after, made_stale
from turnledger_infrastructure.transcripts.agents.recording import Entry

_REASON = "as in the imported file"


class Arranger:
    def __init__(self, batches: Batches, progress: Progress) -> None:
        self._batches, self._progress = batches, progress
        self._staged: set[int] = set()

    def stage(self, message: Message, keys: Iterable[str]) -> None:
        """Store a message for the compaction that comes next to give it its place."""
        self._staged.add(self._batches.add(Appended(message, staged=True), keys))

    def arrange(self, entries: Sequence[Entry]) -> None:
        """Make the live context those of the entries that are stored."""
        batches, wanted = self._batches, self._stored(entries)
        state = batches.state
        own = [version for version in state.live if version not in batches.imported]
        summaries = {version for version in own if state.live[version].role == "summary"}
        covered = self._progress.covered_by(summaries) & batches.imported
        # The host's summary gives way if the agent has gone back on anything that it covers.
        if covered <= wanted.keys():
            wanted = {version: keys for version, keys in wanted.items() if version not in covered}
        else:
            own = [version for version in own if version not in summaries]
        # A pin outlasts a compaction, and not a rewind.
        compacted_at = max((v for v in wanted if _is_summary(state.known.get(v))), default=0)
        own += [version for version in self._pinned() if version < compacted_at]
        live = self._around(self._at_hand(wanted), own)

        state = batches.state
        leaving = state.live.keys() - set(live)
        if live == [version for version in state.live if version not in leaving]:
            for event in editing.retract(state, leaving, _REASON):
                batches.add(event)
        else:
            point = state.resume_point(live, exchange_after(state, live), made_stale(state, live))
            batches.add(Rewritten(to_runs(sorted(leaving)), point, _REASON))

    def is_level(self, entries: Sequence[Entry], *, after: int = 0) -> bool:
        """Whether the live context, `after` so many messages, is just these entries, unpinned."""
        state = self._batches.state
        wanted = [version for entry in entries for version in self._stored([entry])]
        last = islice(reversed(state.live), max(len(state.live) - after, 0))
        return not state.pinned and list(last) == wanted[::-1]

    def cut(self, entries: Sequence[Entry]) -> None:
        """Retract the entries that end the live context. Only the last turn that stays is read."""
        state, leaving = self._batches.state, self._stored(entries)
        if len(leaving) * 2 >= len(state.live):
            for event in editing.retract(state, leaving.keys(), _REASON):
                self._batches.add(event)
        elif leaving:
            turn = []
            for version in islice(reversed(state.live), len(leaving), None):
                turn.append(version)
                if state.live[version].role == "user":
                    break
            exchange = exchange_after(state, turn[::-1])
            self._batches.add(Retracted(to_runs(sorted(leaving)), exchange, reason=_REASON))

    def compact(
        self,
        before: Sequence[Entry],
        after: Sequence[Entry],
        summary: Message,
        keys: Iterable[str],
        origin: str,
    ) -> None:
        """Record a summary, between the stored entries that the agent kept."""
        leading, trailing = (self._at_hand(self._stored(each)) for each in (before, after))
        trailing = [v for v in self._pinned() if v not in (*leading, *trailing)] + trailing
        state, minted = self._batches.state, self._batches.next_version
        live, exchange = [*leading, minted, *trailing], exchange_after(state, leading + trailing)
        point = state.resume_point(live, exchange, made_stale(state, live), minted=minted)
        replaced = state.live.keys() - set(live)
        # The agent's summarizer read the kept messages too.
        made_from = (Source.of(*kept),) if (kept := state.live.keys() - replaced) else ()
        event = Compacted(to_runs(sorted(replaced)), point, summary, origin, made_from)
        self._batches.add(event, keys)
        self._staged.clear()

    def _stored(self, entries: Sequence[Entry]) -> dict[int, list[str]]:
        stored: dict[int, list[str]] = {}
        for entry in entries:
            for key in entry.keys:
                version = self._batches.versions.get(key)
                if version and version not in self._progress.removed:
                    stored.setdefault(version, []).append(key)
        return stored

    def _at_hand(self, wanted: dict[int, list[str]]) -> list[int]:
        """A message that has left the context returns as a copy, unless it has been erased."""
        batches, versions = self._batches, []
        placeable = batches.state.live.keys() | self._staged
        for version, keys in wanted.items():
            if version in placeable:
                versions.append(version)
            elif message := batches.recorded(version):
                copy = replace(message, version=0, session_id="")
                event = Appended(copy, staged=True, made_from=Source.of(version))
                versions.append(batches.add(event, keys))
        return versions

    def _around(self, wanted: list[int], own: list[int]) -> list[int]:
        """Put the host's messages after those that they follow now. A result goes with its call."""
        state, staying, kept = self._batches.state, set(wanted), set(own).difference(wanted)
        following: dict[int, list[int]] = {0: []}
        last, caller_stays = 0, True
        for version, message in state.live.items() if kept else ():
            if message.role == "assistant":
                caller_stays = version in staying or version in kept
            if version in staying:
                last = version
            elif version in kept and (caller_stays or message.role != "tool"):
                following.setdefault(last, []).append(version)
        return [v for version in (0, *wanted) for v in (version, *following.get(version, ())) if v]

    def _pinned(self) -> list[int]:
        state = self._batches.state
        if not state.pinned:
            return []
        messages, pinned = list(state.live.values()), set(state.pinned)
        for members in pair(messages).exchanges:
            exchange = {messages[index].version for index in members}
            pinned |= exchange if exchange & pinned else set()
        return [version for version in state.live if version in pinned]


def _is_summary(message: Message | None) -> bool:
    return message is not None and message.role == "summary"
