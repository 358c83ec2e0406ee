"""What the pages show of one session: its facts, its relatives and its transcript's rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from turnledger import (
    InvalidArgument,
    Knowledge,
    Ledger,
    LedgerError,
    Message,
    ModelCall,
    OpenCall,
    Preservation,
    Problem,
    Report,
    SessionErased,
    SessionInfo,
    SessionNotFound,
    SessionQuarantined,
    Text,
    ToolCall,
    ToolResult,
    TranscriptEntry,
)
from turnledger.extend import HANDOFF_FROM, HANDOFF_TO, Forked
from turnledger.web import sub_agents
from turnledger.web.chart import Chart
from turnledger.web.html import arguments
from turnledger.web.knowledge_model import Related
from turnledger.web.stored_text import Sought
from turnledger.web.sub_agents import PARENT, Start

_WORK = "turnledger.work"
_TASK = "turnledger.task"
_MOST = 12


class Relative(NamedTuple):
    """`info` is None for a session that is `erased`, missing, or not this ledger's to see."""

    id: str
    info: SessionInfo | None
    detail: str = ""
    erased: bool = False
    reused: bool = False


class Relatives(NamedTuple):
    """`rest` has the list's filters that show them all, if there are too many for here."""

    relation: str
    sessions: list[Relative]
    rest: dict[str, str] | None = None


def relatives(ledger: Ledger, info: SessionInfo) -> list[Relatives]:
    def one(id: str, detail: str = "") -> Relative:
        try:
            return Relative(id, ledger.info(id), detail)
        except SessionNotFound as error:
            return Relative(id, None, detail, isinstance(error, SessionErased))

    def labelled(relation: str, label: str) -> Relatives:
        return Relatives(relation, [one(other)] if (other := info.labels.get(label)) else [])

    def pointing_here(relation: str, label: str) -> Relatives:
        page = ledger.sessions(labels={label: info.id}, limit=_MOST)
        # A fork has its parent's labels, and is listed under that parent.
        found = [Relative(other.id, other) for other in page if other.parent is None]
        return Relatives(relation, found, {"label": f"{label}={info.id}"} if page.cursor else None)

    parent = [one(info.parent, f"at version {info.forked_at}")] if info.parent else []
    if parent and parent[0].info and _lost_its_parent(ledger, info, parent[0].info):
        parent = [parent[0]._replace(info=None, erased=True, reused=True)]
    forks = ledger.sessions(parent=info.id, limit=_MOST)
    heirs = [fork for fork in forks if not _lost_its_parent(ledger, fork, info)]
    handed_to = Relatives("Handed off to", [])
    if info.status in ("archived", "damaged"):
        handed_to = pointing_here(handed_to.relation, HANDOFF_FROM)
        if not (handed_to.sessions or info.parent):
            handed_to = labelled(handed_to.relation, HANDOFF_TO)
    delegated = _delegations(ledger, info)
    groups = [
        Relatives("Forked from", parent),
        labelled("Handed off from", HANDOFF_FROM),
        labelled("Child of", PARENT),
        handed_to,
        Relatives(
            "Forks",
            [Relative(fork.id, fork, f"at version {fork.forked_at}") for fork in heirs],
            {"parent": info.id} if forks.cursor else None,
        ),
        pointing_here("Children", PARENT),
        Relatives(
            "Delegates of its work",
            [one(id, detail) for id, detail in delegated[:_MOST]],
            {"label": f"{_WORK}={info.labels[_WORK]}"} if delegated[_MOST:] else None,
        ),
    ]
    return [group for group in groups if group.sessions]


def _lost_its_parent(ledger: Ledger, fork: SessionInfo, namesake: SessionInfo) -> bool:
    """An erased session's id can be used again, by one that is no relative."""
    with suppress(LedgerError):
        forked = ledger.event(fork.id, (fork.forked_at or 0) + 1).data
        now = ledger.event(namesake.id, namesake.version).stream.generation
        return isinstance(forked, Forked) and forked.generation != now
    return False


def _delegations(ledger: Ledger, info: SessionInfo) -> list[tuple[str, str]]:
    if info.labels.get(_WORK) and _TASK not in info.labels:
        with suppress(LedgerError):  # The work's own page says what is wrong with it.
            delegations = ledger.work(info.labels[_WORK]).state.delegations
            return [(each.session_id, f"{each.task}, {each.agent}") for each in delegations]
    return []


_SHORT = 500
_QUICK = 20_000
_CHARTED = 2000
_SCANNED = 5000


class Subject:
    """A `short` session is read whole for each page. A longer one's panels are fetched apart."""

    def __init__(self, ledger: Ledger, id: str, *, verify: bool = False) -> None:
        self.ledger, self.id, self.info = ledger, id, ledger.info(id)
        self.short = self.info.version <= _SHORT
        self.report: Report | None = None
        if verify or self.short or self.info.status == "damaged":
            self.report = ledger.verify(session_id=id)
        if self.info.status == "damaged" and not self.problem:  # It has been repaired.
            self.info = ledger.info(id)

    @property
    def problem(self) -> Problem | None:
        return next(iter(self.report.problems + self.report.doubts), None) if self.report else None

    @property
    def has_unbroken_chain(self) -> bool:
        """If so, any damage shows only against an anchor, and there is nothing to salvage."""
        return self.ledger.recover(self.id).problem is None

    @property
    def status(self) -> str:
        return "damaged" if self.problem else self.info.status

    @property
    def last(self) -> int:
        """The last version that can be shown."""
        return max((self.problem.version or 0) - 1, 0) if self.problem else self.info.version

    def require_sound(self, version: int) -> None:
        """A moment that follows a later compaction would replay, though its history is broken."""
        if (problem := self.problem) and version > self.last:
            raise SessionQuarantined(
                f"{problem} Only what comes before it is shown.",
                session_id=self.id,
                version=self.last + 1,
                reason=problem.reason,
            )

    @property
    def verifies_quickly(self) -> bool:
        return self.info.version <= _QUICK

    @property
    def charts_quickly(self) -> bool:
        """A chart starts by reading a live context, and compactions keep those small."""
        return self.info.messages <= _QUICK / 4 * (self.info.compactions + 1)

    @cached_property
    def preservations(self) -> list[Preservation]:
        with suppress(InvalidArgument, SessionNotFound):  # One user's viewer is told of none.
            return self.ledger.preservations(session_id=self.id)
        return []

    @cached_property
    def open_calls(self) -> list[OpenCall]:
        return self.ledger.replay(self.id).open_calls

    @cached_property
    def relatives(self) -> list[Relatives]:
        return relatives(self.ledger, self.info)

    @cached_property
    def origin(self) -> Start | bool | None:
        """The call that started it, or True if its parent is too long to search on every page."""
        if PARENT not in self.info.labels or self.info.parent:
            return None
        with suppress(SessionNotFound):
            is_long = self.ledger.info(self.info.labels[PARENT]).version > _SCANNED
            return is_long or sub_agents.origin_of(self.ledger, self.info)
        return None

    @cached_property
    def ends(self) -> dict[str, int]:
        """Each session of this history, which for a fork begins in its parent, and how far."""
        info, ends = self.info, {self.id: self.last}
        with suppress(SessionNotFound):
            while info.parent and info.parent not in ends:
                ends[info.parent] = min(info.forked_at or 0, ends[info.id])
                info = self.ledger.info(info.parent)
        return ends

    @cached_property
    def _known(self) -> list[Knowledge]:
        return self.ledger.knowledge(user=self.info.user, superseded=True)

    @cached_property
    def knowledge(self) -> list[Knowledge]:
        """What was recorded in this history, first or again."""
        return [
            entry
            for entry in self._known
            if any(0 < each.version <= self.ends.get(each.session_id, 0) for each in entry.evidence)
        ]

    @property
    def related(self) -> Related:
        return Related(self._known)

    def chart(self, before: int | None = None, *, whole: bool = False) -> Chart | None:
        """The whole history, or the stretch of it that ends just `before` a version."""
        before = min(before or self.last + 1, self.last + 1)
        start = 1 if whole else max(before - _CHARTED, 1)
        if not (sizes := self.ledger.context_sizes(self.id, start=start, before=before)):
            return None
        calls = self.ledger.calls(self.id, start=start, before=before)
        return Chart(range(start, before), sizes, calls)

    def chart_end(self, version: int) -> int:
        """Where the stretch that holds a version ends, counting stretches back from the last."""
        return self.last + 1 - (self.last - version) // _CHARTED * _CHARTED


PAGE = 50
_LEAD = 8
_FURTHEST_CALL = 2000
_MOST_PAGES_BACK = 40


class Row(NamedTuple):
    """A message or an edit, or alone a `call` that added no message. `tool` gave this result.

    `started` has the sub-agents that its tool calls started.
    """

    version: int
    message: Message | None = None
    entry: TranscriptEntry | None = None
    call: ModelCall | None = None
    tool: str | None = None
    started: Sequence[Start] = ()


class Window(NamedTuple):
    """`earlier` and `later` are the versions to page on from, if there is more that way."""

    rows: list[Row]
    earlier: int | None = None
    later: int | None = None


def window(subject: Subject, after: int | None, before: int | None, around: int | None) -> Window:
    """One page of the transcript. With nothing asked for, it is the last."""
    ledger, id, last = subject.ledger, subject.id, subject.last
    if not last:
        return Window([])

    def read(limit: int, **bound: int) -> list[TranscriptEntry]:
        start, before = bound.get("start"), bound.get("before")
        return ledger.transcript(id, version=last, start=start, before=before, limit=limit)

    if around is not None:
        entries = read(_LEAD, before=around) + read(PAGE - _LEAD, start=max(around, 1))
    elif after is not None:
        entries = read(PAGE, start=after + 1)
    else:
        entries = read(PAGE, before=last + 1 if before is None else before)
    if not entries:
        return Window([])
    first, final = entries[0].version, entries[-1].version
    previous, following = read(1, before=first), read(1, start=final + 1)
    end = final if following else last
    start = max(previous[0].version if previous else 0, end - _FURTHEST_CALL)
    rows = of_entries(subject, entries, ledger.calls(id, start=start + 1, before=end + 1))
    return Window(rows, first if previous else None, final if following else None)


def of_entries(
    subject: Subject, entries: Sequence[TranscriptEntry], calls: Sequence[ModelCall] = ()
) -> list[Row]:
    replies = {call.versions[0]: call for call in calls if call.number and call.versions}
    started = sub_agents.started_by(subject.ledger, entries)
    rows = [
        Row(e.version, e.message, e, replies.get(e.version), started=started.get(e.version, ()))
        for e in entries
    ]
    rows += [Row(call.version, call=call) for call in calls if call.number and not call.versions]
    rows = _with_tools(sorted(rows, key=lambda row: row.version), {})
    unnamed = {
        r.message.result.call_id for r in rows if r.message and r.message.result and not r.tool
    }
    return _with_tools(rows, _tools_before(subject, rows[0].version, unnamed)) if unnamed else rows


def of_messages(messages: Iterable[Message]) -> list[Row]:
    return _with_tools([Row(message.version, message) for message in messages], {})


def _with_tools(rows: list[Row], names: dict[str, str]) -> list[Row]:
    for index, row in enumerate(rows):
        if row.message:
            names |= {call.id: call.name for call in row.message.tool_calls}
            if result := row.message.result:
                rows[index] = row._replace(tool=names.get(result.call_id))
    return rows


def _tools_before(subject: Subject, before: int, wanted: set[str]) -> dict[str, str]:
    """The names of calls that were made before the first row, which is usually just before."""
    names, limit = dict[str, str](), _LEAD
    for _ in range(_MOST_PAGES_BACK):
        page = subject.ledger.transcript(
            subject.id, version=subject.last, before=before, limit=limit
        )
        messages = (entry.message for entry in page if entry.message)
        names = {call.id: call.name for message in messages for call in message.tool_calls} | names
        if not page.cursor or wanted <= names.keys():
            break
        before, limit = page[0].version, PAGE
    return names


def sought(rows: Iterable[Row], version: int | None, query: str | None) -> Sought | None:
    """The message that a search led to, whose matches are marked."""
    for row in rows:
        if query and row.message and row.version == version:
            return Sought(query, _texts(row.message.content))
    return None


def _texts(blocks: Iterable[object]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, ToolResult):
            yield from _texts(block.content)
        elif isinstance(block, ToolCall):
            yield arguments(block.arguments)
        elif isinstance(block, Text):
            yield block.text
