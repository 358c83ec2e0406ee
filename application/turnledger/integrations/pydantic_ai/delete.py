"""Shares a history between conversations, and on deletion erases what no other reaches.

An archived fork can take no copies. What it reaches stays in the deleted conversation's session,
until that fork is deleted too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace
from pydantic_ai.conversation_store import ConversationConflict

from turnledger import (
    InvalidMessage,
    Ledger,
    Message,
    SessionExists,
    SessionHandle,
    SessionQuarantined,
)
from turnledger.extend import Appended, Batch, Recorded, StreamId, as_summary, original_of
from turnledger.integrations._shared import Links, first_of_each_id, forks_of, own_versions, start
from turnledger.integrations.pydantic_ai import save
from turnledger.integrations.pydantic_ai.events import DeletionBegun, EntryStored, Tree, deletion_of
from turnledger.integrations.pydantic_ai.load import View
from turnledger.integrations.pydantic_ai.messages import is_summary

_NO_LONGER_SHARED = "The last fork that shared it was deleted."


class Loan(NamedTuple):
    """A history that a conversation is to share, as the conversation that has it stores it."""

    lender: str
    user: str | None
    line: list[EntryStored]
    messages: dict[int, Message]


class Reach(NamedTuple):
    """What an erasure would take: inclusive ranges of versions, by session."""

    runs: dict[str, tuple[tuple[int, int], ...]]

    def takes(self, stored: Message | Recorded) -> bool:
        runs = self.runs.get(stored.session_id, ())
        return not stored.erased and any(first <= stored.version <= last for first, last in runs)


def lend(view: View, head_id: str) -> Loan:
    line = view.tree.line(head_id)
    messages = {version: view.message(version) for entry in line for version in entry.versions}
    return Loan(view.session.id, view.session.user, line, messages)


def fork(lender: SessionHandle, id: str, loan: Loan) -> None:
    """No session forks inside a tool exchange, so it goes back to before one."""
    for version in sorted(loan.messages, reverse=True):
        with suppress(InvalidMessage):
            with suppress(SessionExists):
                # The label says whose it is, should the save that follows never come.
                lender.fork(id, version=version, title="", labels=[save.LABEL])
            return


def borrow(view: View, batch: Batch, loan: Loan) -> list[int]:
    """Take in the entries, copying the messages that were not inherited. Returns their versions."""
    session, at = view.session, {}
    # Another owner's copy stands alone, so that erasing one of them leaves the other whole.
    is_tied = session.user == loan.user
    for version, message in loan.messages.items():
        if version <= (session.forked_at or 0) and view.message(version) == message:
            at[version] = version
        else:
            is_edit = is_tied and not message.erased
            copy = _tied(message, (replace(loan.messages[v], version=at[v]) for v in at))
            at[version] = batch.stage(copy, edit_of=message if is_edit else None)
    for entry in loan.line:
        own = replace(entry, versions=tuple(at[version] for version in entry.versions))
        if entry.id not in view.tree.entries or view.tree.entries[entry.id].stored != own:
            batch.record(own)
    if is_tied:
        # Its own id as the value makes the label its own, and so safe from a parent's erasure.
        batch.label({_sharing(loan.line[0].id): session.id})
    return list(at.values())


def sharers_of(ledger: Ledger, id: str, roots: Iterable[str]) -> set[str]:
    """The sessions that may hold what this one lent. `roots` are its first entries."""
    found = (ledger.sessions(labels=[_sharing(root)], limit=None) for root in roots)
    return {info.id for page in found for info in page} | _descendants(ledger, id)


def take_over(view: View, batch: Batch, reach: Reach) -> None:
    """Give a conversation its own copy of what an erasure would take from it."""
    moved: dict[int, int] = {}
    earlier: list[Message] = []

    def move(message: Message) -> None:
        """Branches share messages, and each must be given the same copy."""
        if message.version not in moved and reach.takes(message):
            moved[message.version] = batch.stage(_tied(message, earlier))
        earlier.append(replace(message, version=moved.get(message.version, message.version)))

    for entry, event in view.reached():
        for message in map(view.message, entry.versions):
            move(message)
        versions = tuple(moved.get(version, version) for version in entry.versions)
        if versions != entry.versions or reach.takes(event):
            batch.record(replace(entry, versions=versions))
    for message in view.live.values():  # A fork made by the ledger itself has no record.
        if message.role != "summary":
            move(message)
    leases = {c.id: c.lease_until for c in batch.open_calls if c.lease_until and c.version in moved}
    batch.place([moved.get(v, v) for v in view.live], reason="Its parent was deleted.")
    for call in first_of_each_id(batch.open_calls):
        if until := leases.get(call.id):  # The tool may have run, so the copy must not look new.
            start(batch, call, lease=max((until - datetime.now(UTC)).total_seconds(), 0))
    record = view.record()
    if moved and record and record.deferred_tool_requests:
        save.write_record(view, batch, record)


def _tied(message: Message, earlier: Iterable[Message]) -> Message:
    """The copy of a summary is erased with the copies of what it covers."""
    return as_summary(message, of=earlier) if is_summary(original_of(message)) else message


def _descendants(ledger: Ledger, id: str) -> set[str]:
    found, parents = set[str](), [id]
    while parents:
        children = forks_of(ledger, parents.pop()) - found
        found |= children
        parents += children
    return found


def _sharing(root_entry_id: str) -> str:
    return f"{save.LABEL}-shares-{root_entry_id}"[:256]


class _Doomed(NamedTuple):
    """The versions of a session that a conversation wrote. If `whole`, no other has its id."""

    id: str
    tree: Tree
    versions: range
    whole: bool
    archived: bool = False


def delete(links: Links, id: str, check: Callable[[View], None]) -> None:
    if links.ledger.exists(id):  # A preserved conversation is refused while still whole.
        links.ledger.erase(session_id=id, dry_run=True)
    doomed = _begin(links, id, check)
    # Only this session leads to them, so it goes last, and a delete that is cut short can go on.
    for lender in _lenders(links, id) if doomed.archived else ():
        _sweep(links, lender, leaving=id)
    _erase(links, doomed, leaving=id)


def _begin(links: Links, id: str, check: Callable[[View], None]) -> _Doomed:
    def begin(view: View, batch: Batch) -> None:
        check(view)
        if view.session.status != "running":  # The erasure goes ahead, and stops that run.
            batch.retract(list(view.live), reason=deletion_of(id))
        batch.record(*([] if view.tree.is_deleted else [DeletionBegun()]))

    with (link := links.to(id)).current() as session:
        if session is None:
            raise ConversationConflict(id)
        if archived := session.status == "archived":
            check(View(session))
        else:
            link.write(lambda session, batch: begin(View(session), batch))
        own = own_versions(session, session.version + 1)
        return _Doomed(id, session.state(Tree), own, whole=True, archived=archived)


def _lenders(links: Links, id: str) -> list[str]:
    """The sessions that may be keeping something for this one, the furthest first."""
    found, readable = [id], []
    for each in found:
        # A damaged lender cannot be swept, and must not keep this one from being erased.
        with suppress(SessionQuarantined), links.to(each).current() as session:
            if session:
                found += sorted(_drawn_on(links.ledger, session).difference(found))
                readable.append(each)
    return [each for each in reversed(readable) if each != id]


def _drawn_on(ledger: Ledger, session: SessionHandle) -> set[str]:
    """The sessions that it was forked from, or whose messages it has inherited or copied."""
    record = View(session).record()
    events = ledger.events(session_id=session.id, type=Appended.event_type)
    copied = (StreamId.parse(source.stream) for event in events for source in event.sources)
    holders = {message.session_id for message in session.history()}
    ids = (*holders, *(stream and stream.id for stream in copied), record and record.forked_from)
    return {id for id in ids if id}


def _sweep(links: Links, id: str, leaving: str) -> None:
    """Erase what a deleted conversation has left, but not a later one that has its id."""

    def require_unused(view: View) -> None:
        if view.session.version > view.tree.unused_until and not view.tree.is_deleted:
            raise ConversationConflict(id)

    with links.to(id).current() as session:
        if session is None or not (tree := session.state(Tree)).deleted_at:
            return
        try:
            doomed = _begin(links, id, require_unused)
        except ConversationConflict:
            doomed = _Doomed(id, tree, own_versions(session, tree.deleted_at), whole=False)
    _erase(links, doomed, leaving)


def _erase(links: Links, doomed: _Doomed, leaving: str) -> None:
    """Nothing is kept for `leaving`, the conversation that the host is deleting."""
    ledger, id = links.ledger, doomed.id
    kept = _release(links, doomed, leaving)
    if doomed.whole and not kept:
        ledger.erase(session_id=id, reason=deletion_of(id))
    elif versions := set(doomed.versions) - kept:
        reason = deletion_of(id) if doomed.whole else _NO_LONGER_SHARED
        ledger.erase(session_id=id, versions=versions, reason=reason)


def _release(links: Links, doomed: _Doomed, leaving: str) -> set[int]:
    """Give other conversations their own copies, and return the versions that must stay."""
    ledger, id, kept = links.ledger, doomed.id, set[int]()
    sharers = sharers_of(ledger, id, doomed.tree.roots) - {id, leaving}
    if not doomed.whole:
        sharers.add(id)
    reach = _reach(ledger, doomed) if sharers else Reach({})
    for sharer in sorted(sharers):
        with (link := links.to(sharer)).current() as session:
            if session and session.status == "archived":
                kept.update(_needed(View(session), doomed, reach))
            elif session:
                link.write(lambda session, batch: take_over(View(session), batch, reach))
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
