"""Tools that read work which spans sessions."""

from dataclasses import dataclass
from itertools import islice
from typing import Annotated

from pydantic import BaseModel, Field

from turnledger import WorkInfo
from turnledger.mcp_server.arguments import Cursor, Limit, Name
from turnledger.mcp_server.pages import Document, Results, document, page_of, place_of
from turnledger.mcp_server.reach import Reach
from turnledger.printable import one_line


class Summary(BaseModel):
    work: str
    status: str
    goal: str
    tasks: int
    done: int


@dataclass(frozen=True)
class ReadingWork:
    reach: Reach

    def list_works(self, limit: Limit = 20, cursor: Cursor = None) -> Results[Summary]:
        """List works. A work is a plan of tasks that several sessions or agents share."""
        start = place_of(cursor)
        works = (info for info in self.reach.ledger.works() if self.reach.includes(info.user))
        numbered = islice(enumerate(map(_summary, works)), start.number, None)
        return page_of(numbered, start, limit)

    def read_work(
        self,
        work: Name,
        full: Annotated[bool, Field(description="The whole draft, plan and notes.")] = False,
        cursor: Cursor = None,
    ) -> Document:
        """Read a work's version, goal, open tasks and reviews. Do so before you take a task."""
        with self.reach.work(work) as handle:
            sections = list(handle.pages().values()) if full else [handle.briefing(budget=3000)]
            heading = f"Status: {handle.state.status}. Version: {handle.version}."
            return document("\n\n".join([heading, *sections]), cursor)


def _summary(info: WorkInfo) -> Summary:
    goal = one_line(info.goal, 200)
    return Summary(work=info.name, status=info.status, goal=goal, tasks=info.tasks, done=info.done)
