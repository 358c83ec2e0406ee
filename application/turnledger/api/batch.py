"""Several commands and a team's own events, as one commit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from turnledger.core import sessions
from turnledger.core.aggregates import following, own_events
from turnledger.core.commit import Stream
from turnledger.features.model_calls import record
from turnledger_domain.calls import OpenCall
from turnledger_domain.errors import InvalidArgument, SessionErased
from turnledger_domain.events import Event, Source
from turnledger_domain.folds import Fold
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message, Usage
from turnledger_domain.model_calls.events import (
    Failure,
    LastCall,
    ModelCalled,
    ModelCallEnded,
    ReplyKept,
)
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import Appended, Compacted, message_of
from turnledger_domain.session.state import Draft
from turnledger_domain.streams import require_version
from turnledger_domain.values import (
    Labels,
    checked_count,
    checked_id,
    checked_labels,
    checked_list,
    checked_text,
)

F = TypeVar("F", bound=Fold)


class Batch:
    """What `session.commit` hands to its function. Each step sees the steps before it.

    Steps that share a name with a session's command do what it does. Calls go by id.
    """

    def __init__(self, stream: Stream[Session]) -> None:
        self._stream, self._base = stream, stream.state
        self._draft = Draft(stream.state)
        self._attempt: ModelCalled | None = None
        self._endings: list[ModelCallEnded] = []  # They are paid for even if the batch is refused.
        self._erased: SessionErased | None = None

    @property
    def version(self) -> int:
        """That of the last event so far."""
        return self._draft.next_version - 1

    @property
    def open_calls(self) -> list[OpenCall]:
        """A call that this batch makes has no usable `key` until it is committed."""
        return self._session.open_calls

    def context(self) -> list[Message]:
        """The live messages, with the steps taken so far."""
        return list(self._session.live.values())

    def state(self, fold: type[F]) -> F:
        """A team's own state as it stood before this batch."""
        return following(self._stream, fold).state()

    def record(self, *events: Event) -> None:
        """Add a team's own events."""
        own = own_events(events)
        self._stream.scope.log.registry.register(map(type, own))
        self._draft.events += own

    def append(self, *messages: Message) -> list[int]:
        """Returns the version of each message."""
        return self._add(Session.append, messages)

    def adopt(self, messages: Iterable[Message]) -> list[int]:
        """Returns the version of each message."""
        return self._add(Session.adopt, checked_list(messages))

    def retract(self, versions: Iterable[int], *, reason: str = "") -> None:
        """Take messages out of the live context. The history keeps them."""
        chosen = {checked_count(version, "version", least=1) for version in checked_list(versions)}
        self._draft.events += self._session.retract(chosen, checked_text(reason, "reason"))

    def clear(self, *, reason: str = "") -> None:
        """Empty the live context, and keep all that was said out of titles, search and briefings.

        What an extractor found in it goes too. The history keeps it until it is erased.
        """
        self._draft.events += self._session.clear(checked_text(reason, "reason"))

    def stage(self, message: Message, *, edit_of: int | Message | None = None) -> int:
        """Add a message to the history but not to the live context, and return its version.

        Erasing the message that it is an `edit_of` erases it too. That may be another session's.
        """
        admitted = admit(message)
        if isinstance(edit_of, Message):
            (origin,) = sessions.wanted(self._stream, [edit_of])
            source = Source.of(origin) if isinstance(origin, int) else origin.made_from
        else:
            source = None if edit_of is None else Source.of(self._checked(edit_of))
        self._draft.events += self._session.stage(admitted, source)
        return self.version

    def place(self, versions: Iterable[int], *, reason: str = "") -> None:
        """Make these messages the live context, wherever in the history they are. None is copied.

        Unlike a rewrite, it may cut an exchange.
        """
        live = [self._checked(version) for version in checked_list(versions)]
        session = self._draft.state()
        absent = [version for version in live if version not in session.known]
        events = self._stream.recall(v for v in absent if v <= self._base.version)
        events += [self._draft.recorded(v) for v in absent if v > self._base.version]
        session._restore([event for event in events if message_of(event)])
        self._draft.events += session.place(live, checked_text(reason, "reason"))

    def start_call(self, call: str, *, lease: float = 60, again: bool = False) -> None:
        """Record the intent to run a tool, which may take `lease` seconds."""
        now = self._stream.scope.now()
        self._draft.events += self._session.start_call(call, now, lease, again)

    def renew_lease(self, call: str, *, lease: float = 60) -> None:
        """Say that a started tool may take `lease` seconds more."""
        self._draft.events += self._session.renew_lease(call, self._stream.scope.now(), lease)

    def pause_call(self, call: str, *, reason: str = "") -> None:
        """`request_approval` for a call in any state, when the tool itself has stopped to ask."""
        self._draft.events += self._session.pause_call(call, checked_text(reason, "reason"))

    def request_approval(self, call: str, *, reason: str = "") -> None:
        """Make the call wait for `decide`."""
        reason = checked_text(reason, "reason")
        self._draft.events += self._session.request_approval(call, reason)

    def end_wait(self, call: str) -> None:
        """Say that a call waits no longer, when only the host knows what was decided.

        Take this step before the host's result or rejection: `append` refuses a result for a
        waiting call, and `adopt` marks it as a `misfit`.
        """
        self._draft.events += self._session.end_wait(call)

    def decide(self, call: str, *, approved: bool, reason: str = "") -> None:
        """Record a person's choice. A denial answers the call."""
        reason = checked_text(reason, "reason")
        self._draft.events += self._session.decide(call, approved, reason)

    def retitle(self, title: str) -> None:
        """Set the title, unless it is that already."""
        self._draft.events += self._session.retitle(checked_text(title, "title"))

    def label(self, labels: Labels) -> None:
        """Set labels. The others stay as they are."""
        self._draft.events += self._session.label(checked_labels(labels), ())

    def begin_model_call(
        self, format: str, request: Mapping[str, Any], *, provider: str | None = None
    ) -> int:
        """Record a request that the host is about to send, and return the attempt's number.

        Its conversation is a list under `input` or `messages`, and is stored as references to the
        live context where that matches: to its rendering if `format` is a provider's, and otherwise
        to each message's `original_of`. A list of `Message`s is rendered first. `provider` is the
        name for telemetry, where the format does not give it.
        """
        last = self._last_attempt()
        self._stream.require_free()
        provider = None if provider is None else checked_id(provider, "provider")
        events = record.begin(self._session, last, checked_id(format, "format"), request, provider)
        assert isinstance(events[-1], ModelCalled)
        self._attempt = events[-1]
        self._draft.events += events
        return self._attempt.number

    def end_model_call(
        self,
        number: int,
        *,
        outcome: Literal["replied", "cut_off", "empty", "failed", "abandoned"] = "replied",
        usage: Usage | None = None,
        model: str | None = None,
        response_id: str | None = None,
        stop_reason: str | None = None,
        failure: Failure | None = None,
    ) -> None:
        """Record how an attempt ended. The messages that follow in this batch are its reply."""
        number = checked_count(number, "An attempt's number", least=1)
        facts = usage, model, response_id, stop_reason, failure
        try:
            if number > self._last_attempt().number:
                raise InvalidArgument(f"There is no attempt {number}. Begin it before ending it.")
        except SessionErased as error:  # The next step raises it, and may first give the usage.
            self._erased = error
        self._endings.append(ending := ModelCallEnded(number, outcome, *facts))
        self._draft.events.append(ending)

    def keep_reply(self, number: int, *reply: Message) -> None:
        """Record an attempt's reply that is not appended, so that a `Recording` can give it again.

        No transcript shows it to whoever is erasing, so it is erased with anything earlier.
        """
        if checked_count(number, "An attempt's number", least=1) > self._last_attempt().number:
            raise InvalidArgument(f"There is no attempt {number}. Begin it before keeping a reply.")
        earlier = Source(((2, self.version),))
        self._draft.events.append(ReplyKept(number, tuple(map(admit, reply)), (earlier,)))

    @property
    def _session(self) -> Session:
        if self._erased:
            raise self._erased
        return self._draft.state() if self._draft.events else self._base

    def _checked(self, version: int) -> int:
        require_version(self._stream.id, checked_count(version, "version", least=1), self.version)
        return version

    def _last_attempt(self) -> ModelCalled:
        return self._attempt or self.state(LastCall).attempt

    def _add(
        self, command: Callable[[Session, list[Message]], list[Event]], messages: Iterable[Message]
    ) -> list[int]:
        admitted, first = [admit(message) for message in messages], self.version + 1
        for reply in admitted if self._endings else ():
            if reply.usage and not (last := self._endings[-1]).usage:
                model = last.model or reply.model
                self._endings[-1] = replace(last, usage=reply.usage, model=model)
        events = command(self._session, admitted)
        self._draft.events += events
        return [
            version
            for version, event in enumerate(events, first)
            if isinstance(event, Compacted) or (isinstance(event, Appended) and not event.delivers)
        ]
