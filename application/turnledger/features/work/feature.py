"""Work, as the core meets it: a session that is tied to a work carries its brief."""

from collections.abc import Mapping

from turnledger.core.aggregates import state_for
from turnledger.core.features import Feature, FeatureSession
from turnledger.core.scope import Scope
from turnledger.features.work import captions
from turnledger.features.work.briefing import brief
from turnledger_domain.briefing import Briefing, Line, fitted
from turnledger_domain.errors import AggregateNotFound, SessionQuarantined
from turnledger_domain.events import Recorded
from turnledger_domain.tokens import estimate_tokens
from turnledger_domain.values import checked_id
from turnledger_domain.work.aggregate import Work
from turnledger_domain.work.events import WORK_EVENTS
from turnledger_domain.work.values import TASK, WORK
from turnledger_infrastructure.logs import log


class SharedWork(Feature):
    events = WORK_EVENTS
    kept_labels = (WORK, TASK)
    heading = "Shared work"
    _names_every_source = True  # Erasing an event that its brief does not quote leaves the brief.

    def part_of(self, labels: Mapping[str, str]) -> tuple[str, str] | None:
        """A delegate exists for its task. A session that is only tied to the work does not."""
        return (Work.kind, labels[WORK]) if WORK in labels and TASK in labels else None

    def caption(self, event: Recorded) -> str | None:
        return captions.caption(event)

    def carry(self, session: FeatureSession, budget: int) -> Briefing | None:
        if not (name := session.labels.get(WORK)):
            return None
        try:
            return Briefing(*brief(session.aggregate(Work, name), budget, session.count))
        except (AggregateNotFound, SessionQuarantined) as error:
            log.warning("work_unreadable", detail=str(error))
            return None


def lines_of(scope: Scope, name: str, user: str | None, budget: int) -> list[Line]:
    """For a briefing that names a work."""
    try:
        work, _ = state_for(scope, Work, checked_id(name, "work's name"), user)
    except (AggregateNotFound, SessionQuarantined) as error:
        log.warning("work_unreadable", detail=str(error))
        return []
    return fitted(SharedWork.heading, Briefing(*brief(work, budget, estimate_tokens)))
