"""The session that a page is about. Each fact is read only if the page shows it."""

from contextlib import suppress
from functools import cached_property

from turnledger import (
    Knowledge,
    Ledger,
    OpenCall,
    Problem,
    Report,
    SessionNotFound,
    SessionQuarantined,
)
from turnledger.web import lineage
from turnledger.web.chart import Chart

_SHORT = 500
_QUICK = 20_000
_CHARTED = 2000


class Subject:
    """A `short` session is read whole for each page. A longer one's panels are fetched apart."""

    def __init__(self, ledger: Ledger, id: str, *, verify: bool = False) -> None:
        self.ledger, self.id, self.info = ledger, id, ledger.info(id)
        self.short = self.info.version <= _SHORT
        self.report: Report | None = None
        if verify or self.short or self.info.status == "damaged":
            self.report = ledger.verify(session_id=id)

    @property
    def problem(self) -> Problem | None:
        return self.report.problems[0] if self.report and self.report.problems else None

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
    def open_calls(self) -> list[OpenCall]:
        return self.ledger.replay(self.id).open_calls

    @cached_property
    def relatives(self) -> list[lineage.Relatives]:
        return lineage.relatives(self.ledger, self.info)

    @cached_property
    def knowledge(self) -> list[Knowledge]:
        """What was first recorded in this history, which for a fork begins in its parent."""
        info, ends = self.info, {self.id: self.last}
        with suppress(SessionNotFound):
            while info.parent and info.parent not in ends:
                ends[info.parent] = min(info.forked_at or 0, ends[info.id])
                info = self.ledger.info(info.parent)
        known = self.ledger.knowledge(user=self.info.user, superseded=True)
        return [entry for entry in known if entry.version <= ends.get(entry.session_id, 0)]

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
