"""Records a call that the host makes itself, and builds its request again.

The host's input is written as ranges over a pool: the live context in the call's format, and then
whatever else was sent. Recorded calls depend on every detail of that pool.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from turnledger.model_calls import requests, storing
from turnledger.model_calls.credentials import Credentials
from turnledger.model_calls.events import ModelCalled, ParameterStored
from turnledger.model_calls.recordable import recordable
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Event, Source
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.originals import original_of
from turnledger_domain.runs import Runs, to_runs
from turnledger_domain.session.state import SessionState
from turnledger_infrastructure import formats

_OTHERS = "conversation not in the context"


def begin(
    session: SessionState, last: ModelCalled, format: str, request: Mapping[str, Any]
) -> list[Event]:
    key, given = _conversation(format, request)
    params = recordable(given, Credentials())
    pool = _context(session, format)
    size = len(pool)
    sent = to_runs(_places(params.pop(key), pool))
    unsalted = to_runs(version for version in session.live if not session.salts[version])
    digest = requests.digest(session, params | {key: _taken(pool, sent)}, unsalted)
    apart = _in_blocks(pool[size:])
    stored, inline, references = storing.split(last, params | apart, session.version, apart)
    # What else was sent is often the context, trimmed or reworded.
    made_from = (Source(((min(session.live), max(session.live)),)),) if session.live else ()
    events = [_traced(event, made_from) for event in stored]
    attempt = ModelCalled(last.number + 1, format, formats.REVISION, digest, inline, references)
    return [*events, replace(attempt, sent={key: sent}, unsalted=unsalted)]


def build(
    session: SessionState, attempt: ModelCalled, params: Mapping[str, Any]
) -> requests.Request:
    blocks = sorted((v for name, v in params.items() if _is_block(name)), key=len, reverse=True)
    pool = _context(session, attempt.format) + [item for block in blocks for item in block]
    context = {key: _taken(pool, runs) for key, runs in attempt.sent.items()}
    arguments = {name: value for name, value in params.items() if not _is_block(name)} | context
    digest = requests.digest(session, arguments, attempt.unsalted)
    return requests.Request(context, arguments, digest)


def _in_blocks(others: list[Any]) -> dict[str, list[Any]]:
    """Sizes are falling powers of two, so a list that only grows keeps most of its blocks."""
    blocks, start = {}, 0
    while left := len(others) - start:
        size = 1 << (left.bit_length() - 1)
        blocks[f"{_OTHERS}, from {start}"] = others[start : start + size]
        start += size
    return blocks


def _is_block(name: str) -> bool:
    return name.startswith(_OTHERS)


def _taken(pool: list[Any], runs: Runs) -> list[Any]:
    # An erasure shortens the pool, which the digest then shows.
    return [item for first, last in runs for item in pool[first : last + 1]]


def _conversation(format: str, request: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    keys = [key for key in ("input", "messages") if isinstance(request, Mapping) and key in request]
    if len(keys) != 1 or not isinstance(items := request[keys[0]], list | tuple):
        raise InvalidArgument('A request is a mapping with a list under "input" or "messages".')
    if not (items and all(isinstance(item, Message) for item in items)):
        return keys[0], request
    others = {name: value for name, value in request.items() if name != keys[0]}
    rendered = formats.render(format, [admit(message) for message in items])
    return _conversation(format, rendered | others)


def _context(session: SessionState, format: str) -> list[Any]:
    messages = list(session.live.values())
    if format in formats.FORMATS:
        rendered = formats.render(format, messages)
        return list(rendered.get("input") or rendered.get("messages") or ())
    return [value for message in messages if (value := original_of(message)) is not None]


def _places(items: Sequence[Any], pool: list[Any]) -> Iterator[int]:
    """Where each item is in the pool, which takes in those that it lacks."""
    place, index = -1, None
    for item in items:
        place += 1
        if place >= len(pool) or pool[place] != item:
            if index is None:
                index = {requests.canonical(known): n for n, known in enumerate(pool)}
            place = index.setdefault(requests.canonical(item), len(pool))
            if place == len(pool):
                pool.append(item)
        yield place


def _traced(event: ParameterStored, made_from: tuple[Source, ...]) -> ParameterStored:
    return replace(event, made_from=made_from) if _is_block(event.name) else event
