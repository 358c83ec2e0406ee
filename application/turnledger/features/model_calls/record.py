"""Records each attempt at a model call, whether the guard or a host sends it.

The host's input is written as ranges over a pool: the live context in the call's format, and then
whatever else was sent. Recorded calls depend on every detail of that pool.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from turnledger.core.aggregates import following
from turnledger.core.commit import Stream
from turnledger.features.model_calls import parameters, payments, requests
from turnledger.features.model_calls.credentials import Credentials
from turnledger.features.model_calls.parameters import recordable
from turnledger_domain.blocks import Block, Opaque, Text, ToolResult
from turnledger_domain.errors import (
    Conflict,
    InvalidArgument,
    InvalidMessage,
    LedgerError,
    SessionArchived,
    SessionBusy,
    SessionErased,
)
from turnledger_domain.events import Event, Source
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_domain.model_calls.events import (
    Failure,
    LastCall,
    ModelCalled,
    ModelCallEnded,
    Outcome,
    ParameterStored,
)
from turnledger_domain.originals import original_of
from turnledger_domain.runs import Runs, to_runs
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import Appended
from turnledger_domain.session.state import Draft, SessionState
from turnledger_infrastructure import formats
from turnledger_infrastructure.formats.server_work import compaction_in, without_compactions
from turnledger_infrastructure.llm.replies import Reply
from turnledger_infrastructure.logs import log

_MOVED_ON = Conflict | SessionBusy | SessionArchived | SessionErased


class Attempt:
    """Making one commits it. `context` is then the part of the request to send."""

    context: dict[str, Any]
    number: int

    def __init__(
        self, stream: Stream[Session], planned: ModelCalled, params: parameters.Parameters
    ) -> None:
        self._stream, self._credentials, self._quotes = stream, params.credentials, params.quotes
        self._stream.commit(lambda _: self._begin(planned), exclusive=True)

    def _begin(self, planned: ModelCalled) -> list[Event]:
        # Reading a fold takes in any erasure, so the state is read after it.
        last, state = following(self._stream, LastCall).state().attempt, self._stream.state
        state.require_unarchived()
        self._stream.require_free()
        request = requests.build(
            state,
            planned.format,
            planned.params,
            planned.reasoning_from,
            strict=planned.strict,
            revision=formats.REVISION,
        )
        self.context, self.number = request.context, last.number + 1
        events, inline, stored = parameters.split(last, planned.params, state.version, self._quotes)
        self._sent = Source.of(*state.live, *(parameter.version for parameter in stored.values()))
        self._sent_from = state
        facts = {"number": self.number, "revision": formats.REVISION, "digest": request.digest}
        return [*events, replace(planned, params=inline, stored=stored, **facts)]

    def replied(
        self, reply: Reply, response: object, failure: Failure | None, waiting: Mapping[str, str]
    ) -> None:
        """Append the reply. If it cannot be, keep it on the attempt and on the error.

        `waiting` has the ids of the calls that open as awaiting approval, each with its reason.
        """
        reply = self._masked(reply)
        outcome: Outcome = "cut_off" if reply.cut_off else "replied" if reply.messages else "empty"
        ending = self._ending(outcome, reply, failure)

        def decide(state: Session) -> list[Event]:
            # The ending goes first, so that the session's version is then the reply's.
            draft = Draft(state)
            draft.events += [self._traced(ending, state), *self._appended(reply, state)]
            for call, reason in waiting.items():
                draft.events += draft.state().request_approval(call, reason)
            return draft.events

        try:
            self._stream.commit(decide, exclusive=True)
        except LedgerError as error:
            if isinstance(error, _MOVED_ON | InvalidMessage):
                self.ended("invalid" if isinstance(error, InvalidMessage) else "conflict", reply)
            error.reply = response
            raise

    def ended(
        self, outcome: Outcome, reply: Reply | None = None, failure: Failure | None = None
    ) -> None:
        """Record an end that appends nothing. It never hides the caller's error with its own."""
        ending = self._ending(outcome, reply, failure)
        whole = replace(ending, reply=self._masked(reply).messages) if reply else ending
        try:
            if whole == ending or not self._record(whole):
                payments.pay(self._stream, ending)
        except SessionErased:
            pass
        except LedgerError:
            log.warning("outcome_unrecorded", session=self._stream.id.id, attempt=self.number)

    def _appended(self, reply: Reply, state: Session) -> list[Event]:
        """A server's compaction is a summary of what was sent, so it is erased with any of that."""
        messages = [admit(message) for message in reply.messages]
        if state is not self._sent_from:  # It may quote what was erased during the call.
            messages = [kept for m in messages if (kept := without_compactions(m))]
        return [
            replace(event, made_from=self._sent)
            if isinstance(event, Appended) and compaction_in(event.message) is not None
            else event
            for event in state.append(messages)
        ]

    def _masked(self, reply: Reply) -> Reply:
        """The error of a tool that the provider ran may quote the address or token it was given."""
        mask = self._credentials.masked

        def masked(block: Block) -> Block:
            if not isinstance(block, Opaque):
                return block
            said = ("content",) if block.value.get("is_error") else ("error",)
            errors = {name: mask(block.value[name]) for name in said if block.value.get(name)}
            return (
                replace(block, value=block.value | errors, text=mask(block.text))
                if errors
                else block
            )

        messages = (replace(m, content=tuple(map(masked, m.content))) for m in reply.messages)
        return replace(reply, messages=tuple(messages))

    def _record(self, ending: ModelCallEnded) -> bool:
        def decide(state: Session) -> list[Event]:
            state.require_unarchived()
            return [self._traced(ending, state)]

        with suppress(LedgerError):
            self._stream.commit(decide)
            return True
        return False

    def _traced(self, ending: ModelCallEnded, state: Session) -> ModelCallEnded:
        if not (ending.reply or ending.dropped):
            return ending
        if state is not self._sent_from:  # An erasure during the call made the handle load again.
            return replace(ending, reply=(), dropped=())
        return replace(ending, made_from=(self._sent,))

    def _ending(
        self, outcome: Outcome, reply: Reply | None, failure: Failure | None
    ) -> ModelCallEnded:
        if failure:
            failure = replace(failure, code=self._credentials.masked(failure.code))
        if reply is None:
            return ModelCallEnded(self.number, outcome, failure=failure)
        facts = reply.usage, reply.model, reply.id, reply.stop_reason
        ending = ModelCallEnded(self.number, outcome, *facts, failure, dropped=reply.dropped)
        return replace(ending, several_passes=reply.several_passes)


_OTHERS = "conversation not in the context"


def begin(
    session: SessionState,
    last: ModelCalled,
    format: str,
    request: Mapping[str, Any],
    provider: str | None,
) -> list[Event]:
    key, given = _conversation(format, request)
    params = recordable(given, Credentials())
    pool = _context(session, format, formats.REVISION)
    size = len(pool)
    sent = to_runs(_places(params.pop(key), pool))
    unsalted = to_runs(version for version in session.live if not session.salts[version])
    digest = requests.digest(session, params | {key: _taken(pool, sent)}, unsalted)
    apart = _in_blocks(pool[size:])
    quotes = dict(parameters.quotes_in(request))
    quotes |= dict.fromkeys(apart, quotes.pop(key, ()) or quotes.pop("messages", ()))
    stored, inline, references = parameters.split(
        last, params | apart, session.version, quotes, apart
    )
    # What else was sent is often the context, trimmed or reworded.
    made_from = (Source(((min(session.live), max(session.live)),)),) if session.live else ()
    events = [_traced(event, made_from) for event in stored]
    attempt = ModelCalled(last.number + 1, format, formats.REVISION, digest, inline, references)
    return [*events, replace(attempt, sent={key: sent}, unsalted=unsalted, provider=provider)]


def build(
    session: SessionState, attempt: ModelCalled, params: Mapping[str, Any]
) -> requests.Request:
    blocks = sorted((v for name, v in params.items() if _is_block(name)), key=len, reverse=True)
    pool = _context(session, attempt.format, attempt.revision)
    pool += [item for block in blocks for item in block]
    context = {key: _taken(pool, runs) for key, runs in attempt.sent.items()}
    arguments = {name: value for name, value in params.items() if not _is_block(name)} | context
    digest = requests.digest(session, arguments, attempt.unsalted)
    return requests.Request(context, arguments, digest)


def clipped_in(session: SessionState, attempt: ModelCalled) -> tuple[int, ...]:
    """The clipped messages that an attempt sent. A host may have left some out of its own."""
    clipped = [version for version, message in session.live.items() if message.clipped]
    runs = next(iter(attempt.sent.values()), None)
    if not clipped or runs is None or (len(runs) == 1 and runs[0][0] == 0):
        return tuple(clipped)
    sent = json.dumps(_taken(_context(session, attempt.format, attempt.revision), runs))
    return tuple(
        v
        for v in clipped
        if all(json.dumps(t)[1:-1] in sent for t in _texts(session.live[v].content))
    )


def _texts(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, ToolResult):
            yield from _texts(block.content)
        elif isinstance(block, Text):
            yield block.text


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


def _context(session: SessionState, format: str, revision: int) -> list[Any]:
    messages = list(session.live.values())
    if format in formats.FORMATS:
        rendered = formats.render(format, messages, dialect=formats.Dialect(revision))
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
    return replace(event, made_from=made_from + event.made_from) if _is_block(event.name) else event
