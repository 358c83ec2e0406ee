"""The live context as the host sees it.

The SDK stores a response only once its tools have run. The hooks record it before that, and it is
then *ahead* of the host: in the ledger, but not among its items until it is added or answered.
"""

from collections.abc import Sequence
from itertools import chain, takewhile

import msgspec
from msgspec.structs import replace

from turnledger import Message, SessionHandle, estimate_tokens
from turnledger.extend import Batch, Event, Fold, Recorded, original_of
from turnledger.integrations._run import answer_to, withdraw
from turnledger.integrations._shared import adopt, settle
from turnledger.integrations.openai_agents.messages import Item, to_items

_MARK = "ahead"
_TOKENS_PER_ITEM = 4


class AheadOfHost(Event, frozen=True):
    """All the live messages that the hooks have recorded and the host has not added."""

    event_type = "turnledger.openai_agents.ahead_of_host"
    permanent = ("versions",)

    versions: tuple[int, ...]


class Ahead(Fold):
    events = (AheadOfHost,)
    starts_at = AheadOfHost
    versions: frozenset[int] = frozenset()

    def apply(self, event: Recorded) -> None:
        if isinstance(event.data, AheadOfHost):
            self.versions = frozenset(event.data.versions)


def record_ahead(session: SessionHandle, batch: Batch, messages: Sequence[Message]) -> list[int]:
    earlier = _ahead(session, batch.context())
    versions = batch.adopt(replace(m, shape={**(m.shape or {}), _MARK: True}) for m in messages)
    batch.record(AheadOfHost((*sorted(earlier), *versions)))
    return versions


def add(session: SessionHandle, batch: Batch, messages: Sequence[Message]) -> None:
    """Add the host's messages. None is repeated that is there already, ahead of the host."""
    live = batch.context()
    ahead = _ahead(session, live)
    messages = _unanswered(batch, messages, ahead)
    if not ahead:
        adopt(batch, messages)
        return
    # Ids come round again in later turns, so no other response but the latest can be this one.
    tail = takewhile(lambda m: m.version in ahead or m.role == "tool", reversed(live))
    latest = ahead.intersection(message.version for message in tail)
    pending = [(m.version, original_of(m)) for m in live if m.version in latest]
    wanted = [_claim(pending, message) for message in messages]
    claimed = [item for item in wanted if isinstance(item, int)]
    if not claimed:
        adopt(batch, messages)
        return
    if wanted[: len(claimed)] == sorted(claimed):
        adopt(batch, messages[len(claimed) :])
    else:
        others = [message.version for message in live if message.version not in claimed]
        settle(batch, [*others, *wanted], "The host stored this response in another order.")
    batch.record(AheadOfHost(tuple(sorted(ahead.difference(claimed)))))


def visible(session: SessionHandle) -> list[Message]:
    """The host's messages, and each call that a person resolved: a result is no use without it."""
    live = session.context()
    if not (ahead := _ahead(session, live)):
        return live
    shown, resolved = [], set[str]()
    for message in reversed(live):
        if message.version in ahead:
            ids = {call.id for call in message.tool_calls}
            if not (ids & resolved if ids else resolved):
                continue
        elif message.role == "user":
            resolved.clear()
        elif (result := message.result) and result.outcome != "late" and not message.misfit:
            resolved.add(result.call_id)
        else:
            resolved -= {call.id for call in message.tool_calls}
        shown.append(message)
    return shown[::-1]


def withdraw_unstored(session: SessionHandle, batch: Batch, own: Sequence[int]) -> None:
    """The run has gone on without these, as when a handoff's filter takes its calls out."""
    live = batch.context()
    left = _ahead(session, live).intersection(own).difference(m.version for m in visible(session))
    withdraw(batch, left)


def _unanswered(
    batch: Batch, messages: Sequence[Message], pending: frozenset[int]
) -> list[Message]:
    """Leaves out the host's echo of a denial or a resolution that it was given from the ledger."""
    tail = takewhile(lambda m: m.role == "tool", reversed(batch.context()))
    given = {m.result.call_id for m in tail if m.result and original_of(m) is None}
    given -= {call.id for call in batch.open_calls}
    # A call that is made again, under the same id, has a result of its own.
    made = [original_of(m) for m in messages if m.tool_calls] if given else []
    ahead = [original_of(m) for m in batch.context() if m.version in pending] if made else []
    given -= {item.get("call_id") for item in made if item not in ahead}

    def is_echo(message: Message) -> bool:
        if not (result := message.result) or result.call_id not in given:
            return False
        # A real result that follows "unknown" is a correction.
        answer = answer_to(batch.context(), result.call_id)
        return bool(answer and (answer.text in result.text or not _is_unknown(answer)))

    return [message for message in messages if not is_echo(message)]


def _is_unknown(message: Message) -> bool:
    return message.result is not None and message.result.outcome == "unknown"


def _claim(pending: list[tuple[int, Item]], message: Message) -> int | Message:
    item = original_of(message) if pending else None
    for index, (version, recorded) in enumerate(pending):
        if recorded == item:
            del pending[index]
            return version
    return message


def _ahead(session: SessionHandle, live: Sequence[Message]) -> frozenset[int]:
    # Without the mark, a session that has never had hooks would be searched to its start.
    marked = [message.version for message in live if message.shape and _MARK in message.shape]
    return session.state(Ahead).versions.intersection(marked) if marked else frozenset()


class Items:
    """Each message's items are worked out once. Callers get copies."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._items: list[list[Item]] = []
        self._tokens: dict[int, int] = {}

    def of(self, messages: list[Message], limit: int | None) -> list[Item]:
        kept = len(self._messages)
        if messages[:kept] != self._messages:  # An edit or an erasure. A turn only adds.
            kept = 0
        self._items[kept:], self._messages = (
            [to_items(m, messages) for m in messages[kept:]],
            messages,
        )
        items = list(chain.from_iterable(self._items))
        wanted = items if limit is None else items[max(len(items) - limit, 0) :]
        copies: list[Item] = msgspec.to_builtins(wanted)
        return copies

    def tokens(self, messages: Sequence[Message]) -> int:
        known = self._tokens
        self._tokens = {m.version: known.get(m.version) or _tokens(m) for m in messages}
        return sum(self._tokens.values())


def _tokens(message: Message) -> int:
    said = [message.text, *(call.name + call.arguments for call in message.tool_calls)]
    return _TOKENS_PER_ITEM + sum(map(estimate_tokens, said))
