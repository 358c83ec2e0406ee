"""Tools that list sessions and read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from turnledger import SessionInfo, TranscriptEntry
from turnledger.mcp_server.paging import (
    PROJECT,
    ROOM,
    Cursor,
    Limit,
    Name,
    Piece,
    Results,
    ThisProject,
    in_project,
    page_of,
    place_of,
    size,
)
from turnledger.mcp_server.reach import Reach
from turnledger.text.describe import parts, remarks
from turnledger.text.escape import one_line

_BATCH = 20

Version = Annotated[int, Field(ge=1, lt=10**15)]
Status = Literal["active", "running", "interrupted", "waiting", "held", "archived", "damaged"]


class Listed(BaseModel):
    session_id: str
    title: str
    status: str
    project: str | None
    messages: int
    last_version: int
    updated_at: datetime | None


class Said(Piece):
    version: int
    role: str
    time: datetime
    remarks: str


@dataclass(frozen=True)
class Reading:
    reach: Reach
    project: str

    def list_sessions(
        self,
        this_project: ThisProject = False,
        status: Status | None = None,
        limit: Limit = 20,
        cursor: Cursor = None,
    ) -> Results[Listed]:
        """List sessions, the most recently changed first. To find one by topic, search_memory."""
        labels = in_project(self.project, this_project)
        while True:
            page = self.reach.ledger.sessions(
                labels=labels, status=status, limit=limit, cursor=cursor or None
            )
            items = [_listed(info) for info in page if self.reach.includes(info.user)]
            if page.cursor and not items:
                cursor = page.cursor
            elif limit == 1 or size(*items) <= ROOM:
                return Results(items=items, next_cursor=page.cursor)
            else:
                limit //= 2

    def read_session(
        self,
        session_id: Name,
        start: Annotated[Version, Field(description="The first version to read.")] = 1,
        end: Annotated[Version | None, Field(description="The last version to read.")] = None,
        limit: Limit = 50,
        cursor: Cursor = None,
    ) -> Results[Said]:
        """Read a session's messages in order, with tool calls, results and what was compacted.

        A version is a position in the session. To see what surrounds a search hit, set start and
        end a few versions either side of it. To see how a session ended, set start a little below
        its last_version. A long message comes in parts.
        """
        place = place_of(cursor, first=start)
        entries = self._entries(self.reach.session(session_id), max(place.number, 1))
        wanted = takewhile(lambda entry: end is None or entry.version <= end, entries)
        return page_of(((entry.version, _said(entry)) for entry in wanted), place, limit)

    def _entries(self, session_id: str, start: int) -> Iterator[TranscriptEntry]:
        page = self.reach.ledger.transcript(session_id, start=start, limit=_BATCH)
        yield from page
        while page.cursor:
            page = self.reach.ledger.transcript(session_id, cursor=page.cursor, limit=_BATCH)
            yield from page


def _listed(info: SessionInfo) -> Listed:
    project = info.labels.get(PROJECT)
    return Listed(
        session_id=info.id,
        title=one_line(info.title, 200),
        status=info.status,
        project=project and project[:1000],
        messages=info.messages,
        last_version=info.version,
        updated_at=info.updated_at,
    )


def _said(entry: TranscriptEntry) -> Said:
    message = entry.message
    blocks = parts(message) if message else ()
    return Said(
        text="\n".join(f"[{caption}] {text}" if caption else text for caption, text in blocks),
        version=entry.version,
        role=message.role if message else entry.kind,
        time=(message and message.sent_at) or entry.time,
        remarks=one_line("; ".join(remarks(entry)), 200),
    )
