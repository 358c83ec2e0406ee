"""Tools that record what should outlive the client's conversation."""

from contextlib import suppress
from threading import Lock
from typing import Annotated

from pydantic import BaseModel, Field

from turnledger import SessionHandle, SessionNotFound
from turnledger.mcp_server.arguments import PROJECT, Name, Prose
from turnledger.mcp_server.reach import Reach
from turnledger.mcp_server.recalling import Kind, conflicts_of

Items = Annotated[list[Prose] | None, Field(max_length=50)]
Target = Annotated[
    Name | None, Field(description="Leave it out, unless you were given a Turnledger session id.")
]


class Remembered(BaseModel):
    id: str
    session_id: str
    times_recorded: int
    conflicts: list[str] = Field(description="Entries that give the same key other text.")


class Checkpointed(BaseModel):
    session_id: str
    version: int


class Recording:
    """A client seldom has a session, so its first write starts one that the project will find."""

    def __init__(self, reach: Reach, project: str) -> None:
        self._reach, self._ledger, self._project = reach, reach.ledger, project
        self._own: str | None = None
        self._lock = Lock()  # The SDK runs calls on several threads.

    def remember(
        self,
        text: Annotated[Prose, Field(description="One statement that makes sense on its own.")],
        kind: Kind = "fact",
        why: Annotated[Prose | None, Field(description="The reason for it.")] = None,
        area: Annotated[Name | None, Field(description="Its subject, such as billing.")] = None,
        key: Annotated[
            Name | None, Field(description="What it answers, such as database. Rivals are flagged.")
        ] = None,
        path: Annotated[Prose | None, Field(description="An artifact's full path or URL.")] = None,
        supersedes: Annotated[
            list[Name] | None, Field(max_length=50, description="Ids of entries that it replaces.")
        ] = None,
        session_id: Target = None,
    ) -> Remembered:
        """Record a decision, fact, lesson, artifact or piece of the user's feedback for good.

        Later sessions in this project are briefed on it, and search finds it. Saying the same
        again reinforces the entry. If the result has conflicts, read them with list_knowledge, and
        supersede those that are wrong. Never record a secret.
        """
        session = self._session(session_id)
        entry = session.remember(
            text, kind=kind, why=why, area=area, key=key, path=path, supersedes=supersedes or ()
        )
        return Remembered(
            id=entry.id,
            session_id=session.id,
            times_recorded=entry.count,
            conflicts=conflicts_of(entry),
        )

    def checkpoint(
        self,
        goal: Prose | None = None,
        state: Annotated[Prose | None, Field(description="Where things stand.")] = None,
        completed: Annotated[Items, Field(description="Added to what was completed.")] = None,
        in_progress: Items = None,
        blockers: Items = None,
        notes: Annotated[Prose | None, Field(description="For the next session.")] = None,
        load: Annotated[Items, Field(description="Files to read first next time.")] = None,
        log: Annotated[Prose | None, Field(description="One line on what just happened.")] = None,
        session_id: Target = None,
    ) -> Checkpointed:
        """Save your progress, so that the next session in this project can carry on from it.

        Your first checkpoint starts a new note, which takes the last one's place in briefings, so
        give the goal, the state and all that is still open. After that, what you leave out stays
        as it was, and "" or [] clears a field.
        """
        session = self._session(session_id)
        receipt = session.checkpoint(
            goal=goal,
            state=state,
            completed=completed,
            in_progress=in_progress,
            blockers=blockers,
            notes=notes,
            load=load,
            log=log,
        )
        return Checkpointed(session_id=session.id, version=receipt.version)

    def _session(self, id: str | None) -> SessionHandle:
        if id is not None:
            return self._ledger.session(self._reach.session(id))
        with self._lock:
            # Someone may have archived, erased or claimed it while the server ran.
            with suppress(SessionNotFound):
                if self._own and (own := self._session(self._own)).status != "archived":
                    return own
            own = self._ledger.create(title="Notes from MCP", labels={PROJECT: self._project})
            self._own = own.id
            return own
