"""Gathers what the Markdown tree shows, through the public API, and writes it."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from turnledger.memory.notes_folder import NotesFolder, NotesReport
from turnledger.memory.pages import SessionNotes, pages
from turnledger_domain.errors import SessionErased, SessionQuarantined

if TYPE_CHECKING:
    from turnledger.ledger import Ledger


def write(ledger: "Ledger", to: str | PathLike[str], user: str | None, force: bool) -> NotesReport:
    folder, damaged = NotesFolder(Path(to), ledger.tenant), list[str]()
    sessions, works = list[SessionNotes](), dict[str, str]()
    listed = ledger.sessions(user=user, limit=None)
    for info in sorted(listed, key=lambda info: (str(info.created_at), info.id)):
        try:
            session = ledger.session(info.id)
            sessions.append(SessionNotes(info, session.note(), session.snapshots()))
        except SessionQuarantined:
            damaged.append(info.id)
        except SessionErased:
            continue
    for work in ledger.works(user=user):
        try:
            works |= ledger.work(work.name).pages()
        except SessionQuarantined:
            damaged.append(work.name)
    knowledge = ledger.knowledge(user=user, superseded=True)
    report = folder.update(pages(sessions, knowledge, works), force=force)
    report.damaged.extend(damaged)
    return report
