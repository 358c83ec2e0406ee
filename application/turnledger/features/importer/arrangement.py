"""Puts stored messages in the order that the agent had, around what the host has done here."""

from collections.abc import Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from turnledger.core.commit import Stream
from turnledger_domain.errors import NewerFormat
from turnledger_domain.events import Event, Recorded, Source, UnknownEvent
from turnledger_domain.exchange import pair
from turnledger_domain.importer.events import FileRead
from turnledger_domain.messages import Message
from turnledger_domain.runs import to_runs, versions_in
from turnledger_domain.session import editing
from turnledger_domain.session import events as ev
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import Appended, Compacted, Retracted, Rewritten, message_of
from turnledger_domain.session.live_context import exchange_after, made_stale
from turnledger_domain.session.state import Draft, SessionState
from turnledger_infrastructure.importers.agent_content import Entry

_REASON = "as in the imported file"


class Overtaken(Exception):
    """Another writer has committed. What was planned may be stored by now, so plan again."""


class Batches:
    """`versions` has each line's message, whether it is committed or only drafted."""

    def __init__(self, stream: Stream[Session], versions: dict[str, int], mark: FileRead) -> None:
        self._stream, self._mark = stream, mark
        self.versions = versions
        self.imported = set(versions.values())
        self._begin()

    @property
    def state(self) -> SessionState:
        return self._draft.state()

    @property
    def next_version(self) -> int:
        return self._draft.next_version

    @property
    def is_empty(self) -> bool:
        return not self._draft.events and not self._stored

    def add(self, event: Event, keys: Iterable[str] = ()) -> int:
        version = self.next_version
        self._draft.events.append(event)
        self.note(keys, version)
        return version

    def note(self, keys: Iterable[str], version: int) -> None:
        for key in keys:
            self.versions[key] = self._stored[key] = version
            self.imported.add(version)

    def recorded(self, version: int) -> Message | None:
        """A message of the history, unless it has been erased."""
        stream = self._stream
        if version <= stream.version:
            event = stream.scope.log.reader.at(stream.id, version)
            return None if event.erased else message_of(event)
        drafted = self._draft.events[version - stream.version - 1]
        assert isinstance(drafted, Appended | Compacted)
        return drafted.message if isinstance(drafted, Appended) else drafted.summary

    def commit(self, **details: object) -> None:
        events = [*self._draft.events, replace(self._mark, stored=self._stored, **details)]
        planned = self._stream.state, self._stream.version

        def decide(session: Session) -> list[Event]:
            if (session, session.version) != planned:
                raise Overtaken
            return events

        self._stream.commit(decide)
        self._mark = FileRead(self._mark.format)
        self._begin()

    def _begin(self) -> None:
        self._draft = Draft(self._stream.state)
        self._stored: dict[str, int] = {}


class Progress:
    """`versions` has each line's message, or 0 for a line that has none.

    `removed` are the messages that the host's own edits took out of the live context.
    """

    def __init__(self, history: Iterable[Recorded]) -> None:
        self.versions: dict[str, int] = {}
        self.last: FileRead | None = None
        self._summarised: dict[int, list[int]] = {}
        self.removed: set[int] = set()
        self.continued_at: int | None = None
        self.lost_a_message = False
        self.may_retitle = self.may_label = True
        self.titles: set[str | None] = {None}
        self.labels: set[str] = set()
        commit = _Commit()
        for event in history:
            self._take(event, commit)
            if event.ends_commit:
                self._settle(commit, event)
                commit = _Commit()

    def covered_by(self, summaries: Iterable[int]) -> set[int]:
        """What the host's summaries stand for, through those that they replaced in turn."""
        covered = list(summaries)
        for version in covered:
            covered += self._summarised.get(version, ())
        return set(covered)

    def _take(self, event: Recorded, commit: "_Commit") -> None:
        match data := event.data:
            case ev.Appended():
                self.lost_a_message |= event.erased
                if data.message.role in ("user", "assistant") and not data.staged:
                    commit.spoke_at = commit.spoke_at or event.version
            case ev.Compacted():
                self.lost_a_message |= event.erased
                commit.summarised[event.version] = list(versions_in(data.replaced))
            case ev.Retracted() | ev.Rewritten() | ev.Placed():
                commit.removed += versions_in(data.replaced)
            case ev.Created():
                self.titles.add(data.title)
                self.labels.update(data.labels)
            case ev.Retitled():
                self.titles.add(data.title)
                commit.retitled = True
            case ev.Labelled():
                self.labels.update(data.labels, data.removed)
            case UnknownEvent() if event.type == FileRead.event_type:
                raise NewerFormat(f"{event.stream} cannot be imported into: {data.problem}.")
        if event.erased and event.type in ("created", "retitled", "labelled"):
            self.may_retitle = self.may_label = False

    def _settle(self, commit: "_Commit", last: Recorded) -> None:
        if isinstance(last.data, FileRead):
            self.versions |= last.data.stored
            self.last = last.data
            return
        self.continued_at = self.continued_at or commit.spoke_at
        self._summarised |= commit.summarised
        self.removed.update(commit.removed)
        self.may_retitle &= not commit.retitled


class _Commit:
    """Only a commit's last event says whether it was an import's."""

    def __init__(self) -> None:
        self.spoke_at: int | None = None
        self.summarised: dict[int, list[int]] = {}
        self.removed: list[int] = []
        self.retitled = False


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
