"""What a session's own user may be shown. Anything that is not named here is withheld."""

from typing import Any, TypeAlias, overload

from turnledger.queries.transcript import TranscriptEntry
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import InvalidArgument, LedgerError, Preserved, SessionNotFound
from turnledger_domain.events import Recorded
from turnledger_domain.messages import Message
from turnledger_domain.session import events as ev

Json: TypeAlias = dict[str, Any]

# Their own codes would tell that another user's session once had the id, or of a legal hold.
_CODES = {SessionNotFound: SessionNotFound.code, Preserved: "not_erased"}


@overload
def to_public(thing: LedgerError | OpenCall) -> Json: ...
@overload
def to_public(thing: Message | TranscriptEntry | Recorded) -> Json | None: ...
def to_public(thing: LedgerError | OpenCall | Message | TranscriptEntry | Recorded) -> Json | None:
    """JSON values that are safe to send to the session's user, or None if it is not for them.

    It withholds instructions, context, summaries, reasoning, tools' arguments and results, model
    calls, actors and reasons. A message looks the same in a reply, a transcript and an event.
    """
    match thing:
        case LedgerError():
            code = next((c for kind, c in _CODES.items() if isinstance(thing, kind)), thing.code)
            said = {"code": code, "text": thing.public_text, "retryable": thing.retryable}
            return {"type": "error", **said}
        case OpenCall():
            return {"type": "call", "key": thing.key, "name": thing.name, "state": thing.state}
        case Message():
            return _message(thing)
        case TranscriptEntry():
            return _dated(_message(thing.message), thing) if thing.message else None
        case Recorded():
            return _dated(_event(thing), thing)
    raise InvalidArgument(
        "to_public takes an error, a message, a transcript entry, an event or an open call, "
        f"not {type(thing).__name__}. For JSON of another result, such as usage or a session's "
        "info, use msgspec.to_builtins, which leaves nothing out."
    )


def _message(message: Message) -> Json | None:
    if message.role not in ("user", "assistant"):
        return None
    return {
        "type": "message",
        "version": message.version,
        "role": message.role,
        "text": message.text,
        "tools": [call.name for call in message.tool_calls],
        "erased": message.erased,
    }


def _event(event: Recorded) -> Json | None:
    match data := event.data:
        case ev.Appended():
            return _message(data.message)
        case ev.TurnStarted() | ev.ApprovalRequested() | ev.CallStarted() | ev.Archived():
            return {"type": event.type}
        case ev.CallDecided():
            return {"type": event.type, "approved": data.approved}
        case ev.TurnEnded():
            return {"type": event.type, "outcome": data.outcome}
        case ev.ContentErased():
            runs = [list(run) for run in data.versions]
            return {"type": event.type, "whole": data.whole, "versions": runs}
    return None


def _dated(shown: Json | None, of: TranscriptEntry | Recorded) -> Json | None:
    return shown and {**shown, "version": of.version, "time": of.time.isoformat()}
