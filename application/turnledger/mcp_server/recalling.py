"""Tools that bring back what earlier sessions said and recorded."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from turnledger import Hit, Knowledge
from turnledger.mcp_server.arguments import Cursor, Limit, Name, Prose, ThisProject, in_project
from turnledger.mcp_server.pages import Document, Piece, Results, document, page_of, place_of
from turnledger.mcp_server.reach import Reach

_LONGEST_WHOLE_HIT = 600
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
    ) -> Results[Found]:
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
        return page_of(enumerate(map(_found, hits[start.number :]), start.number), start, limit)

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
