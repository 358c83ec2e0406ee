"""Gives a task to a child session, and finds that session again whenever it is asked for.

The work and the child are two streams, so there are two writes. The child's id follows from the
work, the task and the agent, so whoever asks after a crash between them makes the same session.
"""

from __future__ import annotations

import json
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING

from turnledger import LedgerError, SessionExists
from turnledger.extend import HANDOFF_FROM, HANDOFF_TO, AggregateHandle, Event, checked_id
from turnledger.work import ties
from turnledger.work.aggregate import Work
from turnledger.work.events import Delegated
from turnledger.work.rules.checks import broken, id_of, require_plan, task_in
from turnledger.work.values import WorkTask

if TYPE_CHECKING:
    from turnledger import Ledger, SessionHandle


def delegate(
    ledger: Ledger, handle: AggregateHandle[Work], which: str | WorkTask, agent: str
) -> SessionHandle:
    task, agent = id_of(which), checked_id(agent, "agent")
    before = handle.version
    handle.execute(lambda work: _record(work, task, agent))
    work = handle.state
    first = _first_id(work, task, agent)
    known = work._delegations[first]
    # A child that was only now recorded has no successor, which spares a query of the catalog.
    is_new = known.version > before and not ledger.exists(first) and known.session_id == first
    id = first if is_new else _latest(ledger, known.session_id, work.user)
    if id != known.session_id:
        handle.execute(lambda work: _succeed(work, Delegated(task, first, id, agent)))
    if not ledger.exists(id):
        with suppress(SessionExists):
            labels = {ties.TASK: task, ties.AGENT: agent}
            title = f"{work.name}: {task} ({agent})"
            return ledger.create(id, user=work.user, title=title, labels=labels, work=work.name)
    return ledger.session(id, user=work.user)


def bridge_children(ledger: Ledger, work: Work, task: str) -> None:
    """A finished task is a moment to bridge. The task is done whatever becomes of that."""
    for given in work.delegations:
        if given.task == task:
            with suppress(LedgerError):
                ledger.session(given.session_id).bridge(trigger="task")


def _record(work: Work, task: str, agent: str) -> list[Event]:
    first = _first_id(work, task, agent)
    if first in work._delegations:
        return []
    if task not in require_plan(work).reviewers and task_in(work, task).state == "cancelled":
        raise broken(
            work,
            "done_once",
            f"Task {task} is cancelled. Only a revision or a rejection reopens it.",
        )
    return [Delegated(task, first, agent=agent)]


def _succeed(work: Work, succession: Delegated) -> list[Event]:
    is_known = work._delegations[succession.session].session_id == succession.successor
    return [] if is_known or work.status == "finished" else [succession]


def _first_id(work: Work, task: str, agent: str) -> str:
    return sha256(work._board.seed + json.dumps([task, agent]).encode()).hexdigest()[:20]


def _latest(ledger: Ledger, id: str, user: str | None) -> str:
    """Follow a session that is archived, or erased, to the one that carries on from it."""
    passed = set[str]()
    while id not in passed and (not ledger.exists(id) or ledger.replay(id).status == "archived"):
        passed.add(id)
        id = _successor(ledger, id, user) or id
    return id


def _successor(ledger: Ledger, id: str, user: str | None) -> str | None:
    old = ledger.session(id) if ledger.exists(id) else None
    if old and not old.parent and HANDOFF_TO in old.labels:
        return old.handoff().id  # This finishes a handoff that a crash cut short.
    # A fork of the successor inherits its label, and an earlier fork is only an experiment.
    heirs = [s for s in ledger.sessions(labels={HANDOFF_FROM: id}, limit=None) if not s.parent]
    if not heirs and ledger.exists(id):
        forks = ledger.sessions(parent=id, limit=None)
        heirs = [s for s in forks if ledger.replay(id, version=s.forked_at).status == "archived"]
    ranked = [(s.created_at, s.id) for s in heirs if s.user == user and s.created_at]
    return min(ranked)[1] if ranked else None
