"""A session is tied to a work by its labels, so forks and handoffs stay tied."""

from turnledger.extend import checked_id

WORK = "turnledger.work"
TASK = "turnledger.task"
AGENT = "turnledger.agent"


def labels_for(work: str | None) -> dict[str, str]:
    return {} if work is None else {WORK: checked_id(work, "work's name")}
