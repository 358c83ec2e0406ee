"""Finds the tool call that started a sub-agent, whose label `parent` names only the session."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from turnledger import Ledger, SessionInfo, SessionNotFound, SessionQuarantined, TranscriptEntry

PARENT, PARENT_CALL = "parent", "parent_call"

_MOST_CHILDREN = 500
_OPENING = 6
_NEARBY = 100
_TELLING = 20  # Characters. A shorter argument may be in a prompt by chance.
_SKEW = timedelta(seconds=60)


class Call(NamedTuple):
    """`texts` are its arguments that are text."""

    version: int
    id: str
    name: str
    texts: list[str]
    time: datetime
    result: str = ""


class Child(NamedTuple):
    info: SessionInfo
    prompt: str
    time: datetime | None


class Start(NamedTuple):
    """It is not `certain` if calls that were made together fit the child equally well."""

    child: SessionInfo
    call: Call
    certain: bool


def origin_of(ledger: Ledger, info: SessionInfo) -> Start | None:
    with suppress(SessionNotFound, SessionQuarantined):
        calls = _calls(ledger.transcript(info.labels[PARENT]))
        return next(_starts(_child(ledger, info), calls), None)
    return None


def started_by(ledger: Ledger, entries: Iterable[TranscriptEntry]) -> dict[int, list[Start]]:
    """By the version of each call. More is read only if these hold a likely call."""
    entries, found = list(entries), defaultdict[int, list[Start]](list)
    shown = _calls(entries)
    for owner in {e.message.session_id for e in entries if e.message and e.message.tool_calls}:
        listed = ledger.sessions(labels={PARENT: owner}, limit=_MOST_CHILDREN)
        children = [_child(ledger, info) for info in listed if info.parent is None]
        if likely := [child for child in children if any(_fit(child, call) for call in shown)]:
            calls = shown
            with suppress(SessionNotFound, SessionQuarantined):
                calls = _calls(_around(ledger, owner, entries[0].version, shown[-1], likely))
            for start in (start for child in likely for start in _starts(child, calls)):
                found[start.call.version].append(start)
    return found


def _around(
    ledger: Ledger, id: str, first: int, last: Call, children: list[Child]
) -> Iterator[TranscriptEntry]:
    """Any rival call was made just before these, or else by the time that the children began."""
    until = max([last.time, *(child.time + _SKEW for child in children if child.time)])
    yield from ledger.transcript(id, before=first, last=_NEARBY)
    while page := ledger.transcript(id, start=first, limit=_NEARBY):
        yield from page
        if page[0].version > last.version and _time(page[0]) > until:
            return
        first = page[-1].version + 1


def _time(entry: TranscriptEntry) -> datetime:
    return (entry.message and entry.message.sent_at) or entry.time


def _child(ledger: Ledger, info: SessionInfo) -> Child:
    with suppress(SessionNotFound, SessionQuarantined):
        for entry in ledger.transcript(info.id, limit=_OPENING):
            if (message := entry.message) and message.role == "user" and not message.erased:
                return Child(info, message.text.strip(), _time(entry))
    return Child(info, "", None)


def _calls(entries: Iterable[TranscriptEntry]) -> list[Call]:
    calls, latest = list[Call](), dict[str, int]()
    for entry in entries:
        if (message := entry.message) is None:
            continue
        for call in message.tool_calls:
            latest[call.id], time = len(calls), _time(entry)
            calls.append(Call(entry.version, call.id, call.name, _texts(call.arguments), time))
        if (result := message.result) and (at := latest.get(result.call_id)) is not None:
            calls[at] = calls[at]._replace(result=result.text)
    return calls


def _texts(arguments: str) -> list[str]:
    with suppress(ValueError, RecursionError, AttributeError):
        return [value.strip() for value in json.loads(arguments).values() if isinstance(value, str)]
    return []


def _starts(child: Child, calls: list[Call]) -> Iterator[Start]:
    """The best fit, and of those the last that was made before the child began."""

    def rank(call: Call) -> tuple[int, bool, int]:
        is_earlier = child.time is None or call.time <= child.time
        return _fit(child, call), is_earlier, call.version if is_earlier else -call.version

    ranks = list(map(rank, calls))
    top = max(ranks, default=(0,))
    best = [call for call, its in zip(calls, ranks, strict=True) if its == top and top[0]]
    return (Start(child.info, call, len(best) == 1) for call in best)


def _fit(child: Child, call: Call) -> int:
    """The host's own word, or else the child's prompt in the call and its id in the result."""
    if (named := child.info.labels.get(PARENT_CALL)) is not None:
        return named == call.id
    if child.time and call.time > child.time + _SKEW:
        return 0
    prompted = any(
        text and (text == child.prompt or (len(text) >= _TELLING and text in child.prompt))
        for text in call.texts
    )
    # An imported sub-agent's id is agent-AGENT-SESSION, and a result has only the AGENT.
    id = child.info.id.removesuffix(f"-{child.info.labels[PARENT]}").removeprefix("agent-")
    is_named = id in call.result and re.search(rf"(?<![\w-]){re.escape(id)}(?![\w-])", call.result)
    return 2 * prompted + bool(is_named and (prompted or len(id) >= 7))
