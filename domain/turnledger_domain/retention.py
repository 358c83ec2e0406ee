"""What age alone may take from a session that lives on."""

from datetime import datetime, timedelta

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.session import events as ev
from turnledger_domain.session.state import SessionState

CONVERSATION = frozenset(
    cls.event_type
    for cls in (
        ev.Appended,
        ev.Injected,
        ev.Compacted,
        ev.Rewritten,
        ev.Retracted,
        ev.Placed,
        ev.Retitled,
        ev.Labelled,
        ev.ApprovalRequested,
        ev.CallDecided,
    )
)
"""Any other event is state, which some fold may rest on. It goes only with what it quotes."""


def standing(session: SessionState) -> set[int]:
    """The versions that it rests on: its instructions, pins, title, labels and unsettled calls."""
    unsettled = [slot.ref for slot in (*session.exchange.open, *session.unknown)]
    return {
        *(v for v, message in session.live.items() if message.role == "system"),
        *session.pinned,
        *session.metadata_versions,
        *(ref[0] for ref in unsettled),
        *(
            v
            for ref in unsettled
            if ref in session.progress
            for v in session.progress[ref].versions
        ),
    }


def may_stand(event_type: str, role: object) -> bool:
    """What a header alone can say, for a session too damaged to load."""
    return role == "system" or event_type in (ev.Retitled.event_type, ev.Labelled.event_type)


def is_activity(event_type: str) -> bool:
    """An erasure is not, or each sweep would keep alive what it had touched."""
    return event_type != ev.ContentErased.event_type


def is_at_work(session: SessionState, now: datetime) -> bool:
    """A worker can be silent for as long as its lease."""
    return session.is_running(lambda: now) or any(c.is_leased(now) for c in session.open_calls)


def idle_since(now: datetime, span: object) -> datetime:
    try:
        if isinstance(span, int | float) and not isinstance(span, bool):
            span = timedelta(seconds=span)
        if isinstance(span, timedelta) and span > timedelta(0):
            return now - span
    except (ValueError, OverflowError):
        pass
    raise InvalidArgument(f"idle_for is a timedelta or seconds, above zero, not {span!r}.")
