"""Forks share their parent's messages, and take over those that they need when it is deleted."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from turnledger import InvalidMessage, Ledger, Message, SessionExists, SessionHandle
from turnledger.extend import Batch, Recorded
from turnledger.integrations._steps import first_of_each_id, start
from turnledger.integrations.pydantic_ai import saving
from turnledger.integrations.pydantic_ai.events import EntryStored
from turnledger.integrations.pydantic_ai.reading import View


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
                lender.fork(id, version=version, title="", labels=[saving.LABEL])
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
            at[version] = batch.stage(message, edit_of=message if is_edit else None)
    for entry in loan.line:
        own = replace(entry, versions=tuple(at[version] for version in entry.versions))
        if entry.id not in view.tree.entries or view.tree.entries[entry.id].stored != own:
            batch.record(own)
    if is_tied:
        # Its own id as the value makes the label its own, and so safe from a parent's erasure.
        batch.label({_sharing(loan.line[0].id): session.id})
    return list(at.values())


def sharers(ledger: Ledger, id: str, roots: Iterable[str]) -> set[str]:
    """The sessions that may hold what this one lent. `roots` are its first entries."""
    found = (ledger.sessions(labels=[_sharing(root)], limit=None) for root in roots)
    return {info.id for page in found for info in page} | _descendants(ledger, id)


def take_over(view: View, batch: Batch, reach: Reach) -> None:
    """Give a conversation its own copy of what an erasure would take from it."""
    moved: dict[int, int] = {}
    for entry, event in view.reached():
        for message in filter(reach.takes, map(view.message, entry.versions)):
            moved[message.version] = batch.stage(message)
        versions = tuple(moved.get(version, version) for version in entry.versions)
        if versions != entry.versions or reach.takes(event):
            batch.record(replace(entry, versions=versions))
    for version, message in view.live.items():  # A fork made by the ledger itself has no record.
        if version not in moved and message.role != "summary" and reach.takes(message):
            moved[version] = batch.stage(message)
    leases = {c.id: c.lease_until for c in batch.open_calls if c.lease_until and c.version in moved}
    batch.place([moved.get(v, v) for v in view.live], reason="Its parent was deleted.")
    for call in first_of_each_id(batch.open_calls):
        if until := leases.get(call.id):  # The tool may have run, so the copy must not look new.
            start(batch, call, lease=max((until - datetime.now(UTC)).total_seconds(), 0))
    record = view.record()
    if moved and record and record.deferred_tool_requests:
        saving.write_record(view, batch, record)


def _descendants(ledger: Ledger, id: str) -> set[str]:
    found, parents = set[str](), [id]
    while parents:
        children = {info.id for info in ledger.sessions(parent=parents.pop(), limit=None)} - found
        found |= children
        parents += children
    return found


def _sharing(root_entry_id: str) -> str:
    return f"{saving.LABEL}-shares-{root_entry_id}"[:256]
