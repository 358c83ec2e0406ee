"""From a typed id to a session. Only a command that reads takes the start of an id."""

from turnledger import InvalidArgument, Ledger, SessionErased, SessionNotFound
from turnledger.cli.output import MOST_LISTED, listed


def full_id(ledger: Ledger, typed: str) -> str:
    """An id that was erased or matches nothing is passed on, for the command itself to report."""
    matches = _longer_ids(ledger, typed)
    if len(matches) > 1:
        raise InvalidArgument(f"{typed} could be {listed(matches)}. Type more of the id.")
    return matches[0] if matches else typed


def whole_id(ledger: Ledger, typed: str) -> str:
    """For what writes or exports, where a guess could reach another person's session."""
    if matches := _longer_ids(ledger, typed):
        raise SessionNotFound(
            f"Tenant {ledger.tenant} has no session {typed}, and this command takes a whole id. "
            f"Did you mean {listed(matches)}?"
        )
    return typed


def was_erased(ledger: Ledger, id: str) -> bool:
    try:
        if not ledger.exists(id):
            ledger.replay(id)
    except SessionNotFound as error:
        return isinstance(error, SessionErased)
    return False


def _longer_ids(ledger: Ledger, typed: str) -> list[str]:
    if ledger.exists(typed) or was_erased(ledger, typed):
        return []
    return [session.id for session in ledger.sessions(prefix=typed, limit=MOST_LISTED + 1)]
