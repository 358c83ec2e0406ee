"""The sessions that one came from and led to."""

from contextlib import suppress
from typing import NamedTuple

from turnledger import Ledger, LedgerError, SessionInfo, SessionNotFound
from turnledger.extend import HANDOFF_FROM, HANDOFF_TO

_WORK = "turnledger.work"
_TASK = "turnledger.task"
_PARENT = "parent"  # An import ties a sub-agent to the session that started it.
_MOST = 12


class Relative(NamedTuple):
    """`info` is None for a session that is gone, or that this ledger may not see."""

    id: str
    info: SessionInfo | None
    detail: str = ""


class Relatives(NamedTuple):
    """`rest` has the list's filters that show them all, if there are too many for here."""

    relation: str
    sessions: list[Relative]
    rest: dict[str, str] | None = None


def relatives(ledger: Ledger, info: SessionInfo) -> list[Relatives]:
    def one(id: str, detail: str = "") -> Relative:
        with suppress(SessionNotFound):
            return Relative(id, ledger.info(id), detail)
        return Relative(id, None, detail)

    def labelled(relation: str, label: str) -> Relatives:
        return Relatives(relation, [one(other)] if (other := info.labels.get(label)) else [])

    def pointing_here(relation: str, label: str) -> Relatives:
        page = ledger.sessions(labels={label: info.id}, limit=_MOST)
        # A fork has its parent's labels, and is listed under that parent.
        found = [Relative(other.id, other) for other in page if other.parent is None]
        return Relatives(relation, found, {"label": f"{label}={info.id}"} if page.cursor else None)

    parent = [one(info.parent, f"at version {info.forked_at}")] if info.parent else []
    forks = ledger.sessions(parent=info.id, limit=_MOST)
    handed_to = Relatives("Handed off to", [])
    if info.status in ("archived", "damaged"):
        handed_to = pointing_here(handed_to.relation, HANDOFF_FROM)
        if not (handed_to.sessions or info.parent):
            handed_to = labelled(handed_to.relation, HANDOFF_TO)
    delegated = _delegations(ledger, info)
    groups = [
        Relatives("Forked from", parent),
        labelled("Handed off from", HANDOFF_FROM),
        labelled("Child of", _PARENT),
        handed_to,
        Relatives(
            "Forks",
            [Relative(fork.id, fork, f"at version {fork.forked_at}") for fork in forks],
            {"parent": info.id} if forks.cursor else None,
        ),
        pointing_here("Children", _PARENT),
        Relatives(
            "Delegates of its work",
            [one(id, detail) for id, detail in delegated[:_MOST]],
            {"label": f"{_WORK}={info.labels[_WORK]}"} if delegated[_MOST:] else None,
        ),
    ]
    return [group for group in groups if group.sessions]


def _delegations(ledger: Ledger, info: SessionInfo) -> list[tuple[str, str]]:
    if info.labels.get(_WORK) and _TASK not in info.labels:
        with suppress(LedgerError):  # The work's own page says what is wrong with it.
            delegations = ledger.work(info.labels[_WORK]).state.delegations
            return [(each.session_id, f"{each.task}, {each.agent}") for each in delegations]
    return []
