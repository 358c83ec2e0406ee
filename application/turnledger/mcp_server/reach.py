"""What a client may see: one user's data, or else only what is shared or has no owner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from threading import Lock

from msgspec.structs import replace

from turnledger import AggregateNotFound, Erased, Hit, Ledger, SessionNotFound, WorkHandle
from turnledger.api.existing_work import existing_work

_ADVICE = "Take the name from list_works."


@dataclass(frozen=True)
class Reach:
    """A ledger for one user hides the rest itself. One for the whole tenant hides nothing."""

    ledger: Ledger
    has_user: bool
    _works: dict[str, WorkHandle] = field(default_factory=dict)
    _turn: Lock = field(default_factory=Lock)  # The SDK runs calls on several threads.

    def includes(self, owner: str | None) -> bool:
        return self.has_user or owner is None

    def session(self, id: str) -> str:
        if not self._includes_session(id):
            raise SessionNotFound(
                f"Tenant {self.ledger.tenant} has no session {id}. Check the id with list_sessions."
            )
        return id

    @contextmanager
    def work(self, name: str, *, may_be_new: bool = False) -> Iterator[WorkHandle]:
        """The handle is kept, so that a command is judged against what this client has read."""
        with self._turn:
            handle = self._works.get(name) or self._open_work(name, may_be_new)
            try:
                yield handle
            except Erased:  # The name is free, and may go to a new work.
                self._works.pop(name, None)
                raise
            if handle.version:
                self._works[name] = handle

    def _open_work(self, name: str, may_be_new: bool) -> WorkHandle:
        handle = self.ledger.work(name) if may_be_new else existing_work(self.ledger, name, _ADVICE)
        if not self.includes(handle.state.user):
            raise AggregateNotFound(f"There is no work {name}. {_ADVICE}")
        return handle

    def hits(self, found: list[Hit]) -> Iterator[Hit]:
        """Sharing a fact does not share its source."""
        includes = cache(self._includes_session)
        shared = cache(
            lambda: {(e.session_id, e.version) for e in self.ledger.knowledge() if e.shared}
        )
        for hit in found:
            if includes(hit.session_id):
                yield hit
            elif hit.role == "fact" and (hit.session_id, hit.version) in shared():
                yield replace(hit, session_id="", version=0)

    def among(self, ids: list[str]) -> Iterator[str]:
        return filter(self._includes_session, ids)

    def _includes_session(self, id: str) -> bool:
        return self.has_user or self.ledger.info(id).user is None
