"""Gives a task to a child session, and finds that session again whenever it is asked for.

The work and the child are two streams, so there are two writes. The child's id follows from the
work, the task and the agent, so whoever asks after a crash between them makes the same session.
"""

from contextlib import suppress
from dataclasses import dataclass

from turnledger.api.session import SessionHandle
from turnledger.core import sessions
from turnledger.core.aggregates import AggregateHandle
from turnledger.core.features import Features
from turnledger.core.scope import Scope
from turnledger.queries import catalog
from turnledger_domain.errors import LedgerError, SessionExists
from turnledger_domain.memory.events import HANDOFF_FROM, HANDOFF_TO
from turnledger_domain.values import checked_id
from turnledger_domain.work import delegation_rules as rules
from turnledger_domain.work.aggregate import Work
from turnledger_domain.work.events import Delegated
from turnledger_domain.work.values import AGENT, TASK, WORK


@dataclass(frozen=True)
class Children:
    scope: Scope
    features: Features

    def delegate(self, handle: AggregateHandle[Work], task: str, agent: str) -> SessionHandle:
        scope, agent, before = self.scope, checked_id(agent, "agent"), handle.version
        handle.execute(lambda work: rules.delegate(work, task, agent))
        work = handle.state
        first = rules.first_id(work, task, agent)
        known = work._delegations[first]
        # A child that was only now recorded has no successor, which spares a query of the catalog.
        is_new = known.version > before and not scope.exists(first) and known.session_id == first
        id = first if is_new else self._latest(known.session_id, work.user)
        if id != known.session_id:
            handle.execute(lambda work: rules.succeed(work, Delegated(task, first, id, agent)))
        if not scope.exists(id):
            with suppress(SessionExists):
                labels = {TASK: task, AGENT: agent, WORK: work.name}
                title = f"{work.name}: {task} ({agent})"
                child = sessions.create(scope, id, work.user, title, labels)
                return SessionHandle(child, self.features)
        return self._open(id, work.user)

    def bridge(self, work: Work, task: str) -> None:
        """A finished task is a moment to bridge. The task is done whatever becomes of that."""
        for given in work.delegations:
            if given.task == task:
                with suppress(LedgerError):
                    self._open(given.session_id).bridge(trigger="task")

    def _open(self, id: str, user: str | None = None) -> SessionHandle:
        return SessionHandle(sessions.load_for(self.scope, id, user), self.features)

    def _is_archived(self, id: str, version: int | None = None) -> bool:
        return sessions.load_at(self.scope, id, version).state.is_archived

    def _latest(self, id: str, user: str | None) -> str:
        """Follow a session that is archived, or erased, to the one that carries on from it."""
        passed = set[str]()
        while id not in passed and (not self.scope.exists(id) or self._is_archived(id)):
            passed.add(id)
            id = self._successor(id, user) or id
        return id

    def _successor(self, id: str, user: str | None) -> str | None:
        old = self._open(id) if self.scope.exists(id) else None
        if old and not old.parent and HANDOFF_TO in old.labels:
            return old.handoff().id  # This finishes a handoff that a crash cut short.
        # A fork of the successor inherits its label, and an earlier fork is only an experiment.
        heirs = [s for s in catalog.sessions(self.scope, labels={HANDOFF_FROM: id}) if not s.parent]
        if not heirs and self.scope.exists(id):
            forks = catalog.sessions(self.scope, parent=id)
            heirs = [s for s in forks if self._is_archived(id, s.forked_at)]
        ranked = [(s.created_at, s.id) for s in heirs if s.user == user and s.created_at]
        return min(ranked)[1] if ranked else None
