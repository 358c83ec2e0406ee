"""Erases a thread, but not the history that a fork of its session inherits."""

from collections.abc import Collection
from contextlib import suppress

from turnledger import Ledger, SessionHandle, SessionQuarantined
from turnledger.extend import Batch, Forked
from turnledger.integrations._shared import forks_of, own_versions
from turnledger.integrations.langgraph.events import Deleted
from turnledger.integrations.langgraph.thread import Thread

_REASON = "The thread was deleted."


def delete(ledger: Ledger, id: str) -> None:
    if not ledger.exists(id):
        return
    ledger.erase(session_id=id, dry_run=True)  # A preserved thread is refused while still whole.
    if _forked_at(ledger, id):
        ledger.session(id).commit(_start_afresh)
        _sweep(ledger, ledger.session(id))
    else:
        _erase_whole(ledger, id)


def _start_afresh(batch: Batch) -> None:
    batch.retract([message.version for message in batch.context()], reason=_REASON)
    batch.record(Deleted())


def _erase_whole(ledger: Ledger, id: str, leaving: Collection[str] = ()) -> None:
    """Only this session leads to its parent, so it goes last, and a retry can finish the job."""
    parent, leaving = ledger.info(id).parent, {*leaving, id}
    # A damaged parent cannot be swept, and must not keep this one from being erased.
    with suppress(SessionQuarantined):
        if parent and parent not in leaving and ledger.exists(parent):
            _sweep(ledger, ledger.session(parent), leaving)
    ledger.erase(session_id=id, reason=_REASON)


def _sweep(ledger: Ledger, session: SessionHandle, leaving: Collection[str] = ()) -> None:
    """Erase what a deleted thread has left that no fork reaches, but for those `leaving`."""
    thread = session.state(Thread)
    if not thread.deleted_at:
        return
    forks = _forked_at(ledger, session.id, leaving)
    if not (forks or thread.steps or thread.messages):
        _erase_whole(ledger, session.id, leaving)
        return
    reached = max([1, *(version for version in forks if version < thread.deleted_at)])
    if unreached := [v for v in own_versions(session, thread.deleted_at) if v > reached]:
        ledger.erase(session_id=session.id, versions=unreached, reason=_REASON)


def _forked_at(ledger: Ledger, id: str, leaving: Collection[str] = ()) -> list[int]:
    """An earlier session with this id may have had forks too."""
    if not (forks := forks_of(ledger, id).difference(leaving)):
        return []
    generation = ledger.events(session_id=id, limit=1)[0].stream.generation
    openings = (ledger.events(session_id=fork, limit=1)[0] for fork in forks)
    return [
        opening.version - 1
        for opening in openings
        if isinstance(opening.data, Forked) and opening.data.generation == generation
    ]
