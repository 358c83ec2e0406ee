"""Tools that search, brief and record knowledge."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from threading import Lock
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from turnledger import Hit, Knowledge, SessionHandle, SessionNotFound
from turnledger.mcp_server.paging import (
    PROJECT,
    Cursor,
    Document,
    Limit,
    Name,
    Piece,
    Prose,
    Results,
    ThisProject,
    document,
    in_project,
    page_of,
    place_of,
)
from turnledger.mcp_server.reach import Reach

_LONGEST_WHOLE_HIT = 600
_MOST_DAMAGED = 20
_DEEPEST_HIT = 500
_MOST_CONFLICTS = 20

Kind = Literal["decision", "fact", "lesson", "artifact", "feedback"]
Time = Annotated[Name | None, Field(description="ISO 8601, in UTC unless it names a zone.")]


class Found(BaseModel):
    session_id: str = Field(description="Empty for a fact that another user shared.")
    version: int
    role: str
    time: datetime
    text: str
    whole: bool = Field(description="If false, text is an excerpt.")


class Known(Piece):
    id: str
    kind: str
    area: str
    key: str | None
    time: datetime
    conflicts: list[str]


class Searched(Results[Found]):
    damaged: list[str] = Field(
        default=[], description="Sessions that are damaged, and so were not searched. At most 20."
    )


@dataclass(frozen=True)
class Recalling:
    reach: Reach
    project: str

    def search_memory(
        self,
        query: Annotated[Prose, Field(description="Words, identifiers or paths. No operators.")],
        this_project: ThisProject = False,
        session_id: Annotated[Name | None, Field(description="Only this session.")] = None,
        role: Literal["user", "assistant", "fact", "tool"] | None = None,
        since: Time = None,
        until: Time = None,
        limit: Limit = 10,
        cursor: Cursor = None,
    ) -> Searched:
        """Search earlier sessions, compacted parts included. The best match comes first.

        It finds what users and assistants said, tool calls, and what was recorded (the role fact).
        Not every word has to match. For a whole message and what surrounds it, pass the hit's
        session_id and version to read_session. For a whole remembered entry, use list_knowledge.
        """
        start = place_of(cursor)
        search = partial(
            self.reach.ledger.search,
            query,
            session_id=session_id and self.reach.session(session_id),
            labels=in_project(self.project, this_project),
            role=role,
            since=since,
            until=until,
        )
        wanted = min(start.number + limit + 1, _DEEPEST_HIT)
        hits = list(self.reach.hits(found := search(limit=wanted)))
        if len(hits) < len(found) == wanted:  # Users' own hits have taken some of the places.
            hits = list(self.reach.hits(search(limit=_DEEPEST_HIT)))
        page = page_of(enumerate(map(_found, hits[start.number :]), start.number), start, limit)
        damaged = list(islice(self.reach.among(found.damaged), _MOST_DAMAGED))
        return Searched(items=page.items, next_cursor=page.next_cursor, damaged=damaged)

    def get_briefing(
        self,
        query: Annotated[Prose | None, Field(description="What you are about to do.")] = None,
        this_project: ThisProject = True,
        session_id: Annotated[
            Name | None, Field(description="Lead with this session's own note and decisions.")
        ] = None,
        work: Annotated[Name | None, Field(description="Add this work's open tasks.")] = None,
        budget: Annotated[int, Field(ge=50, le=8000, description="In tokens.")] = 1500,
        cursor: Cursor = None,
    ) -> Document:
        """Get what to know before starting: the last checkpoint, decisions and other knowledge.

        With a query, it adds what matches that. The text is empty if there is nothing to tell.
        """
        labels = in_project(self.project, this_project)
        session_id = session_id and self.reach.session(session_id)
        text = self.reach.ledger.briefing(
            query=query or None, labels=labels, session_id=session_id, work=work, budget=budget
        )
        return document(text, cursor)

    def list_knowledge(
        self,
        kind: Kind | None = None,
        area: Name | None = None,
        key: Name | None = None,
        limit: Limit = 20,
        cursor: Cursor = None,
    ) -> Results[Known]:
        """List what has been remembered in any project and still stands, the newest first.

        Use it to find the id of an entry that has become wrong, so that it can be superseded.
        """
        start, known = place_of(cursor), self.reach.ledger.knowledge(kind=kind, area=area, key=key)
        entries = [entry for entry in known if entry.shared or self.reach.includes(entry.user)]
        numbered = islice(enumerate(reversed(entries)), start.number, None)
        return page_of(((number, _known(entry)) for number, entry in numbered), start, limit)


def conflicts_of(entry: Knowledge) -> list[str]:
    return list(entry.conflicts[-_MOST_CONFLICTS:])


def _found(hit: Hit) -> Found:
    whole = len(hit.text) <= _LONGEST_WHOLE_HIT
    return Found(
        session_id=hit.session_id,
        version=hit.version,
        role=hit.role,
        time=hit.time,
        text=hit.text if whole else hit.snippet,
        whole=whole,
    )


def _known(entry: Knowledge) -> Known:
    lines = [entry.text, entry.why and f"Why: {entry.why}", entry.path and f"Path: {entry.path}"]
    return Known(
        text="\n".join(filter(None, lines)),
        id=entry.id,
        kind=entry.kind,
        area=entry.area,
        key=entry.key,
        time=entry.last_time,
        conflicts=conflicts_of(entry),
    )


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
