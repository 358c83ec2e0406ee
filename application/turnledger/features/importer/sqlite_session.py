"""Imports the conversations of a `SQLiteSession` database. Each keeps its id."""

from contextlib import suppress
from pathlib import Path

from turnledger.core import sessions
from turnledger.core.scope import Scope
from turnledger.operations.export import Imported
from turnledger_domain.errors import (
    InvalidArgument,
    InvalidMessage,
    SessionErased,
    SessionExists,
    SessionNotFound,
)
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.originals import original_of
from turnledger_domain.values import clean_text
from turnledger_infrastructure.formats.openai_agents import FORMAT
from turnledger_infrastructure.importers.sqlite_session import conversations


def import_database(scope: Scope, path: Path, user: str | None) -> list[Imported]:
    return [_store(scope, *found, user, clean_text(path.name)) for found in conversations(path)]


def _store(
    scope: Scope,
    id: str,
    messages: list[Message],
    warnings: list[str],
    user: str | None,
    source: str,
) -> Imported:
    def outcome(*more: str, new: bool = False) -> Imported:
        return Imported(id, FORMAT, len(messages), [*warnings, *more], new)

    try:
        with suppress(SessionExists):
            if not _exists(scope, id):
                session = sessions.create(scope, id, user, None, {"source": source}, messages).state
                held = (f"{c.name} ({c.id}) has no result." for c in session.open_calls)
                return outcome(*held, new=True)
        stream = sessions.load(scope, id)
        stored = sessions.history(stream)
        if all(map(_same, stored, messages)):
            if user is not None:  # Only now, so that it never claims some other conversation.
                stream = sessions.load_for(scope, id, user)
                stored = sessions.history(stream)
            if rest := [admit(message) for message in messages[len(stored) :]]:
                stream.commit(lambda session: session.adopt(rest), exclusive=True)
            return outcome(new=bool(rest))
    except SessionErased:
        return outcome("This conversation was erased, so it was not imported again.")
    except SessionNotFound:
        pass
    except (InvalidArgument, InvalidMessage) as error:
        return outcome(f"It was not imported. {error}")
    return outcome("Another conversation already has this id, so this one was not imported.")


def _exists(scope: Scope, id: str) -> bool:
    """Raises `SessionErased` if it once did."""
    try:
        sessions.load(scope, id)
    except SessionErased:
        raise
    except SessionNotFound:
        return False
    return True


def _same(stored: Message, read: Message) -> bool:
    return stored.erased or bool(original_of(stored) == original_of(read))
