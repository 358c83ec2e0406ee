"""Erases what no other conversation reaches.

An archived fork can take no copies. What it reaches stays in the deleted conversation's session,
until that fork is deleted too.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from pydantic_ai.conversation_store import ConversationConflict

from turnledger import Ledger
from turnledger.extend import Batch
from turnledger.integrations._links import Links
from turnledger.integrations.pydantic_ai import sharing
from turnledger.integrations.pydantic_ai.events import DeletionBegun, Tree, deletion_of
from turnledger.integrations.pydantic_ai.reading import View
from turnledger.integrations.pydantic_ai.sharing import Reach

_NO_LONGER_SHARED = "The last fork that shared it was deleted."


class _Doomed(NamedTuple):
    """The versions of a session that a conversation wrote. If `whole`, no other has its id."""

    id: str
    tree: Tree
    versions: range
    whole: bool


def delete(links: Links, id: str, check: Callable[[View], None]) -> None:
    doomed, lenders = _begin(links, id, check)
    _erase(links, doomed)
    for lender in sorted(lenders):
        _sweep(links, lender)


def _begin(links: Links, id: str, check: Callable[[View], None]) -> tuple[_Doomed, set[str]]:
    def begin(view: View, batch: Batch) -> None:
        check(view)
        batch.retract(list(view.live), reason=deletion_of(id))
        batch.record(*([] if view.tree.is_deleted else [DeletionBegun()]))

    with (link := links.to(id)).current() as session:
        if session is None:
            raise ConversationConflict(id)
        lenders = _lenders(View(session))
        if session.status == "archived":
            check(View(session))
        else:
            link.write(lambda session, batch: begin(View(session), batch))
        own = range((session.forked_at or 0) + 1, session.version + 1)
        return _Doomed(id, session.state(Tree), own, whole=True), lenders


def _lenders(view: View) -> set[str]:
    """The sessions that may be keeping something for this one."""
    session = view.session
    if session.status != "archived":
        return set()
    record = view.record()
    holders = {message.session_id for message in session.history()}
    return {id for id in (*holders, record and record.forked_from) if id} - {session.id}


def _sweep(links: Links, id: str) -> None:
    """Erase what a deleted conversation has left, but not a later one that has its id."""

    def require_unused(view: View) -> None:
        if view.session.version > view.tree.unused_until:
            raise ConversationConflict(id)

    with links.to(id).current() as session:
        if session is None or not (tree := session.state(Tree)).deleted_at:
            return
        try:
            doomed, _ = _begin(links, id, require_unused)
        except ConversationConflict:
            left = range((session.forked_at or 0) + 1, tree.deleted_at)
            doomed = _Doomed(id, tree, left, whole=False)
    _erase(links, doomed)


def _erase(links: Links, doomed: _Doomed) -> None:
    ledger, id = links.ledger, doomed.id
    kept = _release(links, doomed)
    if doomed.whole and not kept:
        ledger.erase(session_id=id, reason=deletion_of(id))
    elif versions := set(doomed.versions) - kept:
        reason = deletion_of(id) if doomed.whole else _NO_LONGER_SHARED
        ledger.erase(session_id=id, versions=versions, reason=reason)


def _release(links: Links, doomed: _Doomed) -> set[int]:
    """Give other conversations their own copies, and return the versions that must stay."""
    ledger, id, kept = links.ledger, doomed.id, set[int]()
    sharers = sharing.sharers(ledger, id, doomed.tree.roots) | {id}
    if doomed.whole:
        sharers.remove(id)
    reach = _reach(ledger, doomed) if sharers else Reach({})
    for sharer in sorted(sharers):
        with (link := links.to(sharer)).current() as session:
            if session and session.status == "archived":
                kept.update(_needed(View(session), doomed, reach))
            elif session:
                link.write(lambda session, batch: sharing.take_over(View(session), batch, reach))
    return kept.intersection(doomed.versions)


def _reach(ledger: Ledger, doomed: _Doomed) -> Reach:
    dry_run = partial(ledger.erase, session_id=doomed.id, dry_run=True)
    plan = dry_run() if doomed.whole else dry_run(versions=doomed.versions)
    return Reach({part.id: part.versions for part in plan.parts})


def _needed(view: View, doomed: _Doomed, reach: Reach) -> Iterator[int]:
    """A copy has its original's entry id, and is erased with it."""
    for entry in view.reached():
        held = map(view.message, entry.stored.versions)
        if reach.takes(entry.event) or any(map(reach.takes, held)):
            yield from doomed.tree.stored_at.get(entry.stored.id, ())
    if view.tree.saved or not view.tree.deleted_at:
        # A fork made by the ledger itself has no record, and reaches all that it inherits.
        messages = view.live.values() if view.tree.saved else view.session.history()
        yield from (m.version for m in messages if m.session_id == doomed.id and not m.erased)
