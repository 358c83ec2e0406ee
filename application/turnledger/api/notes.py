"""Gathers what the Markdown tree shows, and writes it."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from turnledger.api.replay import Replay
from turnledger.core import aggregates
from turnledger.core.aggregates import AggregateHandle
from turnledger.core.scope import Scope
from turnledger.core.sessions import load
from turnledger.features.memory.knowledge import knowledge
from turnledger.features.memory.markdown import SessionNotes, pages
from turnledger.features.work.markdown import pages as work_pages
from turnledger.queries import catalog
from turnledger_domain.errors import AggregateNotFound, Erased, SessionErased, SessionQuarantined
from turnledger_domain.work.aggregate import Work
from turnledger_infrastructure.notes_folder import NotesFolder, NotesReport


def write(scope: Scope, to: str | PathLike[str], user: str | None, force: bool) -> NotesReport:
    folder, damaged = NotesFolder(Path(to), scope.tenant), list[str]()
    sessions, works = list[SessionNotes](), dict[str, str]()
    listed = catalog.sessions(scope, user=user)
    for info in sorted(listed, key=lambda info: (str(info.created_at), info.id)):
        try:
            session = Replay(load(scope, info.id))
            sessions.append(SessionNotes(info, session.note(), session.snapshots()))
        except SessionQuarantined:
            damaged.append(info.id)
        except SessionErased:
            continue
    for name in aggregates.ids(scope, Work, user):
        try:
            works |= work_pages(AggregateHandle(scope, Work, name).state)
        except SessionQuarantined:
            damaged.append(name)
        except (Erased, AggregateNotFound):
            continue
    # These are one user's notes, whoever writes them.
    known = knowledge(replace(scope, user=scope.user or user), user=user, superseded=True)
    report = folder.update(pages(sessions, known, works), force=force)
    report.damaged.extend(damaged)
    return report
