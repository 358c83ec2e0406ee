"""Decides which event is charged for a model call, so that each call counts once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, Self

from msgspec.structs import astuple, replace

from turnledger_domain.charges import Charge, Usage, Verdict
from turnledger_domain.events import Event, Recorded
from turnledger_domain.messages import STAND_IN, Message, Quoting
from turnledger_domain.session.appending import summarises
from turnledger_domain.session.events import Appended, TurnStarted
from turnledger_domain.values import MAX_ID_LENGTH, clean_text

_LOOK_BACK = 500
"""How many events may lie between an attempt and its end, or between its end and its reply."""

_MOST_TOKENS = 2**40


class Earlier(NamedTuple):
    """An event before the one that is being judged. It may not have been written yet."""

    data: Event | None
    verdict: Verdict | None
    ends_commit: bool

    @classmethod
    def of(cls, event: Recorded) -> Self:
        own = event.data._charge() if event.data and not event.erased else None
        return cls(event.data, event._verdict or own, event.ends_commit)


def charge_of(event: Recorded, *, imports: bool = False) -> Charge | None:
    """What the event adds to usage, even once erased. The sum counts each model call once.

    An imported reply was paid for elsewhere, and counts only with `imports`.
    """
    verdict = event._verdict or event._inferred
    if not isinstance(verdict, Charge):
        return None
    if verdict.purpose != "import":
        return verdict
    # A file may have any text as a model's name, so that is kept where erasure reaches it.
    model = event.data.message.model if isinstance(event.data, Appended) else None
    return _bounded(replace(verdict, model=None if event.erased else model)) if imports else None


def is_copy(event: Recorded) -> bool:
    return (event._verdict or event._inferred) == "copy"


def is_judged(event: Event | None) -> bool:
    if type(event) is Appended:
        message = event.message
        return message.role == "assistant" and bool(message.usage or _is_copy(event))
    return event is not None and event._charge() is not None


def verdicts(
    commit: Sequence[Event], history: Callable[[], Iterable[Recorded]]
) -> list[Verdict | None]:
    """One for each event. `history` runs newest first, and is read only as far as is needed."""
    if not any(map(is_judged, commit)):
        return []
    imports, judged = any(event._imports for event in commit), list[Earlier]()
    for event in commit:
        earlier = chain(reversed(judged), map(Earlier.of, history()))
        judged.append(Earlier(event, verdict(event, earlier, imports=imports), False))
    return [each.verdict for each in judged]


def verdict(event: Event, earlier: Iterable[Earlier], *, imports: bool) -> Verdict | None:
    if not is_judged(event):
        return None
    recent = islice(earlier, _LOOK_BACK)
    found = _of_reply(event, recent, imports) if type(event) is Appended else _of_own(event, recent)
    return _bounded(found) if isinstance(found, Charge) else found


def _of_own(event: Event, earlier: Iterator[Earlier]) -> Verdict | None:
    charge = event._charge()
    if charge is None or charge.calls:
        return charge
    for _, other, _ in earlier:
        if isinstance(other, Charge) and other.attempt == charge.attempt:
            if other.usage.total:  # A host may end an attempt again, when it retries a commit.
                return "paid"
            return replace(charge, model=charge.model or other.model)
    return charge


def _of_reply(event: Appended, earlier: Iterator[Earlier], imports: bool) -> Verdict | None:
    message = event.message
    usage = message.usage or Usage()
    if _is_copy(event):
        return "copy"
    if not usage.total:
        return "paid"
    if imports:
        return Charge("import", None, 1, usage)
    own = Charge("reply", message.model, 1, usage)
    taken = 0
    for ending in _endings(earlier, usage):
        if ending is None:
            taken += 1
        elif not ending.charge.usage.total:
            if ending.is_open and own.calls:
                own = replace(ending.charge, model=ending.charge.model or own.model, usage=usage)
        elif ending.in_commit:
            return "paid"
        elif ending.charge.usage == usage and (ending.has_reply or _is_blank(message)):
            if not taken:
                return "paid"
            taken -= 1
    return own


class _Ending(NamedTuple):
    """It `is_open` if it may have a reply, and no message has come since."""

    charge: Charge
    has_reply: bool
    in_commit: bool
    is_open: bool


def _endings(earlier: Iterator[Earlier], usage: Usage) -> Iterator[_Ending | None]:
    """The ends of attempts whose replies may be stored apart, as a framework does, newest first.

    None stands for a reply of an earlier turn, which has taken one that had this `usage`. Within a
    turn, a framework may hand over the same reply more than once.
    """
    in_commit, in_turn, is_open, is_answered = True, True, True, False
    for data, other, ends_commit in earlier:
        if ends_commit:
            in_commit = is_answered = False
        message = data.message if isinstance(data, Appended) else None
        if isinstance(data, TurnStarted) or (message and message.role == "user"):
            in_commit = in_turn = is_open = False
        elif message and message.role == "assistant" and message.origin != STAND_IN:
            if isinstance(other, Charge) or not (in_turn or other or message.origin):
                return  # The host stores its own replies, in order.
            is_open, is_answered = is_open and in_commit, not in_commit
            if other == "paid" and not in_turn and message.usage in (usage, None):
                yield None
        elif isinstance(other, Charge) and other.attempt and not other.calls:
            if is_answered:
                return  # It had its reply in its own commit, as the guard's do.
            has_reply = data is None or data._has_reply()
            yield _Ending(other, has_reply, in_commit, is_open and has_reply)


def _is_copy(event: Appended) -> bool:
    if isinstance(event.message, Quoting) and event.message.is_copy:
        return True
    # A provider's own compaction is made from earlier messages too, but it is new.
    return bool(event.made_from) and (event.staged or not summarises(event.message))


def _is_blank(message: Message) -> bool:
    return not (message.text or message.tool_calls)


def _bounded(charge: Charge) -> Charge:
    """A header is for ever, and no provider's nonsense may overflow a view's sums."""
    counts = astuple(charge.usage) if isinstance(charge.usage, Usage) else ()
    usage = Usage(*(n if type(n) is int and 0 <= n < _MOST_TOKENS else 0 for n in counts))
    model = clean_text(charge.model[:MAX_ID_LENGTH]) if isinstance(charge.model, str) else None
    return replace(charge, model=model or None, usage=usage)
