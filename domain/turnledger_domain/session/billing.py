"""Decides which event is charged for a model call, so that each call counts once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, Self

from msgspec.structs import astuple, replace

from turnledger_domain.charges import Charge, Usage, Verdict
from turnledger_domain.events import Event, Recorded
from turnledger_domain.messages import Message, Quoting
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


def charge_of(event: Recorded) -> Charge | None:
    """What the event adds to usage, even once erased. The sum counts each model call once."""
    verdict = event._verdict or event._inferred
    return verdict if isinstance(verdict, Charge) else None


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
        return Charge("import", message.model, 1, usage)
    in_commit, in_turn, is_answered, taken = True, True, False, 0
    for data, other, ends_commit in earlier:
        in_commit = in_commit and not ends_commit
        is_answered = is_answered and not ends_commit
        if isinstance(data, TurnStarted) or _role(data) == "user":
            in_turn = False
        elif _role(data) == "assistant":
            if isinstance(other, Charge):
                break
            is_answered = True
            # Within a turn, a framework may hand over the same reply more than once.
            taken += other == "paid" and not in_turn and _usage(data) in (usage, None)
        elif isinstance(other, Charge) and other.attempt and not other.calls:
            if in_commit and in_turn and other.usage.total:
                return "paid"
            if in_commit and in_turn:
                return replace(other, model=other.model or message.model, usage=usage)
            if is_answered:
                break
            if other.usage == usage and _may_be_its_reply(data, message):
                if not taken:
                    return "paid"
                taken -= 1
    return Charge("reply", message.model, 1, usage)


def _is_copy(event: Appended) -> bool:
    if isinstance(event.message, Quoting) and event.message.is_copy:
        return True
    # A provider's own compaction is made from earlier messages too, but it is new.
    return bool(event.made_from) and (event.staged or not summarises(event.message))


def _may_be_its_reply(ending: Event | None, message: Message) -> bool:
    return ending is None or ending._has_reply() or not (message.text or message.tool_calls)


def _role(event: Event | None) -> str | None:
    return event.message.role if isinstance(event, Appended) else None


def _usage(event: Event | None) -> Usage | None:
    return event.message.usage if isinstance(event, Appended) else None


def _bounded(charge: Charge) -> Charge:
    """A header is for ever, and no provider's nonsense may overflow a view's sums."""
    counts = astuple(charge.usage) if isinstance(charge.usage, Usage) else ()
    usage = Usage(*(n if type(n) is int and 0 <= n < _MOST_TOKENS else 0 for n in counts))
    model = clean_text(charge.model[:MAX_ID_LENGTH]) if isinstance(charge.model, str) else None
    return replace(charge, model=model or None, usage=usage)
