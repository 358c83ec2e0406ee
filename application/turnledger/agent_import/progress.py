"""What earlier imports stored in a session, and what has been done to it here since."""

from collections.abc import Iterable

from turnledger.agent_import.events import FileRead
from turnledger_domain.errors import NewerFormat
from turnledger_domain.events import Recorded, UnknownEvent
from turnledger_domain.runs import versions_in
from turnledger_domain.session import events as ev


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
