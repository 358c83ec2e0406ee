"""A session is tied to a work by its labels, so forks and handoffs stay tied."""

from turnledger.extend import checked_id

WORK = "turnledger.work"
TASK = "turnledger.task"
AGENT = "turnledger.agent"
HANDOFF_FROM = "turnledger.handoff_from"
HANDOFF_TO = "turnledger.handoff_to"


def labels_for(work: str | None) -> dict[str, str]:
    return {} if work is None else {WORK: checked_id(work, "work's name")}
