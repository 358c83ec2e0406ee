"""What every event has in common, before and after it is recorded."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from enum import Enum
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

import msgspec

from turnledger_domain.charges import Charge, Verdict
from turnledger_domain.errors import Erased, InvalidArgument
from turnledger_domain.runs import Runs, to_runs
from turnledger_domain.streams import StreamId
from turnledger_domain.values import checked_list, checked_text

Upcaster: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


class _Gone(Enum):
    ERASED = "[erased]"

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__

    def __bool__(self) -> NoReturn:
        raise Erased("This field was erased, so it is neither true nor false. Check event.erased.")


ERASED = _Gone.ERASED
"""Stands in an erased event for a field that is gone. It equals no value, and has no truth."""


class Source(msgspec.Struct, frozen=True, omit_defaults=True):
    """Events whose text went into another. An empty `stream` means the event's own history."""

    versions: Runs
    stream: str = ""

    @classmethod
    def of(cls, *versions: int, stream: StreamId | None = None) -> Self:
        """Name some versions, of the event's own history unless `stream` is given."""
        return cls(to_runs(sorted(set(versions))), stream.name if stream else "")


class Searchable(msgspec.Struct, frozen=True):
    """A fact for search to find: for its session's user, or if `shared`, for the whole tenant.

    Facts with one `id` come back once. `replaces` has the ids of earlier facts, of the same user
    or shared, that search is no longer to return.

    What a fact `replaces` stays replaced when the fact is erased, if the ledger that erases it
    knows both event types.
    """

    text: str
    shared: bool = False
    replaces: tuple[str, ...] = ()
    id: str | None = None

    def __post_init__(self) -> None:
        checked_text(self.text, "text of a Searchable")
        if not isinstance(self.shared, bool):
            raise InvalidArgument(f"shared is True or False, not {self.shared!r}.")
        for id in checked_list(self.replaces) + ([] if self.id is None else [self.id]):
            checked_text(id, "id of a fact")


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that happened. Subclass it with `frozen=True`, fields and an `event_type`.

    `event_type` is the stable name that is stored, such as `acme.rated`. When the fields change,
    raise `schema_version` and add `upcasters[n]`, which turns the fields of schema n into those
    of n + 1. Fields named in `permanent` go in the header and outlive erasure.
    """

    event_type: ClassVar[str]
    schema_version: ClassVar[int] = 1
    upcasters: ClassVar[Mapping[int, Upcaster]] = {}
    permanent: ClassVar[tuple[str, ...]] = ()
    # Whether the replies in its commit were paid for elsewhere.
    _imports: ClassVar[bool] = False

    def sources(self) -> tuple[Source, ...]:
        """The events that this one's text was made from. Erasure follows them."""
        return ()

    def searchable(self) -> Searchable | None:
        """What search is to find of this event, in a session. It depends on the fields alone."""
        return None

    def _retires(self) -> tuple[str, ...]:
        """The ids of facts that stay replaced if this event is erased. They must hold no text."""
        return ()

    def _restates_chat(self) -> bool:
        """Whether it only restates what was said, so that clearing the chat hides it too."""
        return False

    def _briefed(self) -> tuple[Source, ...]:
        """The sources of any briefing in it, which may have been made before an erasure."""
        return ()

    def _charge(self) -> Charge | None:
        """What it adds to usage, as far as its own fields say."""
        return None

    def _has_reply(self) -> bool:
        """Whether it ends a model call whose reply may be stored later."""
        return False

    def _facts(self) -> dict[str, Any]:
        """Permanent facts worked out from the body, for `_erased` to stand on."""
        return {}

    @classmethod
    def _erased(cls, facts: dict[str, Any]) -> Self | None:
        """What is left of the event once its body is gone, if anything."""
        try:
            left = msgspec.convert(facts, cls) if cls.permanent else None
        except msgspec.ValidationError:
            return None
        if left and not is_built_in(cls.event_type):
            for name, stored_as in zip(
                cls.__struct_fields__, cls.__struct_encode_fields__, strict=True
            ):
                if stored_as not in cls.permanent:
                    msgspec.structs.force_setattr(left, name, ERASED)
        return left

    @classmethod
    def _permanent(cls, facts: dict[str, Any]) -> dict[str, Any]:
        """A field at its default is not stored. One that no longer fits its type is left out."""
        found = {}
        for field in msgspec.structs.fields(cls):
            if field.encode_name not in cls.permanent:
                continue
            if field.encode_name in facts:
                with suppress(msgspec.ValidationError):
                    value = facts[field.encode_name]
                    found[field.name] = msgspec.convert(value, field.type, str_keys=True)
            elif not field.required:
                has_factory = field.default is msgspec.NODEFAULT
                found[field.name] = field.default_factory() if has_factory else field.default
        return found

    def _carries(self) -> Runs | None:
        """The only earlier events that a load has to read, if this event is a resume point."""
        return None


class UnknownEvent(Event, frozen=True):
    """Stands in for an event that is whole, but that this ledger cannot read."""

    fields: Any
    problem: str

    _NO_CLASS: ClassVar[str] = "is not known here"


class Recorded(msgspec.Struct, frozen=True, gc=False):
    """A verified event from the log. `position` is its place in the order of all streams.

    If `erased`, `permanent` has the fields that are left. `data` is then None if it cannot do
    without the others, and otherwise has `ERASED` for each of them (or, if built in, nothing).
    A commit's idempotency `key`, and the `fingerprint` of its content, are on its last event.
    `traceparent` names the span of its commit, if its writer was tracing.
    """

    stream: StreamId
    version: int
    type: str
    time: datetime
    hash: bytes
    data: Event | None
    position: int = 0
    actor: str | None = None
    sources: tuple[Source, ...] = ()
    erased: bool = False
    ends_commit: bool = True
    key: str | None = None
    fingerprint: bytes | None = None
    salt: bytes = b""
    permanent: Mapping[str, Any] | None = None
    traceparent: str | None = None
    _verdict: Verdict | None = None
    _inferred: Verdict | None = None

    @property
    def cursor(self) -> str:
        """Give this to `Ledger.follow` to go on from the next event."""
        return f"{self.position}.{self.hash.hex()}"

    @property
    def tenant(self) -> str:
        return self.stream.tenant

    @property
    def session_id(self) -> str:
        """The id of the session, or of the team's own aggregate, that the event belongs to."""
        return self.stream.id


def is_core(event_type: str) -> bool:
    """Core types have bare names. Everything else is namespaced."""
    return "." not in event_type


def is_built_in(event_type: str) -> bool:
    return is_core(event_type) or event_type.startswith("turnledger.")
