"""Reads recorded model calls back: a list of attempts, or one's exact request."""

from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import replace

from turnledger.core.commit import Stream
from turnledger.core.scope import Scope
from turnledger.features.model_calls import record, requests
from turnledger.queries.page import versions_between
from turnledger_domain.errors import (
    Erased,
    InvalidArgument,
    NewerFormat,
    ReplayMismatch,
    SessionQuarantined,
)
from turnledger_domain.events import Recorded
from turnledger_domain.model_calls.events import ModelCalled, ModelCallEnded, ParameterStored
from turnledger_domain.model_calls.history import ModelCall, ModelCalls
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import Clipped, TurnEnded
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_count
from turnledger_infrastructure import formats
from turnledger_infrastructure.record.inference import with_charges
from turnledger_infrastructure.record.reader import Reader
from turnledger_infrastructure.stores.base import Head

# An attempt whose process died has no ending, and the search for one has to stop somewhere.
_LOOK_AHEAD = 1000
_STEP = 32


class Sent(NamedTuple):
    """A request's `arguments`, checked against its digest, and what they were built from."""

    arguments: dict[str, Any]
    attempt: ModelCalled
    params: dict[str, Any]
    state: Session


def request(scope: Scope, session_id: str, number: int) -> dict[str, Any]:
    return sent(scope, session_id, number).arguments


def sent(scope: Scope, session_id: str, number: int) -> Sent:
    number, reader = checked_count(number, "An attempt's number", least=1), scope.log.reader
    stream, head = scope.find(session_id)
    event, attempt = find(reader, stream, head, number)
    name = f"Attempt {number} of session {stream.id}"
    erased = Erased(f"{name} cannot be replayed: what it sent has been erased, or part of it.")
    if attempt.revision > formats.REVISION:
        raise NewerFormat(f"{name} was rendered by a newer release. Upgrade Turnledger.")
    params = dict(attempt.params)
    for stored in attempt.stored.values():
        if not isinstance(parameter := reader.at(stream, stored.version).data, ParameterStored):
            raise erased
        params[parameter.name] = parameter.value
    if event.erased:
        raise erased

    moment = Head(event.version, event.hash)
    state = Stream(scope, stream, Session, moment).state
    if attempt.sent:
        built = record.build(state, attempt, params)
    else:
        built = requests.build(
            state,
            attempt.format,
            params,
            attempt.reasoning_from,
            strict=attempt.strict,
            revision=attempt.revision,
        )
    if built.digest == attempt.digest:
        return Sent(built.arguments, attempt, params, state)
    carried, since, _ = reader.load(stream, moment)
    if any(read.erased for read in (*carried, *since)):
        raise erased
    raise ReplayMismatch(
        f"{name} does not match its digest when built again, though the log is sound. This is a "
        f"fault in Turnledger. Read what it saw with: turnledger show ID --at {event.version}"
    )


def find(reader: Reader, stream: StreamId, head: Head, number: int) -> tuple[Recorded, ModelCalled]:
    """Numbers rise with versions, so halving finds one without reading the whole history."""
    low, high, passed = 1, head.version, 0
    while low <= high:
        middle = (low + high) // 2
        found = _latest(reader, stream, low, middle)
        if found and found[1].number == number:
            return found
        if found and found[1].number > number:
            high = found[0].version - 1
        else:
            low, passed = middle + 1, found[1].number if found else passed
    raise InvalidArgument(
        f"Session {stream.id} has no attempt {number}. "
        + (f"Its attempts are 1 to {passed}." if passed else "None has been recorded in it.")
    )


def _latest(
    reader: Reader, stream: StreamId, first: int, last: int
) -> tuple[Recorded, ModelCalled] | None:
    for _, event in reader.backward(stream, reader.tip(stream, last), first, page=4):
        if isinstance(event.data, ModelCalled):
            return event, event.data
        if event.type == ModelCalled.event_type:
            raise NewerFormat(f"{stream} has model calls from a newer release. Upgrade Turnledger.")
    return None


def calls(scope: Scope, session_id: str, start: int | None, before: int | None) -> list[ModelCall]:
    stream, head = scope.find(session_id)
    span = versions_between(start, before, head.version)
    return _read(scope, stream, span, min(span.stop + _LOOK_AHEAD, head.version))


def call(scope: Scope, session_id: str, number: int) -> ModelCall:
    number, reader = checked_count(number, "An attempt's number", least=1), scope.log.reader
    stream, head = scope.find(session_id)
    version = find(reader, stream, head, number)[0].version
    return _read(scope, stream, range(version, version + 1), head.version)[0]


def _read(scope: Scope, stream: StreamId, span: range, furthest: int) -> list[ModelCall]:
    """The calls that begin in `span`. Their endings and replies may lie beyond it."""
    if not span:
        return []
    reader, fold, clips = scope.log.reader, ModelCalls(), list[int]()
    keeps_until = span.stop + _LOOK_AHEAD

    def is_open(call: ModelCall) -> bool:
        """A reply that a framework did not append is kept when its turn ends."""
        lacks_reply = call.outcome == "replied" and not (call.versions or call.reply)
        return call.outcome == "unknown" or bool(call.number and lacks_reply and at < keeps_until)

    def take(first: int, last: int) -> bool:
        nonlocal keeps_until
        for event in with_charges(reader, reader.forward(stream, first, reader.tip(stream, last))):
            fold._offer(event)
            if isinstance(event.data, Clipped):
                clips.append(event.version)
            elif isinstance(event.data, TurnEnded) and event.version >= span[-1]:
                keeps_until = 0
        return event.ends_commit

    at, whole = span[-1], take(span[0], span[-1])
    count = len(fold.calls)
    with suppress(SessionQuarantined):  # The history before any damage is still good.
        while at < furthest and count and (not whole or any(map(is_open, fold.calls[:count]))):
            first, at = at + 1, min(at + _STEP, furthest)
            whole = take(first, at)
    found = fold.calls[:count]
    if not (attempts := [call for call in found if call.number]):
        return found
    clipped = _sent_clipped(scope, stream, attempts[0].version, attempts[-1].version, clips)
    before = [_outcome_before(reader, stream, attempts[0]), *(call.outcome for call in attempts)]
    retries = {c.version for c, was in zip(attempts, before, strict=False) if was == "overflow"}
    return [
        replace(call, clipped=clipped.get(call.version, ()), after_overflow=call.version in retries)
        for call in found
    ]


def _outcome_before(reader: Reader, stream: StreamId, call: ModelCall) -> str | None:
    if (previous := (call.number or 0) - 1) > 0:
        for _, event in reader.backward(stream, reader.tip(stream, call.version), page=8):
            if (
                isinstance(data := event.data, ModelCalled | ModelCallEnded)
                and data.number == previous
            ):
                return data.outcome if isinstance(data, ModelCallEnded) else None
    return None


def _sent_clipped(
    scope: Scope, stream: StreamId, first: int, last: int, clips: list[int]
) -> dict[int, tuple[int, ...]]:
    """For each attempt from version `first` to `last`. It costs what one live context costs."""
    reader, found = scope.log.reader, dict[int, tuple[int, ...]]()
    opening = reader.at(stream, first)
    moment = Stream(scope, stream, Session, Head(first, opening.hash))
    if not any(m.clipped for m in moment.state.known.values()) and not clips:
        return found
    later = reader.forward(stream, first + 1, reader.tip(stream, last), opening.hash)
    for event in chain([opening], later):
        if event is not opening:
            moment._take([event])
        if isinstance(event.data, ModelCalled):
            found[event.version] = record.clipped_in(moment.state, event.data)
    return found
