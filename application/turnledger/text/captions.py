"""The core's events in words. A feature has the words for its own."""

import json
from collections.abc import Mapping
from datetime import datetime

import msgspec

from turnledger.text.adapter_captions import adapter_caption
from turnledger.text.describe import parts
from turnledger.text.escape import counted
from turnledger_domain.captions import Caption, Link, listed, saying, version_link, version_links
from turnledger_domain.erasure import Encrypted, ErasureBegun, ErasureFinished
from turnledger_domain.events import ERASED, Event, Recorded, UnknownEvent, is_built_in
from turnledger_domain.folds import Owned
from turnledger_domain.preservation import PreservationPlaced, PreservationReleased
from turnledger_domain.session import events as ev

_TURN_ENDINGS = {
    "finished": "the turn finished",
    "failed": "the turn ended with an error",
    "lapsed": "the turn's lease had ended, and another writer went on",
}


def caption(event: Recorded, its_features: str | None) -> Caption:
    """An event that nobody has words for gives its fields."""
    if event.data is None and not its_features:
        return Caption("erased")
    words = its_features or _of_core(event) or adapter_caption(event) or _fields(event.data)
    return Caption(words, " (erased)" if event.erased and is_built_in(event.type) else None)


def _of_core(event: Recorded) -> str | None:
    match data := event.data:
        case ev.Created():
            return Caption("created", _details(data.title, data.user, data.labels))
        case ev.Forked():
            parent = Link(data.parent, data.parent)
            at, details = (
                version_link(event.version - 1),
                _details(data.title, data.user, data.labels),
            )
            return Caption("forked from ", parent, " at ", at, details)
        case ev.Appended(message=message):
            said = (f"{name}: {text}" if name else text for name, text in parts(message))
            return Caption(Link(message.role, version=event.version), f": {' '.join(said)}")
        case ev.Injected():
            return f"context for the next user message: {data.text}"
        case ev.Compacted():
            summary = Link("a summary", version=event.version)
            return Caption(summary, " replaced ", version_links(data.replaced))
        case ev.Clipped():
            return Caption("clipped ", version_link(data.version))
        case ev.Rewritten():
            return Caption("a rewrite replaced ", version_links(data.replaced), saying(data.reason))
        case ev.Retracted():
            return Caption("retracted ", version_links(data.replaced), saying(data.reason))
        case ev.Placed():
            placed, replaced = version_links(data.placed), version_links(data.replaced)
            return Caption("placed ", placed, ", replacing ", replaced, saying(data.reason))
        case ev.Cleared():
            return "the chat starts afresh"
        case ev.Pinned():
            return Caption("pinned " if data.pinned else "unpinned ", version_link(data.version))
        case ev.Retitled():
            return f"new title: {data.title}"
        case ev.Labelled():
            given = data.labels and f"labelled {_labels(data.labels)}"
            removed = data.removed and f"removed the label {', '.join(data.removed)}"
            return listed([given or None, removed or None], "; ") or "no label changed"
        case ev.Archived():
            return f"archived{saying(data.reason)}"
        case ev.CallStarted():
            return Caption(_call(data.call), " started", _lease(data.lease_until))
        case ev.LeaseRenewed():
            return Caption(_call(data.call), " is still running", _lease(data.lease_until))
        case ev.ApprovalRequested():
            return Caption(_call(data.call), " waits for approval", saying(data.reason))
        case ev.WaitEnded():
            return Caption(_call(data.call), " waits no longer")
        case ev.CallDecided():
            decision = " was approved" if data.approved else " was denied"
            return Caption(_call(data.call), decision, saying(data.reason))
        case ev.TurnStarted():
            return f"a turn started{_lease(data.lease_until)}"
        case ev.TurnRenewed():
            return f"the turn is still running{_lease(data.lease_until)}"
        case ev.TurnEnded():
            return _TURN_ENDINGS[data.outcome]
        case ev.ContentErased():
            what = "everything" if data.whole else version_links(data.versions)
            return Caption("erased ", what, saying(data.reason))
        case Owned():
            return f"belongs to user {data.user}"
        case ErasureBegun():
            reach = counted(len(data.targets) + len(data.idle), "stream")
            return f"an erasure of {reach} began{saying(data.reason)}"
        case ErasureFinished():
            return "the erasure finished"
        case Encrypted():
            return "the store is encrypted"
        case PreservationPlaced():
            return Caption("preserved ", _preserved(data), saying(data.reason))
        case PreservationReleased():
            return f"the preservation was released{saying(data.reason)}"
    return None


def _details(title: str | None, user: str | None, labels: Mapping[str, str]) -> str:
    said = [("for user", user), ("titled", title), ("labelled", _labels(labels))]
    return "".join(f", {name} {value}" for name, value in said if value)


def _labels(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" if value else name for name, value in labels.items())


def _call(call: tuple[int, int]) -> Link:
    return Link(f"tool call {call[1] + 1} of version {call[0]}", version=call[0])


def _lease(until: datetime) -> str:
    return f", leased until {until:%H:%M:%S} UTC"


def _preserved(order: PreservationPlaced) -> str | Link:
    if order.id is None:
        return "everything" if order.user is None else f"user {order.user}"
    if order.kind == "session":
        return Link(f"session {order.id}", order.id)
    return Link(f"work {order.id}", work=order.id)


def _fields(data: Event | None) -> str:
    fields = data.fields if isinstance(data, UnknownEvent) else msgspec.to_builtins(data)
    named = fields.items() if isinstance(fields, dict) else [("value", fields)]
    # A briefing's sources may be another user's sessions, which sharing a fact does not reveal.
    shown = (f"{name}: {_value(value)}" for name, value in named if name != "made_from")
    return "; ".join(shown) or "no details"


def _value(value: object) -> str:
    return str(value) if value == ERASED.value else json.dumps(value, ensure_ascii=False)
