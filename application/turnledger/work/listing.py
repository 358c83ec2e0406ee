"""The list of works, with their progress."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Literal

import msgspec

from turnledger import AggregateNotFound, Erased, SessionQuarantined
from turnledger.work.aggregate import Work
from turnledger.work.values import Status

if TYPE_CHECKING:
    from turnledger import Ledger


class WorkInfo(msgspec.Struct, frozen=True):
    """`done` of `tasks` are completed or cancelled, and `approvals` of `reviewers` now stand.

    Of a `damaged` work, only the name is given.
    """

    name: str
    status: Status | Literal["damaged"]
    goal: str = ""
    user: str | None = None
    tasks: int = 0
    done: int = 0
    reviewers: int = 0
    approvals: int = 0
    version: int = 0
    updated_at: datetime | None = None


def works(ledger: Ledger, user: str | None) -> list[WorkInfo]:
    found = []
    for name in ledger.aggregates(Work, user=user):
        try:
            work = ledger.aggregate(Work, name, user=user).state
        except SessionQuarantined:
            found.append(WorkInfo(name, "damaged"))
        except (Erased, AggregateNotFound):
            continue  # It was erased after it was listed.
        else:
            found += [_info(work)] if work.version else []
    return found


def _info(work: Work) -> WorkInfo:
    verdicts = list(work.verdicts.values())
    return WorkInfo(
        work.name,
        work.status,
        work.plan.goal if work.plan else "",
        work.user,
        len(work.tasks),
        len(work.tasks) - len(work.open_tasks),
        len(verdicts),
        verdicts.count("approved"),
        work.version,
        work.time,
    )
